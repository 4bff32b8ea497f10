"""Accelerators that do not exist: `physics` is the model, and `server` poses with it."""
