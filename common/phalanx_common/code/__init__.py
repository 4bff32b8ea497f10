"""Keeps a job's code as submitted: `places` and `selection` say which files, and `snapshots` keeps them."""
