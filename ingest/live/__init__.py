"""The recorder and its feeds."""
