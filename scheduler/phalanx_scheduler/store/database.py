"""What the store needs of a database."""


class StoreError(Exception):
    """The state cannot be read or written. The message names the place and the remedy."""
