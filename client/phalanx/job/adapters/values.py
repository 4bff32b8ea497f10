"""Turns an attribute or a variable of a script's into a value that can be saved. `restorer.py` turns it back.

It is saved as plain collections and tensors, in which anything else stands as
`(MARK, form, name, contents)`. So a save loads without the script's classes.

Whatever training has not changed is marked as the same as at first, and keeps the value that the new attempt
has given it. That may be a port, a folder with the time in its name, or a setting that its owner has edited.
To tell, each value adds some tokens to a list, which is compared with the list from before training.
"""

import copy
import dataclasses
import functools
import hashlib
import io
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from .. import randomness
from . import blocks, blueprints, fields, hooks, leaves, traits
from .blocks import Blocks
from .leaves import TooLargeError, is_tensor
from .names import name_of
from .row_hashes import every
from .rows import Rows

_GLANCED = 32
_EDITS_BYTES_MAX = 256 << 20
_CHEAP_BYTES = 256 << 20  # Even a quick look reads this much of the large tensors.
_BULK = 1_000  # A plain collection with more members is pickled whole, which is much faster.

SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size))
_DICTS = (dict, OrderedDict, Counter)
HOOKS = fields.EVERY_MODULES - {"training", "_parameters", "_buffers", "_modules"}

MARK = "phalanx.attribute"
BLUEPRINT = ""  # A module that training has made has this field, by which it can be made again.
MEMBERS = "[]"  # A collection of the script's own class has its members in this field.
LEFT = (MARK, "left", "unsaved", None)  # This cannot be saved, and is left to the new attempt.
DELETED = (MARK, "gone", "", None)  # Training has deleted this key or attribute.
SAME = (MARK, "same", (), LEFT)  # No part of this attribute has changed.

Place = tuple[object, ...]  # These names, keys and indices lead from an owner to a value.


class Limits(NamedTuple):
    """These hold for each attribute. A tensor counts as one value."""

    values: int
    bulk_bytes: int
    tensors: float = float("inf")
    bytes: float = float("inf")


@dataclasses.dataclass
class First:
    """The values as they were before training, by their places."""

    tokens: dict[Place, list[object]] = dataclasses.field(default_factory=dict)
    saved: dict[Place, Any] = dataclasses.field(default_factory=dict)
    # These places had an object that was first met at another. Each has its id, and that place.
    shared: dict[Place, tuple[int, Place]] = dataclasses.field(default_factory=dict)
    rows: dict[Place, Rows] = dataclasses.field(default_factory=dict)  # These collections are long.
    # These attributes are too large to describe in full, so each collection in them counts as a long one.
    coarse: set[Place] = dataclasses.field(default_factory=set)
    blocks: dict[Place, Blocks] = dataclasses.field(default_factory=dict)  # These tensors are large.

    arrays: dict[Place, weakref.ref[Any]] = dataclasses.field(default_factory=dict)  # These include tensors.
    # Training has put other arrays here. The first ones may share their memory, so they must not be filled.
    replaced: set[Place] = dataclasses.field(default_factory=set)
    # Each object had these fields, by its id. Training may delete one, and move the object.
    contents: dict[int, Mapping[fields.Name, Any]] = dataclasses.field(default_factory=dict)
    # These are the ones that are still alive. A new object may have been given the id of any other.
    objects: weakref.WeakValueDictionary[int, Any] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )

    def keys_at(self, place: Place) -> set[object]:
        saved: Any = self.saved.get(place)
        saved = saved[3] if form(saved) == "defaultdict" else saved
        return set(saved) if isinstance(saved, dict) else set()

    def fields_of(self, thing: object, place: Place) -> set[fields.Name]:
        """Return the fields that it had, and those of any object of its class that it has replaced."""
        saved: Any = self.saved.get(place)
        replaced = saved[3] if form(saved) == "object" and saved[2] == name_of(type(thing)) else {}
        return {*replaced, *self.contents.get(id(thing), ())} - {BLUEPRINT, MEMBERS}

    def forget(self, labels: Container[object]) -> None:
        for table in (self.tokens, self.saved, self.shared, self.rows, self.blocks, self.arrays):
            for place in [each for each in table if each[0] in labels]:
                del table[place]


