"""The sources that are rewritten for mypyc mean what they did. `make compiled` tests the build itself."""

import copy
import dataclasses
import sys
import types
import typing

import pytest

from deploy.compiled.rewriting import rewritten

SOURCE = '''
"""A module."""
from dataclasses import dataclass, field

@dataclass(frozen=True, slots=True, order=True)
class Point:
    x: int
    label: str | None = field(default=None, compare=False)

@dataclass(slots=True)
class Path:
    points: list[Point] = field(default_factory=list)
    length: int = field(init=False)

    def __post_init__(self) -> None:
        self.length = len(self.points)

def pairs(rows):
    return ((name, each) for name, row in rows if name for each in row if each % 2)

def rest(shares):
    return 1 - sum(each for each in shares)
'''


@pytest.fixture
def module(monkeypatch):
    made = types.ModuleType("rewritten")
    monkeypatch.setitem(sys.modules, made.__name__, made)
    exec(rewritten(SOURCE, "module.py"), vars(made))
    return made


def test_dataclasses_keep_their_ways(module):
    one, two = module.Point(1, "a"), module.Point(2)
    assert one < two and one != two and {one, module.Point(1, "b")} == {one}
    assert copy.deepcopy(one).label == dataclasses.replace(one, x=3).label == "a"
    assert module.Path([one]).length == 1
    assert module.Path().points is not module.Path().points
    assert typing.get_type_hints(module.Path) == {"points": list[module.Point], "length": int}


def test_generator_expressions_stay_lazy(module):
    row = iter(range(100))
    pairs = module.pairs([("", [1]), ("a", row)])
    assert [next(pairs), next(pairs)] == [("a", 1), ("a", 3)]
    assert next(row) == 4
    assert module.rest([0.25, 0.5]) == 0.25


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("@dataclass\nclass Child(Parent):\n x: int", "module.py:3: a compiled dataclass can have no base"),
        ("def f():\n try: pass\n except OSError: yield", "module.py:4: compiled code cannot yield"),
    ],
)
def test_what_would_compile_wrongly_is_refused(source, problem):
    with pytest.raises(SystemExit, match=problem):
        rewritten(f'"""A module."""\n{source}', "module.py")
