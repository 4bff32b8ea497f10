"""`page`."""


def page() -> None:
    """Print the status page's address."""
    raise NotImplementedError
