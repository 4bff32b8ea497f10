"""Keeping the core's state, so that a restart forgets nothing that was acknowledged."""
