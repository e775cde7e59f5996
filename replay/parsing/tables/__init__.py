"""Reads a file of any supported format as a table, for imports, orders and joins."""
