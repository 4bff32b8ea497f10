"""What things cost, in pure functions."""
