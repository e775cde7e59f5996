"""The ordered stream: its sources, its clock and the ways to consume it."""
