"""Reads and writes the frame of a suspended generator, as a debugger does."""

import ast
import ctypes
import gc
import inspect
import sys
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import MethodDescriptorType
from typing import Any

from . import assignments


class Frame:
    def __init__(self, generator: Any) -> None:
        self._frame, self.code = generator.gi_frame, generator.gi_code
        self.instruction: int = self._frame.f_lasti
        found = self._frame.f_locals
        self.variables = {name: each for name, each in found.items() if name not in self.code.co_freevars}
        if type(found) is dict:  # Before Python 3.13 it is a copy, which would keep a batch alive.
            found.clear()
        self.loops = self._iterators_on_stack(generator)  # The outermost comes first.
        self._is_delegating = generator.gi_yieldfrom is not None
        self._innermost = None if self._is_delegating else self._innermost_statement()

    @property
    def outer_loops(self) -> list[Any]:
        return self.loops if isinstance(self._innermost, ast.While) else self.loops[:-1]

    def arguments(self) -> list[str]:
        names, rest, keywords = inspect.getargs(self.code)
        return [*names, *filter(None, (rest, keywords))]

    def set_in_innermost_loop(self) -> set[str]:
        if self._innermost is None:
            return set() if self._is_delegating else set(self.variables)
        names = (each for each in ast.walk(self._innermost) if isinstance(each, ast.Name))
        return {each.id for each in names if isinstance(each.ctx, ast.Store)}

    def write(self, values: Mapping[str, Any]) -> None:
        self._frame.f_locals.update(values)
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), 0)

    def _iterators_on_stack(self, generator: Any) -> list[Any]:
        """The collector lists a frame's variables, and then its stack."""
        held = gc.get_referents(self._frame if sys.version_info < (3, 11) else generator)
        # From Python 3.14, a `with` statement keeps its file on the stack, after the method that closes it.
        found = [each for before, each in pairwise(held) if is_iterator(each) and not _is_exit(before)]
        for name, variable in self.variables.items():
            ids = list(map(id, found))
            if id(variable) in ids and name not in self.code.co_cellvars:
                del found[ids.index(id(variable))]
        return found

    def _innermost_statement(self) -> ast.For | ast.While | None:
        line = self._frame.f_lineno
        around = (
            each
            for each in assignments.loops_in(self.code.co_filename)
            if self.code.co_firstlineno < each.lineno <= line <= (each.body[-1].end_lineno or 0)
        )
        return max(around, key=lambda each: each.lineno, default=None)


def is_iterator(value: object) -> bool:
    return issubclass(type(value), Iterator)


def _is_exit(value: object) -> bool:
    return type(value) is MethodDescriptorType and value.__name__ == "__exit__"
