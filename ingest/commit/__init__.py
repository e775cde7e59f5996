"""Runs a change in a transaction, validates it, derives from it and commits it."""
