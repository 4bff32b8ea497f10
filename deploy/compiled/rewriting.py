"""This module rewrites what mypyc would leave slow, or would change the meaning of.

- A dataclass's generated methods stay interpreted, so they are written out.
- mypyc forgets a class's annotations, by which the store and the settings are read, so they are put back.
- mypyc turns a generator expression into a list, so it is made from `map`, which stays lazy.
- It inlines `sum` of a generator, which from Python 3.12 rounds differently, so `sum` is given a list.
- In `1 - sum(floats)` it takes the call for an int, so such an operand is shielded from its context.

The result behaves as the source does, except that a frozen dataclass can be assigned to. The model's records
are never part of a cycle, so they are also hidden from the garbage collector.
"""

import ast
from typing import NamedTuple

# mypyc inlines a generator expression that is given to `any`, `all` or `next`, and the rest use all of it.
CONSUMERS = {"any", "all", "next", "fsum", "min", "max", "sorted", "join", "extend", "update"}
CONSUMERS |= {"list", "tuple", "set", "frozenset", "dict", "fromkeys", "Counter"}
GENERIC = {"sum", "min", "max", "abs", "next", "get", "pop"}
ORDERINGS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
IMPORTS = """
import dataclasses as _dataclasses, itertools as _itertools, typing as _typing
if _typing.TYPE_CHECKING:
    from mypy_extensions import mypyc_attr
"""


class Field(NamedTuple):
    name: str
    hint: str
    options: dict[str, str]  # These are the arguments of `dataclasses.field`, as source.


def rewritten(source: str, file_name: str) -> str:
    module = ast.parse(source, file_name)
    _refuse_yields_in_handlers(module, file_name)
    module = _Expressions().visit(module)
    docstring, *statements = module.body
    module.body = [docstring, *ast.parse(IMPORTS).body]
    for statement in statements:
        module.body.append(statement)
        if isinstance(statement, ast.ClassDef):
            module.body += _rewrite_class(statement, f"{file_name}:{statement.lineno}")
    return ast.unparse(ast.fix_missing_locations(module)) + "\n"


def _refuse_yields_in_handlers(module: ast.Module, file_name: str) -> None:
    """A compiled generator that is dropped there leaves its exception as the one being handled, for good."""
    for handler in (each for each in ast.walk(module) if isinstance(each, ast.ExceptHandler)):
        if any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(handler)):
            raise SystemExit(f"{file_name}:{handler.lineno}: compiled code cannot yield inside `except`")


def _rewrite_class(cls: ast.ClassDef, place: str) -> list[ast.stmt]:
    """Change the class in place, and return the statements that must follow it."""
    fields = [_field(each) for each in cls.body if isinstance(each, ast.AnnAssign)]
    options = _dataclass_options(cls)
    restored: dict[str, object] = {"__annotations__": {each.name: each.hint for each in fields}}
    if options is not None:
        if cls.bases or any("ClassVar" in each.hint or "InitVar" in each.hint for each in fields):
            raise SystemExit(f"{place}: a compiled dataclass can have no base, ClassVar or InitVar")
        own = {each.name for each in cls.body if isinstance(each, ast.FunctionDef)}
        methods = {"__init__": _initializer(fields, options, "__post_init__" in own, place)}
        methods |= _comparisons(cls.name, fields, options)
        if not options.get("kw_only") and all(each.options.get("init") != "False" for each in fields):
            values = "".join(f"self.{each.name}, " for each in fields)
            methods["__reduce__"] = f"def __reduce__(self) -> _typing.Any: return {cls.name}, ({values})"
        cls.body += [ast.parse(text).body[0] for name, text in methods.items() if name not in own]
        kw_only = options.get("kw_only", False)
        cls.decorator_list = [_expression(f"_dataclasses.dataclass(init=False, eq=False, {kw_only=})")]
        if place.startswith("phalanx_scheduler/model/"):
            cls.decorator_list.append(_expression("mypyc_attr(acyclic=True)"))
        restored["__slots__"] = tuple(each.name for each in fields)
    lines = [f"setattr({cls.name}, {name!r}, {value!r})" for name, value in restored.items() if fields]
    return ast.parse("\n".join(lines)).body


