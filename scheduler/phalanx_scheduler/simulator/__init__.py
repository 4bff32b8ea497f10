"""Replays a trace of jobs through the production core, on a virtual clock. `docs/simulate.md` is its manual.

`trace`, `assumptions`, `policies`, `fleet` and `outages` are what goes in. `replay` drives the core, `agents`
answers it as nodes would, and `training` works out what each attempt gets done. `measuring` makes `results`.
"""
