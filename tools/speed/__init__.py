"""The benchmarks of speed and memory: `make bench` and `make bench-growth`."""
