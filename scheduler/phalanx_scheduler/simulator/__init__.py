"""Replays a trace of jobs through the production core, on a virtual clock. `docs/simulate.md` is its manual.

`trace`, `assumptions`, `policies`, `fleet` and `outages` are what goes in. `replay` drives the core, to which
`submitting` plays the users, `nodes` and `gangs` the agents, and `provider` the site. `training` works out
what an attempt gets done. `books` notes it all, and `measuring` makes the `results`.
"""
