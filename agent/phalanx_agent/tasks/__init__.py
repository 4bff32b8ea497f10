"""The agent's side of tasks: starting supervisors, finding them again, and cleaning up after them."""
