"""In-memory tables of events: their columns, order, batches, digest and text forms."""
