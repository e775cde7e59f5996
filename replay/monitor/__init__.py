"""Monitoring of a lake or a topic: the tap, the metrics and the web page."""
