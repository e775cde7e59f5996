"""Transports that carry a stream to other machines."""
