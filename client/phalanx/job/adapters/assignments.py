"""What a script's code says about variables whose saved values would mislead a new attempt.

A signal handler's flag stopped the attempt that got the signal. And a flag or a key that is set when a file
is opened, or a shard is loaded, is false in an attempt that has yet to do so.
"""

import dataclasses
import dis
import re
import signal
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType
from typing import Any

from . import fields, traits

_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_RUNS_ANYWAY = re.compile(r"on_\w+|\w*step|forward|compute_loss|__call__")
_OUTSIDE = frozenset(("makedirs", "mkdir", "wandb", "mlflow"))  # What these set up may end with the attempt.


class Signals:
    def __init__(self) -> None:
        self._seen: set[CodeType] = set()
        self._assigned: set[object] = set()
        self._flags: set[object] = set()

    def look(self, codes: Callable[[], Iterable[CodeType]]) -> None:
        """Note the handlers that the script has now. They may call any of `codes`."""
        for handler in _handlers():
            if (code := handler.__code__) not in self._seen:
                self._seen.add(code)
                self._assigned.update(name for block in _blocks(code) for name in block.assigned)
                words = list(_words(code.co_consts))
                self._flags.update(words, ((each,) for each in words))
                for helper in _called_by(handler, codes()):
                    self._flags.update(name for block in _blocks(helper) for name in block.constants)

    def sets(self, name: object, value: object) -> bool:
        """A handler may also set a flag in a dictionary, with `setattr`, or through another function."""
        return name in self._assigned or (type(value) is bool and name in self._flags)


def set_with(missing: Collection[object], codes: Iterable[CodeType]) -> set[str]:
    """Return the flags and keys by which the script tells that it has made one of these, or a folder."""
    found, tested = set[str](), set[str]()
    for code in codes:
        for block in _blocks(code) if code.co_name != "__init__" else ():
            tested |= block.tested
            is_on_demand = block.is_conditional or not _RUNS_ANYWAY.fullmatch(code.co_name)
            if is_on_demand and any(each in missing for each in block.assigned - block.constants):
                found |= block.assigned - block.read
            elif block.is_conditional and block.read & _OUTSIDE:
                found |= block.constants & block.guards
    return found & tested


@dataclasses.dataclass
class _Block:
    """A stretch of code without a jump, and the variables and attributes in it."""

    is_conditional: bool = False
    guards: set[str] = dataclasses.field(default_factory=set)  # The block before it tests these.
    assigned: set[str] = dataclasses.field(default_factory=set)
    constants: set[str] = dataclasses.field(default_factory=set)  # These are set to a constant.
    read: set[str] = dataclasses.field(default_factory=set)  # These are read before they are set.
    tested: set[str] = dataclasses.field(default_factory=set)  # It ends by testing their truth or equality.


def _blocks(code: CodeType) -> list[_Block]:
    blocks, recent, in_statement = [_Block()], ["", ""], set[str]()
    for each in dis.get_instructions(code):
        if each.is_jump_target:
            blocks.append(_Block())
        block = blocks[-1]
        if each.opcode in dis.hasjrel + dis.hasjabs:
            if is_test := "_IF_" in each.opname:
                block.tested = in_statement
            blocks.append(_Block(is_test, block.tested))
        elif each.opname in _STORES:
            block.assigned.add(each.argval)
            if recent[-2 if each.opname == "STORE_ATTR" else -1] == "LOAD_CONST":
                block.constants.add(each.argval)
        elif each.opname in _LOADS:
            block.read |= {each.argval} - block.assigned
            in_statement.add(each.argval)
        is_ordering = each.opname == "COMPARE_OP" and re.search("[<>]", each.argval)
        if is_ordering or each.opname.startswith(("STORE_", "POP_")):
            in_statement = set()
        recent.append(each.opname)
    return blocks


def _handlers() -> Iterator[Any]:
    for handler in map(signal.getsignal, signal.valid_signals()):
        for each in getattr(handler, "signal_handlers", [handler]):  # Lightning puts its own beside them.
            function = getattr(each, "func", each)
            if traits.is_scripts_function(function := getattr(function, "__func__", function)):
                yield function


def _called_by(handler: Any, codes: Iterable[CodeType]) -> list[CodeType]:
    """A call is followed by the name of what it calls."""
    near = [*handler.__globals__.values(), *fields.of(handler).values()]
    others = {*codes, *(each.__code__ for each in near if traits.is_scripts_function(each))}
    called = [handler.__code__]
    for code in called:
        called += (found := {each for each in others if each.co_name in code.co_names + code.co_freevars})
        others -= found
    return called[1:]


def _words(constants: tuple[object, ...]) -> Iterator[str]:
    for each in constants:
        yield from _words(each) if type(each) is tuple else [each] if type(each) is str else ()
