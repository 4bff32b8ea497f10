"""Has a loader's persistent workers go on as before when a restart starts them again.

A loader draws a seed for them only once, so it would draw one more in each attempt. They keep the data and
the settings that they were forked with, as `inheritance.py` describes. And they have a random state.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from .. import randomness, worker_states
from ..loader_settings import LoaderSettings, Values
from . import inheritance
from .inheritance import Described, Inheritance
from .script_state import ScriptState

Saved = Mapping[str, Any]  # This describes one loader's workers.


@dataclass(eq=False)
class _Owed:
    """These are an earlier attempt's workers."""

    saved: Saved
    inheritance: Inheritance | None


@dataclass
class _Record:
    facts: object  # Another attempt knows the loader by these.
    settings: Values = field(default_factory=dict)  # Its workers were forked with these.
    counts: Mapping[Any, Any] = field(default_factory=dict)  # The framework had these, such as its step.
    inherited: Described | None = None  # It is None if they were forked before the run.
    owed: _Owed | None = None
    is_matched: bool = False  # It has had its one chance to be taken for a loader of the earlier attempt's.


class _Run:
    def __init__(self, script: ScriptState | None = None) -> None:
        self.script: Callable[[], ScriptState | None] = weakref.ref(script) if script else lambda: None
        self.starts, self.expected = Counter[object](), Counter[object]()
        self.owed: dict[object, list[_Owed]] | None = None  # The longest unused of like ones comes first.
        self.is_resuming = False


_run = _Run()
_records = WeakIdKeyDictionary()  # Each loader has one, and the longest unused comes first.


def begin_run(script: ScriptState) -> None:
    global _run
    _run = _Run(script)
    for loader, record in list(_records.items()):
        if have_started(loader):
            _records[loader] = _Record(record.facts, record.settings, record.counts)
        else:
            del _records[loader]


def have_started(loader: Any) -> bool:
    return getattr(loader, "__dict__", {}).get("_iterator") is not None


def start(loader: Any, begin: Callable[[], object] | None = None) -> None:
    """Start its workers without drawing a number."""
    with randomness.left_unchanged(randomness.generators_of([loader])):
        (begin or loader.__iter__)()


# Saving.


def started(other_than: Iterable[object]) -> Counter[object]:
    """Count the loaders whose workers have started, leaving out those that are made anew."""
    left_out = set(map(id, other_than))
    alive = Counter(record.facts for loader, record in _records.items() if id(loader) not in left_out)
    lasting = {facts: count for facts, count in alive.items() if _run.starts[facts] <= count}
    return Counter(lasting) + _run.expected


def states(replayed: Iterable[object]) -> dict[object, list[Saved]]:
    """Describe each loader's workers. A replay brings back the random state of some."""
    in_replay = set(map(id, replayed))
    found = {facts: [each.saved for each in owed] for facts, owed in (_run.owed or {}).items()}
    for loader, record in _records.items():
        with suppress(Exception):  # A worker may have died, and the script need not use its loader again.
            if have_started(loader):
                saved = _state(loader, record, is_replayed=id(loader) in in_replay)
                found.setdefault(record.facts, []).append(saved)
    return found


def _state(loader: Any, record: _Record, *, is_replayed: bool) -> Saved:
    if record.inherited is None and (script := _run.script()):
        record.inherited = inheritance.describe_first(script, _roots(loader))
    now = _settings_of(loader)
    resting = record.owed.saved["states"] if record.owed else None
    return {
        "now": now,
        "older": {key: each for key, each in record.settings.items() if each != now.get(key)},
        "counts": record.counts,
        "inherited": record.inherited,
        "is_replayed": is_replayed,
        "states": [] if is_replayed else resting or worker_states.at_rest(loader._iterator),
    }


# Resuming.


def owe(saved: Mapping[object, list[Saved]]) -> list[Inheritance]:
    """Take note of the earlier attempt's workers, and return what new ones are yet to inherit."""
    if _run.owed is None:
        _run.owed = {facts: list(map(_owed_for, each)) for facts, each in saved.items()}
        _run.is_resuming = True
    owed = [*chain(*_run.owed.values()), *(each.owed for each in _records.values())]
    return [each.inheritance for each in owed if each and each.inheritance]


