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
from .frames import is_iterator

_MEMBERS_MAX = 256  # No more of the data sets in one collection are followed.
_LINKS = ("dataset", "collate_fn")
_MADE = "data["


def is_data(thing: object) -> bool:
    """A stream counts only where the framework reads it, since `cursors.py` follows any other."""
    return not _is_stream(thing) and issubclass(type(thing), data.Dataset | data.Sampler)


def of(thing: object) -> Owner:
    """A position has a sampler's numbers, flags, words and generators, and brings on a stream's iterators."""

    def is_in_position(value: object) -> bool:
        if is_sampler(thing):
            return is_plain(value) or type(value) is str or randomness.is_generator(value)
        return bool(_members_of(value, is_iterator))

    held = fields.of(thing) if is_sampler(thing) or _is_stream(thing) else {}
    return Owner(thing, fields.other_than({name for name in held if is_in_position(held[name])}), Holds.DATA)


def is_sampler(thing: object) -> bool:
    return issubclass(type(thing), data.Sampler) and not issubclass(type(thing), data.Dataset)


def parts_of(loaders: Iterable[Any]) -> list[Any]:
    """Return the parts that a position follows, and then the data sets in those, as in a `ConcatDataset`."""
    parts = list(randomness.parts_of(loaders))
    seen = set(map(id, parts))
    for part in parts:
        held = fields.of(part).values() if _is_torchs(part) or traits.is_in_script(type(part)) else ()
        for each in (member for value in held for member in _members_of(value, _is_torchs)):
            if id(each) not in seen:
                seen.add(id(each))
                parts.append(each)
    return parts


def made_for(
    training: Iterable[Any], validation: Iterable[Any], known: Iterable[Any], described: Container[int]
) -> dict[str, Any]:
    """Label the loaders' other parts, such as those that a data module has made along with them.

    A collator or a data set may be a plain object of the script's. `described` has the ids of those that
    are saved within an attribute or a variable.
    """
    found, seen = {}, set(map(id, known))
    for prefix, loaders in (("", training), ("validation ", validation)):
        parts = parts_of(loaders)
        linked = {id(getattr(each, "__dict__", {}).get(link)) for each in parts for link in _LINKS}
        for number, each in enumerate(parts):
            is_plain_object = id(each) in linked and id(each) not in described and fields.is_open(type(each))
            is_stream = _is_stream(each) and not hasattr(each, "load_state_dict")  # A loader restores those.
            is_own = (is_plain_object or is_stream) and traits.is_in_script(type(each))
            if id(each) not in seen and (is_own or is_data(each)):
                seen.add(id(each))
                found[f"{_MADE}{prefix}{number}]"] = each
    return found


def is_made_with_a_loader(label: str) -> bool:
    return label.startswith(_MADE)


def without_what_it_loads(owner: Owner) -> Owner:
    """Counters alone are worth saving, and so is a count of epochs beside anything."""
    names, held = _set_by_fetching(type(owner.thing)), fields.of(owner.thing)
    if all(is_plain(each) or randomness.is_generator(each) for each in map(held.get, names)):
        return owner
    left_out = {each for each in names if "epoch" not in each or not is_plain(held.get(each))}
    return owner._replace(keeps=lambda name: owner.keeps(name) and name not in left_out)


def tied_to(unsaved: Collection[Name], codes: Callable[[], Iterable[CodeType]]) -> Container[Name]:
    """Return the attributes that are set along with one of these, such as the length of a file's samples."""
    together = (assignments.stored_by(each) for each in codes() if each.co_name != "__init__")
    return {name for each in together if not each.isdisjoint(unsaved) for name in each} if unsaved else ()


@per_class
def _set_by_fetching(kind: type) -> set[str]:
    names, found = ["__getitem__", "__getitems__", "__iter__", "__next__", "__len__"], set()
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


def _members_of(value: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """Return the value, or the members of a collection that begins with one that is wanted."""
    members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    is_of_kind = any(map(is_wanted, islice(members, 1)))
    return list(filter(is_wanted, islice(members, _MEMBERS_MAX))) if is_of_kind else []


def _is_torchs(thing: object) -> bool:
    return is_data(thing) or _is_stream(thing)


def _is_stream(thing: object) -> bool:
    return data.IterableDataset in type(thing).__mro__
