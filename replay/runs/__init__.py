"""Runs a strategy function: once, with a log that reproduces it, or for each combination of parameters."""
