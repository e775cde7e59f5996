"""Selects the rows that a stream or a read needs, and their revision."""
