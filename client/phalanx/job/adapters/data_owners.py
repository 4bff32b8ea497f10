"""The data sets, samplers and collators that loaders are made of, and which of their attributes are saved.

What a data set loads by itself, such as the shard in memory, is left to the new attempt. So is the number of
that shard, which would otherwise stand beside another's samples.
"""

import functools
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from torch.utils import data

from .. import randomness
from ..loader_settings import is_plain, per_class
from . import assignments, fields, traits
from .fields import Holds, Name, Owner

_MEMBERS_MAX = 256  # No more of the data sets in one collection are followed.
_MADE = "data["


def is_data(thing: object) -> bool:
    """An iterable data set is brought to its place by reading it again."""
    kind = type(thing)
    return data.IterableDataset not in kind.__mro__ and issubclass(kind, data.Dataset | data.Sampler)


def of(thing: object) -> Owner:
    """A sampler's numbers, flags, words and generators are a part of the loader's position."""
    if not is_sampler(thing):
        return Owner(thing, holds=Holds.DATA)
    in_position = {
        name
        for name, each in fields.of(thing).items()
        if is_plain(each) or type(each) is str or randomness.is_generator(each)
    }
    return Owner(thing, fields.other_than(in_position), Holds.DATA)


def is_sampler(thing: object) -> bool:
    return issubclass(type(thing), data.Sampler) and not issubclass(type(thing), data.Dataset)


def parts_of(loaders: Iterable[Any]) -> list[Any]:
    """Return the parts that a position follows, and then the data sets in those, as in a `ConcatDataset`."""
    parts = list(randomness.parts_of(loaders))
    seen = set(map(id, parts))
    for part in parts:
        for each in _data_in(part) if is_data(part) else ():
            if id(each) not in seen:
                seen.add(id(each))
                parts.append(each)
    return parts


def made_for(training: Iterable[Any], validation: Iterable[Any], known: Iterable[Any]) -> dict[str, Any]:
    """Label the parts that were made along with the loaders, as by a data module."""
    found, seen = {}, set(map(id, known))
    for prefix, loaders in (("", training), ("validation ", validation)):
        parts = parts_of(loaders)
        collators = {id(getattr(each, "__dict__", {}).get("collate_fn")) for each in parts}
        for number, each in enumerate(parts):
            if id(each) not in seen and (is_data(each) or (id(each) in collators and _is_scripts(each))):
                seen.add(id(each))
                found[f"{_MADE}{prefix}{number}]"] = each
    return found


def is_made_with_a_loader(label: str) -> bool:
    return label.startswith(_MADE)


def without_what_it_loads(owner: Owner) -> Owner:
    """Its code tells, where no position has watched its fetches. A counter alone is worth saving."""
    names, held = _set_by_fetching(type(owner.thing)), fields.of(owner.thing)
    if all(is_plain(each) or randomness.is_generator(each) for each in map(held.get, names)):
        return owner
    return owner._replace(keeps=lambda name: owner.keeps(name) and name not in names)


def tied_to(unsaved: Collection[Name], codes: Callable[[], Iterable[CodeType]]) -> Container[Name]:
    """Return the attributes that are set along with one of these, such as the length of a file's samples."""
    together = (assignments.stored_by(each) for each in codes() if each.co_name != "__init__")
    return {name for each in together if not each.isdisjoint(unsaved) for name in each} if unsaved else ()


@per_class
def _set_by_fetching(kind: type) -> set[str]:
    names, found = ["__getitem__", "__getitems__", "__len__"], set()
    for name in names:
        for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            if type(member) is functools.cached_property:
                found.add(name)
            for code in _codes_of(member):
                found |= assignments.stored_by(code)
                names += set(code.co_names).difference(names, ["__init__"])
    return found


def _codes_of(member: Any) -> Iterator[CodeType]:
    """It may be a method, a decorated one or a property."""
    if type(member) is FunctionType:
        yield from assignments.nested(member.__code__)
    for link in ("__wrapped__", "fget", "func"):
        if callable(inner := getattr(member, link, None)):
            yield from _codes_of(inner)


def _data_in(thing: object) -> Iterator[Any]:
    for value in fields.of(thing).values():
        members = (
            value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        )
        if any(map(is_data, islice(members, 1))):
            yield from filter(is_data, islice(members, _MEMBERS_MAX))


def _is_scripts(thing: object) -> bool:
    return traits.is_in_script(type(thing)) and fields.is_open(type(thing))
