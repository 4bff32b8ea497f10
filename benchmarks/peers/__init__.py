"""Phalanx, Slurm and HyperQueue on the same work in the same run: `make bench`.

`rows` says what is compared, and with which target. Each contestant has a module that measures it, on a fresh
cluster for each figure. What they must have in common is in `work` and `recovery`.
"""