def _dataclass_options(cls: ast.ClassDef) -> dict[str, bool] | None:
    match cls.decorator_list:
        case [ast.Name("record")]:
            return {"frozen": True}
        case [ast.Name("dataclass")]:
            return {}
        case [ast.Call(ast.Name("dataclass"), [], keywords)]:
            return {str(each.arg): ast.literal_eval(each.value) for each in keywords}
    return None


def _field(statement: ast.AnnAssign) -> Field:
    hint = statement.annotation
    match statement.value:
        case ast.Call(ast.Name("field"), [], keywords):
            options = {str(each.arg): ast.unparse(each.value) for each in keywords}
        case None:
            options = {}
        case default:
            options = {"default": ast.unparse(default)}
    text = str(hint.value) if isinstance(hint, ast.Constant) else ast.unparse(hint)
    return Field(ast.unparse(statement.target), text, options)


def _initializer(fields: list[Field], options: dict[str, bool], has_post_init: bool, place: str) -> str:
    parameters, lines = ["self", "*"] if options.get("kw_only") else ["self"], []
    for name, hint, given in fields:
        made = f"({given['default_factory']})()" if "default_factory" in given else None
        if given.get("init") == "False":
            value = made or given.get("default")
        elif made:
            if hint.endswith("None"):
                raise SystemExit(f"{place}: {name} cannot both have a default factory and be None")
            parameters.append(f"{name}: {f'{hint} | None'!r} = None")
            value = f"{made} if {name} is None else {name}"
        else:
            parameters.append(f"{name}: {hint!r}" + (f" = {given['default']}" if "default" in given else ""))
            value = name
        if value:
            lines.append(f"self.{name} = {value}")
    if has_post_init:
        lines.append("self.__post_init__()")
    return f"def __init__({', '.join(parameters)}) -> None: {'; '.join(lines) or 'pass'}"


def _comparisons(cls: str, fields: list[Field], options: dict[str, bool]) -> dict[str, str]:
    if not options.get("eq", True):
        return {}
    names = [each.name for each in fields if each.options.get("compare") != "False"]
    mine, theirs = (f"({''.join(f'{whose}.{name}, ' for name in names)})" for whose in ("self", "other"))
    is_equal = " and ".join([f"isinstance(other, {cls})", *(f"self.{n} == other.{n}" for n in names)])
    methods = {"__eq__": f"def __eq__(self, other: object) -> bool: return self is other or {is_equal}"}
    if options.get("frozen"):
        methods["__hash__"] = f"def __hash__(self) -> int: return hash({mine})"
    for name, sign in ORDERINGS.items() if options.get("order") else ():
        methods[f"__{name}__"] = f"def __{name}__(self, other: {cls!r}) -> bool: return {mine}{sign}{theirs}"
    return methods


class _Expressions(ast.NodeTransformer):
    def __init__(self) -> None:
        self._consumed: set[ast.expr] = set()

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp(element, clauses), *_]):
                node.args[0] = ast.ListComp(element, clauses)
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [first, *_]) if name in CONSUMERS:
                self._consumed.add(first)
            case ast.Starred(value) | ast.Assign([ast.Tuple()], value):
                self._consumed.add(value)
            case ast.BinOp():
                node.right = _shielded(node.right)
            case ast.AugAssign():
                node.value = _shielded(node.value)
            case ast.Compare(_, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), *_]):
                node.comparators = list(map(_shielded, node.comparators))
        self.generic_visit(node)
        if isinstance(node, ast.GeneratorExp) and node not in self._consumed:
            return _expression(_lazily(ast.unparse(node.elt), node.generators))
        return node


def _shielded(operand: ast.expr) -> ast.expr:
    match operand:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in GENERIC:
            return _expression(f"({ast.unparse(operand)},)[0]")
    return operand


def _lazily(element: str, clauses: list[ast.comprehension]) -> str:
    """Each item of the first clause becomes a list of one value or none, and the lists are chained."""
    first, *rest = clauses
    value = _lazily(element, rest) if rest else element
    conditions = "".join(f" if ({ast.unparse(each)})" for each in first.ifs)
    one = f"lambda _item: [({value}) for {ast.unparse(first.target)} in [_item]{conditions}]"
    values = f"_itertools.chain.from_iterable(map({one}, {ast.unparse(first.iter)}))"
    return f"_itertools.chain.from_iterable({values})" if rest else values


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body
