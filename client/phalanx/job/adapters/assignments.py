"""What a script's code says about variables whose saved values would mislead a new attempt.

A signal handler's flag stopped the attempt that got the signal. And a flag or a key that is set when a file
is opened, or a shard is loaded, is false in an attempt that has yet to do so.
"""

import dis
import re
import signal
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from . import traits

_STORES, _LOADS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"), ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
_RUNS_ANYWAY = re.compile(r"on_\w+|\w+_step|forward|compute_loss|__call__")


class Signals:
    def __init__(self) -> None:
        self._assigned: set[object] = set()
        self._mentioned: set[object] = set()

    def look(self) -> None:
        """Note the handlers that the script has now."""
        for code in _handlers():
            self._assigned.update(name for block in _blocks(code) for name in block.assigned)
            words = list(_words(code.co_consts))
            self._mentioned.update(code.co_names, words, ((each,) for each in words))

    def sets(self, name: object, value: object) -> bool:
        """A handler may also set a flag in a dictionary, or with `setattr`."""
        return name in self._assigned or (type(value) is bool and name in self._mentioned)


def set_with(names: Collection[object], codes: Iterable[CodeType]) -> set[str]:
    """Return the variables that are set, and not counted on, in a branch that makes one of these."""
    found: set[str] = set()
    for code in codes:
        if code.co_name != "__init__" and any(each in names for each in code.co_names + code.co_freevars):
            for block in _blocks(code):
                is_on_demand = block.is_conditional or not _RUNS_ANYWAY.fullmatch(code.co_name)
                if is_on_demand and any(each in names for each in block.assigned - block.cleared):
                    found |= block.assigned - block.read
    return found


class _Block(NamedTuple):
    """A stretch of code without a jump, and the variables and attributes in it."""

    is_conditional: bool
    assigned: set[str]
    cleared: set[str]  # These are set to a constant.
    read: set[str]  # These are read before they are set.


def _blocks(code: CodeType) -> list[_Block]:
    blocks, recent = [_Block(False, set(), set(), set())], ["", ""]
    for each in dis.get_instructions(code):
        if each.is_jump_target or each.opcode in dis.hasjrel + dis.hasjabs:
            blocks.append(_Block("_IF_" in each.opname, set(), set(), set()))
        if each.opname in _STORES:
            blocks[-1].assigned.add(each.argval)
            if recent[-2 if each.opname == "STORE_ATTR" else -1] == "LOAD_CONST":
                blocks[-1].cleared.add(each.argval)
        elif each.opname in _LOADS and each.argval not in blocks[-1].assigned:
            blocks[-1].read.add(each.argval)
        recent.append(each.opname)
    return blocks


def _handlers() -> Iterator[CodeType]:
    for handler in map(signal.getsignal, signal.valid_signals()):
        for each in getattr(handler, "signal_handlers", [handler]):  # Lightning puts its own beside them.
            code = getattr(getattr(each, "func", each), "__code__", None)
            if code and traits.is_scripts(code.co_filename):
                yield code


def _words(constants: tuple[object, ...]) -> Iterator[str]:
    for each in constants:
        yield from _words(each) if type(each) is tuple else [each] if type(each) is str else ()
