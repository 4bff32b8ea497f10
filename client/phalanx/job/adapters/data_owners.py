"""The data sets, samplers and collators that the framework's loaders are made of."""

from collections.abc import Callable, Container, Iterable, Mapping
from itertools import islice
from typing import Any

from torch.utils import data

from .. import randomness
from ..loader_settings import is_plain
from . import fields, leaves, traits
from .fields import Holds, Name, Owner
from .frames import is_iterator
from .outside_edits import written_by_fetching

_SHARED_BYTES_MAX = 64 << 10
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
        return _is_stream(thing) and bool(_members_of(value, is_iterator))

    held = fields.of(thing)
    left_out = {name for name, each in held.items() if is_in_position(each)} | _shared_cache_in(thing, held)
    return Owner(thing, fields.other_than(left_out), Holds.DATA)


def is_data_set(owner: Owner) -> bool:
    return owner.holds is Holds.DATA and hasattr(type(owner.thing), "__getitem__")


def watched_in(loaders: Iterable[Any]) -> set[int]:
    """Return the ids of the parts in which these loaders' position sees what a fetch changes."""
    return {id(each) for each in randomness.parts_of(loaders) if not _is_stream(each)}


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


def _shared_cache_in(thing: object, held: Mapping[Name, Any]) -> set[Name]:
    """Name its shared values if they are samples that the workers fill in, with their flags."""
    shared = {name: each for name, each in held.items() if leaves.is_shared_value(each)}
    is_cache = any(
        len(leaves.shared_bytes(each)) > _SHARED_BYTES_MAX or name in written_by_fetching(type(thing))
        for name, each in shared.items()
    )
    return set(shared) if is_cache else set()


def _members_of(value: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """Return the value, or the members of a collection that begins with one that is wanted."""
    members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    is_of_kind = any(map(is_wanted, islice(members, 1)))
    return list(filter(is_wanted, members)) if is_of_kind else []


def _is_torchs(thing: object) -> bool:
    return is_data(thing) or _is_stream(thing)


def _is_stream(thing: object) -> bool:
    return data.IterableDataset in type(thing).__mro__
