"""Order books: the fold of `book` events, and the checkpoints from which it starts."""
