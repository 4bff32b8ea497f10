"""What a script's code says about variables whose saved values would mislead a new attempt.

A flag that a signal handler has set must not stop the next attempt too. And a flag or a key by which the
script knows that it has opened a file, or loaded a shard, is false in an attempt that has yet to do so.
"""

import ast
import dis
import functools
import linecache
import re
import signal
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

from . import fields, traits

_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
# What these calls set up may end with the attempt, and it is harmless to make them again.
_SETTING_UP = re.compile(r"(.*\.)?(makedirs|mkdir|start_run)|wandb\.(init|login|watch)")
_FILLING = re.compile(
    r"(append|extend|pop)(left)?|insert|add|update|setdefault|popitem|clear|remove|discard|move_to_end"
)
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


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
                self._assigned.update(stored_by(code))
                words = list(_words(code.co_consts))
                self._flags.update(words, ((each,) for each in words))
                for helper in _called_by(handler, codes()):
                    self._flags.update(stored_by(helper))

    def sets(self, name: object, value: object) -> bool:
        """A handler may also set a flag in a dictionary, with `setattr`, or through another function."""
        return name in self._assigned or (type(value) is bool and name in self._flags)


def guards_of(missing: Collection[object], codes: Iterable[CodeType]) -> set[str]:
    """Return the flags and keys that an `if` tests, and that its branch sets as it makes one of these.

    A branch that only sets up a folder or a tracker counts too.
    """
    functions, by_name = _functions_near(codes)
    found: set[str] = set()
    for function in functions:
        for test, branch in _branches(function.body):
            made, assigned = _assigned(_with_helpers(branch, by_name))
            if any(each in missing for each in made) or _only_sets_up(branch):
                found |= assigned & set(map(_name, ast.walk(test)))
    return found


def is_made_on_demand(names: Collection[object], codes: Iterable[CodeType]) -> bool:
    """Whether the script makes one of these when it finds it missing, rather than at a certain step."""
    functions, by_name = _functions_near(codes)

    def set_by(branch: list[ast.stmt]) -> set[str]:
        statements = (each for each in _walk(_with_helpers(branch, by_name)) if isinstance(each, ast.Assign))
        parts = (part for each in statements for target in each.targets for part in ast.walk(target))
        stored = (each for each in parts if isinstance(getattr(each, "ctx", None), ast.Store))
        return {_name(each.value if isinstance(each, ast.Subscript) else each) for each in stored} - {""}

    for function in functions:
        for test, branch in _branches(function.body):
            parts = list(ast.walk(test))
            tested = {each.value if isinstance(each, ast.Constant) else _name(each) for each in parts}
            is_scheduled = any(isinstance(each, ast.Mod | ast.Eq) for each in parts)
            if not is_scheduled and set_by(branch) & tested and not set_by(branch).isdisjoint(names):
                return True
        for handler in (each for each in ast.walk(function) if isinstance(each, ast.ExceptHandler)):
            if _name(handler.type or handler) != "StopIteration" and not set_by(handler.body).isdisjoint(
                names
            ):
                return True
    return False


def signature(code: CodeType) -> object:
    """This tells two lambdas of one function apart, and holds when lines are added above them."""
    constants = [each for each in code.co_consts if type(each) in (int, float, str)]
    return code.co_name, code.co_code, code.co_names, code.co_freevars, constants


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from nested(each)


@functools.lru_cache(maxsize=4096)
def stored_by(code: CodeType) -> frozenset[str]:
    """Return the attributes that it sets, and the variables other than its local ones."""
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in _STORES)


