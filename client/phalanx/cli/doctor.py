"""`doctor`."""


def doctor() -> None:
    """Check the cluster."""
    raise NotImplementedError
