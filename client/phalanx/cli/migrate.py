"""`migrate`."""


def migrate() -> None:
    """Move the state to PostgreSQL."""
    raise NotImplementedError
