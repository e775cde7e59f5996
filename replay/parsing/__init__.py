"""Strict parsing of the columns of user input, for imports and for orders."""
