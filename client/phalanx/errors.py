"""What Phalanx raises. Each message names the thing, the numbers and the remedy, and is fit to show as is."""


class PhalanxError(Exception):
    """Something that Phalanx could not do."""


class InputError(PhalanxError, ValueError):
    """A request, flag or file is wrong, and sending it again will not help."""


class NotFoundError(InputError):
    """No such job, attempt, rank or node."""


class AccessError(PhalanxError):
    """The token is missing or wrong, or does not allow this."""


class UnavailableError(PhalanxError):
    """The scheduler or a node cannot be reached, or cannot record anything at present."""
