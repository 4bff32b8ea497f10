"""The health daemon: what it finds, what it wrongly finds, and what it costs."""
