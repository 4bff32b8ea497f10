"""Finding what is wrong short of a death, and acting on it.

Of nodes: `faults` that their agents report, the `facility`'s news, `strikes` and `lemons`. Of running jobs,
in a `review` at each beat: `hangs`, `stragglers`, `starvation`, and `moves` off nodes that are held.
"""
