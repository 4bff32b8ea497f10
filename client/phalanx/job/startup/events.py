"""Python's audit events. One hook serves all the listeners, since each hook is called for every event."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_listeners: "dict[str, list[Callable[..., None]]]" = {}


def listen(event: str, listener: "Callable[..., None]") -> None:
    if not _listeners:
        sys.addaudithook(_audit)
    _listeners.setdefault(event, []).append(listener)


def _audit(event: str, details: "tuple[Any, ...]") -> None:
    try:
        if event in _listeners:
            for listener in _listeners[event]:
                listener(*details)
    except Exception:  # Python may be shutting down, or a test may have replaced a part of `os`.
        return
