"""Symbols, companies, corporate actions and adjustment factors, as of one time or in the order learned."""