class Live:
    """What is saved by other means. An attribute that holds one of these only refers to it."""

    def __init__(self, model: Any, owners: dict[str, fields.Owner], others: list[Any]) -> None:
        self.model = model
        buffers = (each.kept() for label, each in owners.items() if label.endswith("._buffers"))
        ours = {id(each) for kept in buffers for each in kept.values()}
        tensors = [
            each for each in (*model.named_parameters(), *model.named_buffers()) if id(each[1]) not in ours
        ]
        self.named = {f"model.{name}".rstrip("."): each for name, each in (*model.named_modules(), *tensors)}
        self.named |= {label: each.thing for label, each in owners.items()}
        self.names = dict.fromkeys(map(id, others), "") | {
            id(each): name for name, each in self.named.items()
        }
        self._addresses = {each.data_ptr() for each in (*dict(tensors).values(), *others) if is_tensor(each)}

    def holds(self, value: Any) -> bool:
        is_view = is_tensor(value) and value.data_ptr() != 0 and value.data_ptr() in self._addresses
        return is_view or id(value) in self.names


class Describer:
    def __init__(
        self, live: Live, first: First, is_signalled: Callable[[object, object], bool], *, is_first: bool
    ) -> None:
        self.live, self._first, self._is_signalled, self._is_first = live, first, is_signalled, is_first
        self.is_passed_over: Callable[[Any, Any], bool] = lambda _label, _name: False
        self.is_quick = False  # Large data is then taken to be as it last was, if a sample is.
        self.reads_tensors = False  # A quick look then still reads all of the large ones.
        self.hidden: set[Place] = set()  # These have edits that a quick look would miss.
        self.unchanged: dict[Place, Any] = {}
        self.unsaved: set[object] = set()  # These name what training has made, and we cannot save.
        self.iterators: dict[Place, Any] = {}  # `iterators.py` saves these.
        # It also saves these loaders, which training has made, and a new `eval_dataset`.
        self.loaders: dict[Place, Any] = {}
        # What is shared stays shared. The values are kept, so that their ids stay theirs.
        self._done: dict[int, tuple[Any, Any, Place]] = {}
        self._tokens: list[object] = []
        self._parts: dict[int, int] = {}  # The rows that are being described share these.
        self._reader, self._large_bytes = blocks.Reader(), 0
        self._limits, self._holds, self._is_coarse = Limits(0, 0), fields.Holds.STATE, False
        self._values = self._tensors = self._bytes = 0

    def attribute(self, value: Any, place: Place, limits: Limits, holds: fields.Holds) -> Any:
        self._tokens, self._limits, self._holds = [], limits, holds
        self._values = self._tensors = self._bytes = 0
        done, self._is_coarse = len(self._done), place in self._first.coarse
        try:
            saved = self._field(value, place)
        except Exception as error:
            while len(self._done) > done:
                self._done.popitem()
            if self._is_first and type(error) in (TooLargeError, RecursionError) and not self._is_coarse:
                self._first.coarse.add(place)
                return self.attribute(value, place, limits, holds)
            if type(error) is RecursionError:
                raise TooLargeError("Python's limit on how deep values may nest") from None
            raise
        return SAME if form(saved) == "same" and saved[2] == place else saved

    @property
    def _may_hold_data(self) -> bool:
        return self._holds is not fields.Holds.STATE

    def origin_of(self, value: object) -> Place:
        """Return the place where it was first met."""
        return self._done[id(value)][2] if id(value) in self._done else ()

    def place_in_script(self, value: object) -> Place:
        """Return its origin if an attribute or a variable has it, and not only a generator's frame."""
        origin = self.origin_of(value)
        return origin if origin and origin[0] in self.live.named else ()

    def _field(self, value: Any, place: Place) -> Any:
        """What a signal handler sets, such as a flag that stops training, belongs to this attempt alone."""
        start = len(self._tokens)
        if type(value) not in SCALARS:
            return self._value(value, place)
        if place and self._is_signalled(place[-1], value):
            return LEFT
        return self._compared(self._value(value, place), place, start)

    def _value(self, value: Any, place: Place, *, may_be_part: bool = True) -> Any:
        self._values += 1
        if self._values > self._limits.values:
            raise TooLargeError(f"{self._limits.values:,} values")
        start = len(self._tokens)
        if type(value) in SCALARS:
            self._tokens.append(value)
            return value
        if may_be_part and id(value) in self._parts:
            return MARK, "part", "", self._parts[id(value)]
        was, origin = self._first.shared.get(place, (None, ()))
        if was == id(value) and was not in self._done and self.is_passed_over(*origin[:2]):
            self._value(value, origin)
            del self._tokens[start:]
        if id(value) in self._done:
            _, saved, origin = self._done[id(value)]
            is_another = was is not None and (was != id(value) or origin in self._first.replaced)
            self._tokens.append(object() if is_another and not self._is_first else origin)
            if any(each[: len(origin)] == origin for each in self.hidden):
                self.hidden.add(place)
            if self._is_first and place:
                self._first.shared[place] = id(value), origin
            has_changed = not self._is_first and form(saved) != "same"
            return saved if has_changed else self._compared(saved, place, start, value)
        saved = self._compared(self._new_value(value, place), place, start, value)
        self._done[id(value)] = value, saved, place
        return saved

    def _compared(self, saved: Any, place: Place, start: int, value: Any = None) -> Any:
        """The value's tokens begin at `start`. A key or a member of a set has no place."""
        if self._is_first and place:
            self._first.tokens[place], self._first.saved[place] = self._tokens[start:], saved
        elif self._is_unchanged(place, start):
            if value is not None:
                self.unchanged[place] = value
            return MARK, "same", place, saved
        return saved

    def _is_unchanged(self, place: Place, start: int) -> bool:
        first = self._first.tokens.get(place)
        return first is not None and len(first) == len(self._tokens) - start and first == self._tokens[start:]

    def _new_value(self, value: Any, place: Place) -> Any:
        kind = type(value)
        self._tokens.append(kind)
        if reference := self._reference(value):
            self._tokens.append(reference)
            return reference
        if place and kind in (torch.Tensor, np.ndarray):
            if self._is_first:
                self._first.arrays[place] = weakref.ref(value)
            elif place in self._first.arrays and self._first.arrays[place]() is not value:
                self._first.replaced.add(place)
        if is_tensor(value) or leaves.is_array(value):
            return self._tensor(value, place)
        if leaves.is_sparse(value) and not value.grad_fn:
            return self._sparse(value, place)
        # A private mapping that training has opened is left to it, as a file is.
        if kind is np.memmap and value.mode == "c":
            self._tokens.append(id(value))
            if self._is_first or self._first.tokens.get(place, [])[:2] == self._tokens[-2:]:
                return self._tensor(value, place)
        if kind is np.ndarray and value.dtype == object and (saved := self._objects(value, place)):
            return saved
        if (kind in (list, tuple, set, dict) and (saved := self._collection(value, place))) or (
            leaves.is_simple_iterator(kind) and (saved := self._bulk(value, place))
        ):
            return saved
        if kind in (list, deque):
            return self._filled(value, [] if kind is list else deque(maxlen=value.maxlen), place)
        if kind in _DICTS:
            return self._filled(value, kind(), place)
        if kind is defaultdict:
            return MARK, "defaultdict", name_of(value.default_factory), self._filled(value, {}, place)
        if kind is set:
            return LEFT if LEFT in (saved := {self._key(each, LEFT) for each in value}) else saved
        if kind is tuple or (
            issubclass(kind, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields"))
        ):
            members = tuple(self._value(each, place and (*place, at)) for at, each in enumerate(value))
            return members if kind is tuple else (MARK, "namedtuple", name_of(kind), members)
        if issubclass(kind, torch.optim.Optimizer):
            return MARK, "optimizer", "", self._value(value.state_dict(), (*place, "state"))
        if kind is functools.partial:
            parts = [value.func, value.args, value.keywords]
            return MARK, "partial", "", self._value(parts, (*place, "parts"))
        is_bound = kind is MethodType and id(value.__self__) in self._done and _is_own_method(value)
        if is_bound and fields.is_open(type(value.__self__)):
            self._tokens.append(value.__name__)
            return MARK, "bound", value.__name__, self._value(value.__self__, (*place, "__self__"))
        if kind is RemovableHandle:
            self._tokens.append(hook := hooks.place_of(value, self.live.model))
            return MARK, "handle", "", hook
        if randomness.is_generator(value):
            self._add_token(place, lambda: leaves.generator_token(value))
            return MARK, "generator", "", copy.deepcopy(value) if self._is_first else value
        # A shared value outside a data set may be a flag that stops this attempt's helper processes.
        is_of_data = self._holds is fields.Holds.DATA and len(place) == 2
        if is_of_data and leaves.is_shared_value(value) and self._was_there(kind, place):
            self._tokens.append(contents := bytes(leaves.shared_bytes(value)))
            return MARK, "shared", "", contents
        if leaves.is_table(value):
            return self._table(value, place)
        if leaves.is_self_contained(value):
            self._tokens.append(repr(value))
            return MARK, "copy", "", value
        if traits.package_of(kind) == "sklearn" and (saved := self._bulk(value, place, is_trusted=True)):
            return saved
        with suppress(TooLargeError):  # The rest of the attribute is still worth saving.
            is_trusted = leaves.is_packed(kind)
            if (is_trusted or kind is frozenset) and (
                saved := self._bulk(value, place, is_trusted=is_trusted)
            ):
                return saved
        is_open = fields.is_open(kind) or fields.collection_below(kind)
        if is_open or (fields.is_configuration(kind) and self._was_there(kind, place)):
            return self._object(value, place)
        is_file = issubclass(kind, io.IOBase) or hasattr(kind, "write")
        if place and issubclass(kind, Iterator) and (not is_file or leaves.is_file_being_read(value)):
            self.iterators[place] = value
        self._tokens.append(id(value))
        if place and not self._is_unchanged(place, len(self._tokens) - 2):
            self.unsaved.add(place[-1])
            if kind is torch.utils.data.DataLoader or place[1:] == ("eval_dataset",):
                self.loaders[place] = value
        return LEFT

    def _bulk(self, value: Any, place: Place, *, is_trusted: bool = False) -> Any:
        """Return None if it is not plain data."""
        pickled = leaves.pickled_if_plain(value, self._limits.bulk_bytes, is_trusted=is_trusted)
        if pickled is None:
            return None
        self._tokens.append(hashlib.sha256(pickled).digest())
        return LEFT if self._is_unchanged(place, len(self._tokens) - 2) else (MARK, "pickled", "", pickled)

    def _collection(self, value: Any, place: Place) -> Any:
        """Return None if it is to be described member by member."""
        if self._is_first and place:
            with suppress(TooLargeError):
                if not self._is_coarse:
                    saved = self._bulk(value, place) if len(value) > _BULK else None
                    if saved or len(value) <= (_BULK if self._may_hold_data else self._limits.values):
                        return saved
            self._first.rows[place] = Rows(value, self.live.names)
        origin = self._first.shared.get(place, (None, place))[1]
        if origin in self._first.rows and (saved := self._rows(value, place, origin)):
            return saved
        return self._bulk(value, place) if len(value) > _BULK else None

    def _objects(self, value: Any, place: Place) -> Any:
        """It is a NumPy array of objects. Return None if none of them can be saved."""
        if self._is_first and place:
            self._first.rows[place] = Rows(value, self.live.names)
        origin = self._first.shared.get(place, (None, place))[1]
        saved = self._rows(value, place, origin) if origin in self._first.rows else None
        saved = saved or self._bulk(cells := value.ravel().tolist(), ()) or self._filled(cells, [], place)
        return None if saved is LEFT else (MARK, "objects", value.shape, saved)

    def _rows(self, value: Any, place: Place, origin: Place) -> Any:
        """Return None if its edits do not describe it. A sample also shows a change to a table in a row."""
        first, start, is_array = self._first.rows[origin], len(self._tokens) - 1, type(value) is np.ndarray
        self._tokens += [value.shape] if is_array else []
        kind = name_of(list if is_array else type(value))
        self._done[id(value)] = value, LEFT, place  # A row may refer to it.
        if not (edits := None if self._is_first else first.edits(value, is_quick=self.is_quick)):
            members = value.values() if type(value) is dict else value
            sample = [] if self._is_coarse else every(1 + len(first) // _GLANCED, members)
            for number, each in enumerate(sample):
                self._value(each, (*place, "sample", number))
            is_same = self._is_first or place != origin or is_array or self._is_unchanged(place, start)
            return (MARK, "rows", kind, (origin, len(first), None, [], [], {})) if is_same else None
        if type(value) is set:  # Its order differs between processes.
            return None
        self._tokens.append(object())
        if first.has_hidden_edits:
            self.hidden.add(place)
        outer, self._parts = self._parts, edits.part_numbers
        try:
            parts = {
                number: self._value(each, (*place, "parts", number), may_be_part=False)
                for number, each in edits.changed_parts.items()
            }
            is_bulk = len(edits.changed) > _BULK
            pickled = is_bulk and leaves.pickled_if_plain(edits.changed, _EDITS_BYTES_MAX, self._parts)
            saved = (
                (MARK, "pickled", "", pickled)
                if pickled
                else self._filled(edits.changed, [], (*place, "changed"))
            )
        finally:
            self._parts = outer
        return MARK, "rows", kind, (origin, len(first), edits.sources, edits.numbers, saved, parts)

    def _reference(self, value: Any) -> Any:
        """Return the mark of a value that the new attempt has too, or None."""
        kind = type(value)
        if self.live.holds(value) and not name_of(value):
            return (MARK, "live", name, None) if (name := self.live.names.get(id(value))) else LEFT
        if kind is MethodType and (owner := self.live.names.get(id(value.__self__))):
            return (MARK, "method", owner, value.__name__) if _is_own_method(value) else LEFT
        return (MARK, "named", name, None) if (name := name_of(value)) else None

    def _object(self, value: Any, place: Place) -> Any:
        contents: dict[fields.Name, Any] = {}
        self._done[id(value)] = value, (saved := (MARK, "object", name_of(type(value)), contents)), place
        left_out = HOOKS if issubclass(type(value), torch.nn.Module) else ()
        if left_out and not self._was_there(type(value), place) and "_modules" not in place:
            contents[BLUEPRINT] = blueprints.of_loose(value)
        held = fields.of(value)
        if fields.collection_below(type(value)):
            held[MEMBERS] = fields.members_of(value)
        for name, each in held.items():
            if name not in left_out:
                self._tokens.append(name)
                contents[name] = self._field(each, (*place, name))
        if self._is_first:
            self._first.contents[id(value)] = contents
            with suppress(TypeError):  # Its class may have slots.
                self._first.objects[id(value)] = value
        contents |= dict.fromkeys(self._first.fields_of(value, place) - contents.keys(), DELETED)
        return LEFT if contents.get(MEMBERS) is LEFT and not self._was_there(type(value), place) else saved

    def _filled(self, value: Any, saved: Any, place: Place) -> Any:
        self._done[id(value)] = value, saved, place
        if isinstance(value, dict):
            for number, (key, each) in enumerate(list(value.items())):
                key = self._key(key, (MARK, "key", "", number))
                saved[key] = self._field(each, (*place, (key,)))
            for key in self._first.keys_at(place) - saved.keys():
                saved[key] = DELETED
        else:
            saved.extend(self._value(each, (*place, number)) for number, each in enumerate(list(value)))
        self._tokens.append(len(saved))
        members = saved.values() if isinstance(saved, dict) else saved
        return LEFT if members and all(each is LEFT for each in members) else saved

    def _key(self, key: Any, otherwise: Any) -> Any:
        try:
            hash(saved := self._value(key, ()))
        except TypeError:  # It is an object of the script's.
            return otherwise
        return otherwise if saved is LEFT else saved

    def _tensor(self, value: Any, place: Place) -> Any:
        is_parameter = type(value) is torch.nn.Parameter
        if not leaves.is_large(value):
            self._add_token(
                place,
                lambda: (value.dtype, blocks.version_of(value), self._reader.token(value, is_cheap=True)),
            )
        elif saved := self._edits_to_large(value, place):
            return saved
        if not (self._is_first and is_parameter):
            self._count(value.nbytes)
        if is_parameter:
            return MARK, "parameter", "", (value.detach(), value.requires_grad)
        if not is_tensor(value):
            return value
        # A view would take all of its storage into the save.
        is_cut = not self._is_first and value.untyped_storage().nbytes() > 2 * value.nbytes
        saved = value.detach().clone() if is_cut else value.detach()
        return (MARK, "leaf", "", saved) if value.requires_grad and value.is_leaf else saved

    def _sparse(self, tensor: Any, place: Place) -> Any:
        """A graph may be large, so it counts as unchanged until it is replaced or written to."""
        self._tokens.append(object() if place in self._first.replaced else blocks.version_of(tensor))
        if self._is_first or self._is_unchanged(place, len(self._tokens) - 2):
            return LEFT
        return MARK, "pickled", "", leaves.pickled_if_plain(tensor, _EDITS_BYTES_MAX, is_trusted=True)

    def _edits_to_large(self, value: Any, place: Place) -> Any:
        """Return None if it is to be saved whole."""
        if getattr(value, "grad_fn", None):  # It is a layer's latest output.
            self._tokens.append(None)
            return LEFT
        self._large_bytes += value.nbytes
        if self._is_first:
            if place:
                is_cheap = self._large_bytes <= _CHEAP_BYTES
                self._first.blocks[place] = Blocks(value, self._reader, is_cheap=is_cheap)
            return LEFT
        first, is_in_blocks = self._first.blocks.get(place), False
        if first:
            looks_same, fits = first.looks_same(value), self._bytes + value.nbytes <= self._limits.bytes
            is_passed = looks_same and not first.changed and self._large_bytes > _CHEAP_BYTES
            if is_passed and self.is_quick and not self.reads_tensors:
                return LEFT
            is_in_blocks = not fits and first.is_edited_in_place(value)
            if looks_same or is_in_blocks:
                first.compare(value, self._reader)
                if not first.changed:
                    return LEFT
                if is_passed:
                    self.hidden.add(place)
        self._tokens.append(object())
        if first and is_in_blocks:
            self._count(blocks.size_of(value, first.changed))
            return MARK, "blocks", "", blocks.taken(value, first.changed)
        return None

    def _table(self, table: Any, place: Place) -> Any:
        """If a pandas table has kept its rows and columns, only the columns that have changed are saved."""
        columns = {name: leaves.column_token(each) for name, each in leaves.as_frame(table).items()}
        self._tokens += [len(table), columns, id(table.index)]  # An index cannot be edited in place.
        if self._is_first or self._is_unchanged(place, len(self._tokens) - 4):
            return LEFT
        first: Any = self._first.tokens.get(place, [])
        is_whole = table.ndim == 1 or first[:2] != [type(table), len(table)] or first[2].keys() - columns
        saved = (
            table if is_whole else table[[each for each in columns if columns[each] != first[2].get(each)]]
        )
        self._count(int(leaves.as_frame(saved).memory_usage().sum()))
        return MARK, "copy" if is_whole else "columns", "", saved

    def _count(self, size: int) -> None:
        self._tensors, self._bytes = self._tensors + 1, self._bytes + size
        if self._tensors > self._limits.tensors:
            raise TooLargeError(f"{self._limits.tensors:,} tensors")
        if self._bytes > self._limits.bytes:
            raise TooLargeError(f"{self._limits.bytes / 2**20:,.0f} MiB")

    def _add_token(self, place: Place, token: Callable[[], object]) -> None:
        """A module's small tensors and generators are always saved, as each attempt may draw its own."""
        is_compared = self._may_hold_data and (self._is_first or place in self._first.tokens)
        self._tokens.append(token() if is_compared else object())

    def _was_there(self, kind: type, place: Place) -> bool:
        return self._is_first or self._first.tokens.get(place, [])[:1] == [kind]


def _is_own_method(method: MethodType) -> bool:
    return getattr(type(method.__self__), method.__name__, None) is method.__func__


def form(saved: Any) -> str:
    is_marked = type(saved) is tuple and len(saved) == len(LEFT) and type(saved[0]) is str
    return saved[1] if is_marked and saved[0] == MARK else ""


def is_same(attribute: Any) -> bool:
    return form(attribute) == "same" and not attribute[2]


def same_places(saved: Mapping[str, Mapping[Any, Any]]) -> set[Place]:
    """Return those that a save has as they were at first, however deep they lie."""
    found = set[Place](
        (label, name) for label in saved for name, each in saved[label].items() if is_same(each)
    )
    return found | {each[2] for each in _parts_of(saved) if form(each) == "same"}


def lacks_a_part(saved: Any) -> bool:
    """Whether training has put something in it that cannot be saved."""
    return any(form(each) == "left" for each in _parts_of(saved))


def _parts_of(saved: Any) -> Iterator[Any]:
    """What is the same as at first is not looked into."""
    waiting, seen = [saved], set()
    for each in waiting:
        yield each
        if form(each) != "same" and isinstance(each, dict | list | tuple | deque) and id(each) not in seen:
            seen.add(id(each))
            waiting += each.values() if isinstance(each, dict) else each


def spelt(place: Place) -> str:
    return ".".join(str(each[0] if type(each) is tuple else each) for each in place)
