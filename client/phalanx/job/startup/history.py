"""Keeps the history from which a warm parent repeats this process's imports."""

import os

_WORTH_WARMING = ("torch", "jax")

_history: "list[object]" = []
_seen_names: "set[str]" = set()
_seen_variables: "dict[bytes, bytes]" = dict(os.environ._data)  # type: ignore[attr-defined]
_start_variables: "dict[str, str]" = {}  # This is emptied once the recording has begun.


def begin_cold() -> None:
    """The recording begins once something is imported that is worth it."""
    _start_variables.update(os.environ)


def begin_warm(steps: "list[object]", variables: "dict[str, str]") -> None:
    _history[:] = steps
    _start_variables.update(variables)
    _seen_variables.clear()
    _seen_variables.update(os.environ._data)  # type: ignore[attr-defined]
    _begin_recording(is_cold=False)


def note_import(name: str) -> None:
    if name in _seen_names:  # A library may look for a missing module at every step.
        return
    _seen_names.add(name)
    if (variables := os.environ._data) != _seen_variables:  # type: ignore[attr-defined]
        for key in sorted({key for key, _ in variables.items() ^ _seen_variables.items()}):
            _history.append((os.fsdecode(key), os.environ.get(os.fsdecode(key))))
        _seen_variables.clear()
        _seen_variables.update(variables)
    _history.append(name)
    if name in _WORTH_WARMING and _start_variables:
        _begin_recording()


def _begin_recording(is_cold: bool = True) -> None:
    variables = dict(_start_variables)
    _start_variables.clear()
    warm = __import__("_phalanx_job.warm", fromlist=["recording", "recipes"])
    if is_cold and warm.recipes.command():
        warm.recipes.report("cold no process had its imports loaded")
    warm.recording.begin(_history, variables)
