"""Speed, size and memory, each beside a peer measured in the same run: `python -m benchmarks`."""
