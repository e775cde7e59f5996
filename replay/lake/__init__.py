"""The lake's format: its files, its log and its state."""
