"""The benchmark: `python -m benchmarks [ROW...]`."""
