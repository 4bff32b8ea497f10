"""Who runs next. `docs/queue.md` has the rules, and `scheduling.py` the pass that applies them.

`lines`, `shares`, `endings` and `board` are what is kept. `order`, `quotas`, `fitting`, `reserving`,
`preemption` and `spares` decide, and `explain` asks them the same questions without acting.
"""
