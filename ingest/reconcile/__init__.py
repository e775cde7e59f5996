"""Compares incoming rows with stored rows: duplicates, revisions, replacements and conflicts."""
