"""One scheduler at the size of a large cluster: `python -m benchmarks.scale NAME`."""
