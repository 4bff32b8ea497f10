"""Puts what `values.py` has described back into the objects of a new attempt.

A value is restored in place where it can be, since other objects may share it. Nothing of the save itself is
handed to the script, so one save can be restored several times.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from functools import partial
from operator import is_, setitem
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from .. import packing, randomness
from . import blocks, blueprints, fields, hooks
from .leaves import base_of, is_array, is_tensor, shared_bytes, unpickled
from .names import imported, name_of
from .rows import GONE, Rows
from .values import BLUEPRINT, HOOKS, MEMBERS, SCALARS, First, Live, Place, form

_ABSENT: Any = object()
_SETTINGS = SCALARS - {type(None)}


class _LostError(Exception):
    """The new attempt has not made this part of an attribute, and we cannot."""


class Restorer:
    def __init__(
        self, live: Live, first: First, unchanged: Mapping[Place, Any], relocated: Callable[[str], str]
    ) -> None:
        """`unchanged` has this attempt's values that are still as they were before training."""
        self._live, self._first, self._unchanged, self._relocated = live, first, unchanged, relocated
        # Each saved value is kept beside the restored one, so that its id stays its own.
        self._done: dict[int, tuple[Any, Any]] = {}
        self._filled: set[int] = set()
        self._made: set[int] = set()
        self._undone: set[Place] = set()
        self._rows_at_hand: Rows | None = None  # Their edits are being restored.
        # An edit may have added a key. An earlier release did not mark the keys that training deleted.
        self.keeps_new_keys = True
        self.deletes = True  # A hook that is yet to run again may delete an attribute itself.
        self.left_alone: Container[object] = ()  # These name settings that are not to be restored.
        # A view with other values is replaced, or else checked by a second restore, when its base is right.
        self.replaces_views, self.has_doubtful_views = True, False

    def spare(self, places: Iterable[Place]) -> None:
        """Let none of these unchanged values be filled with another, though a changed one referred to it."""
        for place in places:
            self._begin(self._first.saved[place], self._unchanged[place])

    def attribute(self, thing: object, name: fields.Name, saved: Any, place: Place) -> None:
        self._field(thing, fields.of(thing), name, saved, place)

    def _field(
        self, thing: object, now: Mapping[Any, Any], name: fields.Name, saved: Any, place: Place
    ) -> None:
        if form(saved) == "left" and not saved[2] and type(self._first.saved.get(place)) in _SETTINGS:
            saved = self._first.saved[place]  # An earlier release marked an unchanged setting so.
        if name in self.left_alone and type(saved) in SCALARS:
            return
        current = now.get(name, _ABSENT)
        if form(saved) == "gone":
            if current is not _ABSENT and self.deletes:
                self._on_undo(thing, partial(fields.write, thing, name, current))
                fields.delete(thing, name)
        elif form(saved) != "left" and (value := self._value(current, saved, place)) is not current:
            if current is not _ABSENT:
                self._on_undo(thing, partial(fields.write, thing, name, current))
            else:
                self._on_undo(thing, partial(fields.delete, thing, name))
            fields.write(thing, name, value)

    def _value(self, current: Any, saved: Any, place: Place) -> Any:
        if type(saved) in SCALARS:
            return self._relocated(saved) if isinstance(saved, str) else saved
        if form(saved) == "left":
            if current is _ABSENT:
                raise _LostError
            return current
        if form(saved) == "same":
            return self._as_at_first(current, saved[2] or place, saved[3])
        if id(saved) not in self._done:
            # What it holds now may also be a part of the model, or of an attribute that is already restored.
            if (
                self._live.holds(current)
                or id(current) in self._filled
                or self._is_replaced(current, saved, place)
            ):
                current = _ABSENT
            self._begin(saved, self._new_value(current, saved, place))
        return self._done[id(saved)][1]

    def _begin(self, saved: Any, restored: Any) -> Any:
        """A collection or an object is noted before it is filled, as its parts may refer to it."""
        self._done[id(saved)] = saved, restored
        self._filled.add(id(restored))
        return restored

    def _is_replaced(self, current: Any, saved: Any, place: Place) -> bool:
        """Whether it is the array from before training, and the saved one is another."""
        first = self._first.arrays.get(place) if place in self._first.replaced else None
        return first is not None and first() is current and form(saved) not in ("blocks", "objects")

    def _as_at_first(self, current: Any, origin: Place, as_saved: Any) -> Any:
        """A hook that begins training may have changed it in this attempt."""
        if origin not in self._unchanged:
            return self._value(current, self._first.saved.get(origin, as_saved), origin)
        self._filled.add(id(self._unchanged[origin]))
        return self._unchanged[origin]

    def _new_value(self, current: Any, saved: Any, place: Place) -> Any:
        if form(saved):
            return self._marked(current, saved, place)
        if isinstance(saved, dict | list | deque):
            target = current if type(current) is type(saved) else self._own(copy.copy(saved))
            return self._refilled(target, saved, place, current)
        if isinstance(saved, tuple):
            return tuple(self._items(current, saved, place))
        if isinstance(saved, set):
            return self._replaced(current, {self._value(_ABSENT, each, ()) for each in saved})
        return self._copied_into(current, saved, is_late=place not in self._first.arrays)

    def _marked(self, current: Any, saved: Any, place: Place) -> Any:
        _, kind, name, contents = saved
        if kind == "live":
            return self._live.named[name]
        if kind == "method":
            return MethodType(getattr(type(owner := self._live.named[name]), contents), owner)
        if kind == "bound":
            owner = self._value(getattr(current, "__self__", _ABSENT), contents, (*place, "__self__"))
            return MethodType(getattr(type(owner), name), owner)
        if kind == "handle":
            is_right = (
                type(current) is RemovableHandle and hooks.place_of(current, self._live.model) == contents
            )
            return current if is_right else hooks.handle_at(contents, self._live.model)
        if kind == "partial":
            return self._partial(current, contents, (*place, "parts"))
        if kind == "columns":
            current.index = contents.index
            for column in contents:
                current[column] = contents[column].copy()
            return current
        if kind == "shared":
            shared_bytes(current)[:] = contents
            return current
        if kind == "blocks":
            blocks.put_back(current, *contents)
            return current
        if kind == "objects":
            held = current.ravel().tolist() if type(current) is np.ndarray else _ABSENT
            members = self._value(held, contents, place)
            restored = np.fromiter(members, object, len(members)).reshape(name)
            return restored if place in self._first.replaced else self._copied_into(current, restored)
        if kind == "part":
            assert self._rows_at_hand is not None
            return self._rows_at_hand.parts[contents]
        if kind == "rows":
            return self._replaced(current, imported(name)(self._rows(current, contents, place)))
        if kind == "pickled":
            return self._replaced(current, unpickled(contents, getattr(self._rows_at_hand, "parts", {})))
        if kind == "named":
            return current if name_of(current) == name else imported(name)
        if kind == "defaultdict":
            target = current if type(current) is defaultdict else self._own(defaultdict(imported(name)))
            return target if form(contents) == "left" else self._refilled(target, contents, place, current)
        if kind == "namedtuple":
            return getattr(made := imported(name), "_make", made)(self._items(current, contents, place))
        if kind == "optimizer":
            current.load_state_dict(self._value(_ABSENT, contents, (*place, "state")))
            return current
        if kind == "leaf":
            return self._copied_into(current, contents).requires_grad_()
        if kind == "parameter":
            tensor = self._copied_into(current, contents[0])
            parameter = tensor if type(tensor) is torch.nn.Parameter else torch.nn.Parameter(tensor, False)
            return parameter.requires_grad_(contents[1])
        if kind == "generator" and type(current) is type(contents):
            randomness.set_state(current, randomness.state_of(contents))
            return current
        return self._object(current, saved, place) if kind == "object" else copy.deepcopy(contents)

    def _rows(self, current: Any, saved: Any, place: Place) -> list[Any]:
        origin, count, sources, numbers, changed, *rest = saved  # An earlier release had no shared parts.
        if origin not in self._first.rows or len(first := self._first.rows[origin]) != count:
            raise _LostError
        if type(current) not in (list, tuple, set, dict):
            current = self._unchanged.get(origin, [])
        if origin not in self._undone:  # Several attributes may have these rows.
            self._undone.add(origin)
            first.undo()
        rows = first.in_order(current, sources)
        outer, self._rows_at_hand = self._rows_at_hand, first
        try:
            for number, part in rest[0].items() if rest else ():
                first.parts[number] = self._value(
                    first.parts.get(number, _ABSENT), part, (*place, "parts", number)
                )
            spared = set(map(id, first.parts.values() if rest else ())) - self._filled
            self._filled |= spared
            edited = self._value([rows[each] for each in numbers], changed, (*place, "changed"))
            self._filled -= spared  # An attribute may hold one too.
        finally:
            self._rows_at_hand = outer
        for number, row in zip(numbers, edited, strict=True):
            rows[number] = row
        if any(each is GONE for each in rows):
            raise _LostError
        return rows

    def _partial(self, current: Any, saved: Any, place: Place) -> Any:
        """It is kept if its parts can all be restored in place."""
        held: list[Any] = [current.func, current.args, current.keywords] if type(current) is partial else []
        function, arguments, keywords = self._items(held, saved[3] if form(saved) == "same" else saved, place)
        is_kept = held and function is held[0] and keywords is held[2] and all(map(is_, arguments, held[1]))
        return current if is_kept else partial(function, *arguments, **keywords)

    def _object(self, current: Any, saved: Any, place: Place) -> Any:
        _, _, name, contents = saved
        is_new = name not in (name_of(type(current)), "")  # Without a name, it only adds to what is there.
        target = self._begin(saved, self._own(self._make(name, contents)) if is_new else current)
        now = fields.of(target)
        for each, value in contents.items():
            if each in (BLUEPRINT, MEMBERS):
                continue
            if is_new and form(value) == "left" and each not in now:
                raise _LostError
            self._field(target, now, each, value, (*place, each))
        if MEMBERS in contents:
            self._on_undo(target, partial(fields.write_members, target, fields.members_of(target)))
            held = _ABSENT if is_new else fields.members_of(target)
            fields.write_members(target, self._value(held, contents[MEMBERS], (*place, MEMBERS)))
        if name and self._first.saved.get(place) is saved:
            for each in now.keys() - contents.keys() - HOOKS:  # These have been added since training began.
                getattr(target, "__dict__", {}).pop(each, None)
        return target

    def _make(self, name: str, contents: Mapping[fields.Name, Any]) -> Any:
        """A module that is like a part of the model was most likely copied from it, and has its hooks."""

        def likeness(module: Any) -> int:
            settings = (
                (each, contents.get(key)) for key, each in vars(module).items() if type(each) in SCALARS
            )
            return sum(type(saved) is type(each) and saved == each for each, saved in settings)

        modules = (each for each in self._live.named.values() if issubclass(type(each), torch.nn.Module))
        if alike := [each for each in modules if name_of(type(each)) == name]:
            return copy.deepcopy(max(alike, key=likeness))
        if blueprint := contents.get(BLUEPRINT):
            return blueprints.make(blueprint, {}, {}, packing.device_of(self._live.model))
        kind = imported(name)
        makers = (vars(each).get("__new__") for each in kind.__mro__)  # The script's own may want arguments.
        made = next(each for each in makers if isinstance(each, BuiltinFunctionType))(kind)
        if issubclass(kind, torch.nn.Module):
            torch.nn.Module.__init__(made)
        return made

    def _refilled(self, target: Any, saved: Any, place: Place, current: Any) -> Any:
        self._note_members(self._begin(saved, target))
        if isinstance(saved, dict):
            held, members = current if isinstance(current, dict) else {}, {}
            for saved_key, each in saved.items():
                if form(each) == "gone":
                    continue
                key = (
                    list(held)[saved_key[3]]
                    if form(saved_key) == "key"
                    else self._value(_ABSENT, saved_key, ())
                )
                # Only the outer one's factory can make an inner `defaultdict` whose own is a lambda.
                is_made = form(each) == "defaultdict" and getattr(held, "default_factory", None)
                now = held[key] if is_made else held.get(key, _ABSENT)
                members[key] = self._value(now, each, (*place, (saved_key,)))
            added = self._first.keys_at(place) - saved.keys() if self.keeps_new_keys else ()
            members |= {key: each for key, each in held.items() if key in added}
            target.clear()
            target.update(members)
        else:
            items = self._items(current, saved, place)
            target.clear()
            target.extend(items)
        return target

    def _items(self, current: Any, saved: Any, place: Place) -> list[Any]:
        held = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
        return [self._value(held.get(at, _ABSENT), each, (*place, at)) for at, each in enumerate(saved)]

    def _replaced(self, current: Any, collection: Any) -> Any:
        if type(current) is not type(collection) or type(current) not in (list, set, dict):
            return collection
        self._note_members(current)
        fields.fill(current, collection)
        return current

    def _copied_into(self, current: Any, saved: Any, *, is_late: bool = False) -> Any:
        """A tensor or an array is restored in place if the one that is there can take it.

        A view must not change what others see, as a row's may, or one that a hook has made, which `is_late`.
        """
        facts = ("shape", "dtype", "device")
        if all(getattr(current, each, None) == getattr(saved, each, None) for each in facts):
            with suppress(RuntimeError, TypeError, ValueError):
                target = current.detach() if is_tensor(current) else current
                is_row = self._rows_at_hand is not None
                if (is_row or is_late) and base_of(current) is not None:
                    if ((target == saved) | ((target != target) & (saved != saved))).all():
                        return current
                    if self.replaces_views:
                        return _copy_of(saved)
                    self.has_doubtful_views = True
                    if is_row or self._is_in_older_memory(current):
                        return current
                if is_row:
                    self._on_undo(current, partial(setitem, target, ..., _copy_of(target)))
                target[...] = saved
                return current
        return _copy_of(saved)

    def _is_in_older_memory(self, view: Any) -> bool:
        """What was there before training is not saved unless it has changed, so nothing would mend it."""
        held: Iterable[Any] = (reference() for reference in self._first.arrays.values())
        arrays = (each for each in held if is_tensor(each) or type(each) is np.ndarray)
        wholes = (base if is_tensor(base := base_of(each)) or is_array(base) else each for each in arrays)
        address = blocks.address_of(view)
        return self._live.holds(base_of(view)) or any(
            0 <= address - blocks.address_of(each) < each.nbytes for each in wholes
        )

    def _own(self, made: Any) -> Any:
        self._made.add(id(made))
        return made

    def _note_members(self, collection: Any) -> None:
        if self._rows_at_hand is not None:
            self._on_undo(collection, partial(fields.fill, collection, copy.copy(collection)))

    def _on_undo(self, thing: object, undo: Callable[[], object]) -> None:
        """The next restore may want a row as it was before training, and no copy of that is kept.

        What we have made stays whole, since a loader may have been made with it.
        """
        if self._rows_at_hand is not None and id(thing) not in self._made:
            self._rows_at_hand.undoing.append(undo)


def _copy_of(numbers: Any) -> Any:
    return numbers.clone() if is_tensor(numbers) else numbers.copy()
