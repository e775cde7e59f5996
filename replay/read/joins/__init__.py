"""Point-in-time joins: each row gets what a read at its own time returns."""