def _owed_for(saved: Saved) -> _Owed:
    return _Owed(saved, Inheritance(saved["inherited"]) if saved.get("inherited") else None)


def expect(saved: Counter[object]) -> None:
    _run.expected.update(saved - Counter(each.facts for each in _records.values()))


def expect_none() -> None:
    _run.expected.clear()


def end_replays() -> None:
    """The workers that have started will not be forked again, and each next pass is the script's."""
    _run.is_resuming = False
    for loader, record in list(_records.items()) if _run.owed else ():
        if record.owed and have_started(loader):
            record.owed = _Owed(record.owed.saved, None) if record.owed.saved["states"] else None


def begin_pass(loader: Any, facts: object, begin: Callable[[], object], forking: ExitStack) -> None:
    """The caller then calls `begin`, which forks the workers if need be, and closes `forking`."""
    record = _matched(loader, facts, is_replayed=_run.is_resuming and not _run.expected[facts])
    if not have_started(loader):
        _run.starts[facts] += 1
        forking.enter_context(_as_at_fork(loader, record))
        _note_fork(loader, record)
        if _run.expected[facts] > 0:
            _run.expected[facts] -= 1
            with forking:
                start(loader, begin)
    if record.owed and not _run.is_resuming:
        worker_states.hand_over(loader._iterator, record.owed.saved["states"])
        record.owed.saved = {**record.owed.saved, "states": []}


def replaying(loader: Any, facts: object) -> AbstractContextManager[None]:
    """The block forks new workers for this loader, to replay its epoch."""
    return _as_at_fork(loader, _matched(loader, facts, is_replayed=True))


def _matched(loader: Any, facts: object, *, is_replayed: bool) -> _Record:
    def likeness(each: _Owed) -> tuple[bool, int]:
        return each.saved.get("is_replayed", False) == is_replayed, len(settings & each.saved["now"].items())

    record: _Record = _records.pop(loader, None) or _Record(facts)
    _records[loader], record.facts = record, facts
    is_resumed = _run.is_resuming or have_started(loader) or _run.expected[facts] > 0
    if is_resumed and not record.is_matched and (owed := (_run.owed or {}).get(facts)):
        settings = _settings_of(loader).items()
        record.owed = max(owed, key=likeness)
        owed.remove(record.owed)
    record.is_matched = _run.owed is not None
    return record


def _note_fork(loader: Any, record: _Record) -> None:
    record.settings, record.inherited, script = _settings_of(loader), None, _run.script()
    if not script:
        return
    record.counts = script.replayed.counts()
    if record.owed and record.owed.inheritance:
        record.inherited = record.owed.inheritance.at_fork
    elif threading.current_thread() is threading.main_thread():
        is_repeated = _run.starts[record.facts] > 1
        record.inherited = inheritance.describe(script, _roots(loader), is_repeated=is_repeated)
    else:
        record.inherited = {}


@contextmanager
def _as_at_fork(loader: Any, record: _Record) -> Iterator[None]:
    """The plain settings come last, since they include those of libraries' objects."""
    if not record.owed:
        yield
        return
    saved, settings, parts = record.owed.saved, LoaderSettings(), _copied_parts(loader)
    with ExitStack() as undoing:
        if script := _run.script():
            undoing.callback(script.replayed.write_counts, script.replayed.counts())
            script.replayed.write_counts(saved.get("counts", {}))
        before = settings.read(parts)
        if record.owed.inheritance:
            undoing.callback(record.owed.inheritance.copy.write().write)
        now = settings.read(parts)
        at_fork = {key: each for key, each in saved["now"].items() if before.get(key) != now.get(key)}
        older = {key: each for key, each in (at_fork | saved["older"]).items() if each != now.get(key, each)}
        undoing.callback(settings.write, {key: now[key] for key in older}, parts)
        settings.write(older, parts)
        yield


def _settings_of(loader: Any) -> Values:
    return LoaderSettings().read(_copied_parts(loader))


def _roots(loader: Any) -> list[Any]:
    return [*_copied_parts(loader), loader.worker_init_fn]


def _copied_parts(loader: Any) -> list[Any]:
    """A sampler is not among them, as it runs in the script's own process."""
    return [loader.dataset, loader.collate_fn]
