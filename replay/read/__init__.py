"""Queries on a lake as of one time."""
