"""Converts input to typed rows with `available_at`."""