@functools.lru_cache(maxsize=4096)
def written_by(code: CodeType) -> frozenset[str]:
    """Return the attributes that it sets, or in which it sets, adds or takes out anything."""
    nodes, found = _nodes_of(code), set(stored_by(code))
    copies = (
        each for each in nodes if isinstance(each, ast.Assign) and isinstance(each.value, ast.Attribute)
    )
    aliases = {each.targets[0].id: each.value for each in copies if isinstance(each.targets[0], ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and (
            not isinstance(node.ctx, ast.Load) or _FILLING.fullmatch(_name(node))
        ):
            holder = node.value
            while isinstance(holder, ast.Attribute | ast.Subscript):
                found.add(_name(holder))
                holder = holder.value
            if isinstance(holder, ast.Name) and holder.id in aliases:
                found.update(_attributes_in(aliases[holder.id]))
    return frozenset(found - {""})


def tested_by(code: CodeType) -> set[str]:
    """Return the attributes that its conditions look at."""
    tests = (each.test for each in _nodes_of(code) if isinstance(each, ast.If | ast.IfExp | ast.While))
    return {name for each in tests for name in _attributes_in(each)}


def variables_set_by(code: CodeType) -> set[str]:
    """Python 3.13 has instructions that name two variables."""
    stores = (
        each for each in dis.get_instructions(code) if each.opname.startswith(("STORE_FAST", "STORE_DEREF"))
    )
    names = (
        each.argval[: each.opname.count("STORE")] if type(each.argval) is tuple else [each.argval]
        for each in stores
    )
    return {name for each in names for name in each}


@functools.cache
def loops_in(path: str) -> list[ast.For | ast.While]:
    return [each for each in _nodes_in(path) if isinstance(each, ast.For | ast.While)]


def _functions_near(codes: Iterable[CodeType]) -> tuple[list[ast.FunctionDef], dict[str, ast.FunctionDef]]:
    """Return all the functions in these codes' files, as a list and by name."""
    functions = [each for path in {code.co_filename for code in codes} for each in _functions_in(path)]
    return functions, {each.name: each for each in functions}


@functools.cache
def _functions_in(path: str) -> list[ast.FunctionDef]:
    """A resumed run restores its variables several times, and parses each file only once."""
    return [each for each in _nodes_in(path) if isinstance(each, ast.FunctionDef)]


def _nodes_of(code: CodeType) -> list[ast.AST]:
    def first_line(function: ast.FunctionDef) -> int:
        return min([function.lineno, *(each.lineno for each in function.decorator_list)])

    functions = _functions_in(code.co_filename)
    return list(_walk([each for each in functions if first_line(each) == code.co_firstlineno]))


def _attributes_in(node: ast.AST) -> Iterator[str]:
    return (each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute))


def _nodes_in(path: str) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse("".join(linecache.getlines(path))))
    except (SyntaxError, ValueError):
        return ()


def _with_helpers(branch: list[ast.stmt], functions: Mapping[str, ast.FunctionDef]) -> list[ast.stmt]:
    called = (_name(each.func) for each in _walk(branch) if isinstance(each, ast.Call))
    return [*branch, *(each for name in called if name in functions for each in functions[name].body)]


def _branches(body: list[ast.stmt]) -> Iterator[tuple[ast.expr, list[ast.stmt]]]:
    """Yield each test with what it governs. One that waits for a step or a better loss is no guard."""
    for number, each in enumerate(body):
        if isinstance(each, ast.If):
            if any(isinstance(part, _ORDERINGS) for part in ast.walk(each.test)):
                continue
            is_early_exit = isinstance(each.body[-1], ast.Return | ast.Continue)
            for branch in (each.body, each.orelse, body[number + 1 :] if is_early_exit else []):
                yield each.test, branch
        for name in ("body", "orelse", "finalbody"):
            yield from _branches(getattr(each, name, []))


def _assigned(body: list[ast.stmt]) -> tuple[set[str], set[str]]:
    """Return the names that are given something other than a constant, and all that are given anything."""
    made, assigned = set[str](), set[str]()
    for each in _walk(body):
        if isinstance(each, ast.Assign):
            parts = (part for target in each.targets for part in ast.walk(target))
            stored = (part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store))
            names = set(map(_name, stored)) - {""}
            assigned |= names
            made |= set() if isinstance(each.value, ast.Constant) else names
    return made, assigned


def _only_sets_up(body: list[ast.stmt]) -> bool:
    values = [
        getattr(each, "value", None) if isinstance(each, ast.Expr | ast.Assign) else None for each in body
    ]
    calls = [ast.unparse(each.func) for each in values if isinstance(each, ast.Call)]
    is_simple = all(isinstance(each, ast.Call | ast.Constant) for each in values)
    return is_simple and {bool(_SETTING_UP.fullmatch(each)) for each in calls if each != "print"} == {True}


def _walk(body: list[ast.stmt]) -> Iterator[ast.AST]:
    return (part for each in body for part in ast.walk(each))


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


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
