"""What a user would do without pit-replay."""
