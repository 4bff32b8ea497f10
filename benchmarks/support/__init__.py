"""What the live benchmarks share."""
