"""Where a gang can go, and what it would come to. `docs/placement.md` has the rules.

`capacity` and `candidates` count room. Each module of `fabrics` proposes a few placements through the one
interface in `proposals`. `ways` joins a job to each pool that could run it, `running` predicts a step, and
`pricing` makes quotes that can be compared.
"""
