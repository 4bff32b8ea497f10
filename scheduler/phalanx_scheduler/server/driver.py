"""The driver is the one task that owns the core. It handles waiting events, commits, and only then replies.

While a commit is under way the core is ahead of the disk, so readers wait their turn in `settled()`. A failed
commit throws the core away. Until a write succeeds again, reads are served from what is on disk and every
change is refused; running jobs go on, and their agents keep the results. If the disk cannot be read either,
the old core has to stay. New calls are then refused for `is_ahead_of_disk`, and readers that were under way
wait in `settled()` until the store is back.

Once another scheduler may be leading, `run` raises DeposedError, which ends everything that uses the driver.
Whoever asks in the meantime is cancelled at once, and so gets no answer, not even a refusal. So is whoever
asks once `run` has ended for another reason, and a client then repeats its call to the next scheduler.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import structlog

from phalanx_proto.convert import to_message
from phalanx_proto.v1 import agents_pb2
from phalanx_scheduler.core.cluster import Cluster, Reply
from phalanx_scheduler.core.events import Event
from phalanx_scheduler.core.outcome import Outcome
from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost.site import Site
from phalanx_scheduler.model.access import AuditEntry, Token
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.model.site_commands import SiteCommand
from phalanx_scheduler.server import gc_tuning
from phalanx_scheduler.server.metrics import Metrics
from phalanx_scheduler.store import DeposedError, Store, StoreError
from phalanx_scheduler.store.batch import StoredHistory, decide, needs_history, open_cluster, read_history

WAITING_MAX = 10_000
BATCH_MAX = 1000
# A commit costs as much as several submissions. So when events come faster than commits go, more are left to
# gather. One that finds the driver idle never waits.
GATHER_S = 0.005
SLOW_S = 0.02  # After a batch that took this long, events may be waiting that the loop has yet to read.
STORE_RETRY_S = 1.0
# Only so many different refusals of one caller are audited in a period, or a stranger could fill the disk.
REFUSALS_PERIOD_S, REFUSALS_MAX = 600, 100

T = TypeVar("T")


class Outbox(Protocol):
    def put_nowait(self, message: agents_pb2.SchedulerMessage | None, /) -> None:
        """None closes the stream."""


class Record(NamedTuple):
    """These records go to disk in the same commit as an event."""

    entry: AuditEntry
    tokens: Sequence[Token] = ()


_Asker = tuple[asyncio.Future[Any], Callable[[Reply], Any], Callable[[Reply], Record] | None]

log = structlog.get_logger()


class Clock:
    """This clock starts at Unix time, and then advances by a clock that nobody can set."""

    def __init__(self) -> None:
        self._offset = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)

    def now(self) -> float:
        return self._offset + time.clock_gettime(time.CLOCK_BOOTTIME)


class Driver:
    def __init__(self, store: Store, settings: Settings, site: Site, metrics: Metrics) -> None:
        self.store = store
        self.settings = settings
        self.site = site
        self.clock = Clock()
        self.outboxes: dict[int, Outbox] = {}  # The key is the session.
        # `server.site_commands` empties this at once.
        self.site_commands: asyncio.Queue[SiteCommand] = asyncio.Queue()
        self.circuits_changed = asyncio.Event()
        # This is called with tokens once they are on disk.
        self.on_tokens: Callable[[Iterable[Token]], None] = lambda _: None
        # This may add to an outcome before it is committed, and must not block.
        self.on_outcome: Callable[[Outcome], None] = lambda _: None
        self.failure: StoreError | None = None
        self._agrees_with_disk = asyncio.Event()
        self._agrees_with_disk.set()
        self._metrics = metrics
        self._cluster = open_cluster(store, settings, site, self.clock.now())
        self._waiting: asyncio.Queue[tuple[Event, _Asker | None]] = asyncio.Queue(WAITING_MAX)
        self._taken = asyncio.Event()  # This is set when waiting events have been taken.
        self._watchers: dict[int, set[asyncio.Event]] = {}
        self._unrecorded: list[AuditEntry] = []
        self._refusals: tuple[int, dict[str, set[tuple[str, str]]]] = (0, {})
        self._held_s = 0.0  # The last batch held the loop for this long.
        self._turn = asyncio.Lock()
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._has_ended = False

    async def run(self) -> None:
        try:
            while True:
                batch = await self._next_batch()
                try:
                    async with self._turn:
                        await self._handle(batch)
                except DeposedError as error:
                    self.failure = error
                    raise
                except StoreError:
                    await self._wait_for_store()
        finally:
            self._has_ended = True
            self._disk.shutdown()

    async def post(self, event: Event) -> None:
        """Queue an event without waiting for its commit. It is dropped while the store has failed."""
        if not self.failure:
            await self._waiting.put((event, None))

    async def ask(
        self, event: Event, read: Callable[[Reply], T], record: Callable[[Reply], Record] | None = None
    ) -> T:
        """Wait until the event is on disk. `read` sees the reply before the core moves on."""
        return await (await self.enqueue(event, read, record))

    async def enqueue(
        self, event: Event, read: Callable[[Reply], T], record: Callable[[Reply], Record] | None
    ) -> asyncio.Future[T]:
        """Queue an event and leave the waiting to the caller, whose events can then share a commit."""
        while self._waiting.qsize() >= BATCH_MAX:  # No beat is to wait behind more than one batch of calls.
            self._taken.clear()
            await self._taken.wait()
        self._cancel_if_ended()
        if self.failure:
            raise StoreError(str(self.failure))
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        await self._waiting.put((event, (future, read, record)))
        return future

    def audit(self, entry: AuditEntry) -> None:
        """Audit a call that changed nothing. It is written with the next batch."""
        if entry.refusal:
            if (period := int(entry.at // REFUSALS_PERIOD_S)) != self._refusals[0]:
                self._refusals = (period, {})
            seen, line = self._refusals[1].setdefault(entry.who, set()), (entry.call, entry.refusal)
            if line in seen or len(seen) >= REFUSALS_MAX:
                return
            seen.add(line)
        if not self.failure:
            self._unrecorded.append(entry)

    @property
    def state(self) -> State:
        """Return the core's state. It may be ahead of the disk, so nothing of it may be shown or promised."""
        return self._cluster.state

    @property
    def is_ahead_of_disk(self) -> bool:
        """Return whether the core holds changes that could be neither committed nor undone."""
        return not self._agrees_with_disk.is_set()

    @contextlib.asynccontextmanager
    async def settled(self) -> AsyncIterator[State]:
        """Yield the core's state, at a moment when all that it holds has been committed."""
        while True:
            await self._agrees_with_disk.wait()
            async with self._turn:
                self._cancel_if_ended()
                if not self.is_ahead_of_disk:
                    yield self._cluster.state
                    return

    async def on_disk(self, work: Callable[..., T], *arguments: Any) -> T:
        """Use the store, off the loop. The caller must be inside `settled()`."""
        if self._has_ended:
            raise asyncio.CancelledError
        try:
            return await self._on_disk(work, *arguments)
        except DeposedError:
            raise asyncio.CancelledError from None

    def _cancel_if_ended(self) -> None:
        if self._has_ended:
            raise asyncio.CancelledError
        try:
            self.store.confirm()
        except DeposedError:
            raise asyncio.CancelledError from None

    async def _on_disk(self, work: Callable[..., T], *arguments: Any) -> T:
        return await off_loop(work, *arguments, thread=self._disk)

    @contextlib.contextmanager
    def watching(self, job_id: int) -> Iterator[asyncio.Event]:
        """Yield a flag that is set when the job changes.

        Unlike a queue, it costs nothing if a watcher stalls.
        """
        changed = asyncio.Event()
        self._watchers.setdefault(job_id, set()).add(changed)
        try:
            yield changed
        finally:
            self._watchers[job_id].remove(changed)
            if not self._watchers[job_id]:
                del self._watchers[job_id]

    async def _next_batch(self) -> list[tuple[Event, _Asker | None]]:
        await self._gather()
        batch = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._cluster.next_tick_in_s()):
                batch.append(await self._waiting.get())
        while len(batch) < BATCH_MAX and not self._waiting.empty():
            batch.append(self._waiting.get_nowait())
        self._taken.set()
        return batch

    async def _gather(self) -> None:
        """Wait while events keep coming, for up to as long as the last batch held the loop.

        gRPC lets in one call for every few turns of the loop. So a fleet that reconnects would otherwise come
        in one by one, each behind a scheduling pass of its own.
        """
        until, before = time.monotonic() + self._held_s, -1 if self._held_s > SLOW_S else 0
        while before < self._waiting.qsize() < BATCH_MAX:
            before = self._waiting.qsize()
            await asyncio.sleep(GATHER_S)
            if time.monotonic() > until:
                return

    async def _handle(self, batch: list[tuple[Event, _Asker | None]]) -> None:
        try:
            events, history = [event for event, _ in batch], StoredHistory()
            if needs_history(events):
                history = await self._on_disk(read_history, self.state, self.store, events)
            began = time.monotonic()
            replies, outcome = decide(self._cluster, history, events, self.clock.now())
            self._held_s = time.monotonic() - began
            outcome.audit, self._unrecorded = self._unrecorded, []
            for (_, asker), reply in zip(batch, replies, strict=True):
                if asker and asker[2]:
                    entry, tokens = asker[2](reply)
                    outcome.audit.append(entry)
                    outcome.tokens += tokens
            self.on_outcome(outcome)
            if outcome.has_changes:
                with self._metrics.commit_seconds.time():
                    await self._on_disk(self.store.commit, outcome)
            # This comes last, as a pause may come at any point, even with nothing to write.
            self.store.confirm()
        except DeposedError:
            raise
        except StoreError as error:
            await self._discard_core(error, batch)
            raise
        self.settings, self.site = self.state.settings, self.state.site
        self.on_tokens(outcome.tokens)
        for session, orders in outcome.orders.items():
            if outbox := self.outboxes.get(session):
                outbox.put_nowait(agents_pb2.SchedulerMessage(orders=to_message(agents_pb2.Orders, orders)))
        for session in outcome.superseded:
            if outbox := self.outboxes.get(session):
                outbox.put_nowait(None)
        for (_, asker), reply in zip(batch, replies, strict=True):
            if asker and not asker[0].done():
                asker[0].set_result(asker[1](reply))
        for site_command in outcome.site_commands:
            self.site_commands.put_nowait(site_command)
        if outcome.circuits_changed:
            self.circuits_changed.set()
        for job_id in outcome.jobs_with_news.union(outcome.jobs, (job_id for job_id, _ in outcome.attempts)):
            for changed in self._watchers.get(job_id, ()):
                changed.set()
        if outcome.notes:
            # Logging waits a moment, because gRPC needs the loop to get the orders out, and that comes first.
            asyncio.get_running_loop().call_later(0.02, _log, outcome)
        self._metrics.count(outcome)

    async def _discard_core(self, error: StoreError, batch: list[tuple[Event, _Asker | None]]) -> None:
        log.error("store-failed", error=str(error))
        self.failure = error
        self._refuse(batch)
        for outbox in self.outboxes.values():
            outbox.put_nowait(None)
        try:
            snapshot = await self._on_disk(self.store.load)
        except StoreError:
            self._agrees_with_disk.clear()
            raise
        self._cluster = Cluster(snapshot, self.settings, self.site, self.clock.now())

    async def _wait_for_store(self) -> None:
        while self.failure:
            await asyncio.sleep(STORE_RETRY_S)
            self._refuse([self._waiting.get_nowait() for _ in range(self._waiting.qsize())])
            self._taken.set()
            async with self._turn:
                try:
                    self._cluster = await self._on_disk(
                        open_cluster, self.store, self.settings, self.site, self.clock.now()
                    )
                    self.failure = None
                    self._agrees_with_disk.set()
                except DeposedError:
                    raise
                except StoreError:
                    continue
        gc_tuning.sweep()  # This frees the cores that were thrown away.
        log.info("store-recovered", epoch=self.state.epoch)

    def _refuse(self, batch: list[tuple[Event, _Asker | None]]) -> None:
        for _, asker in batch:
            if asker and not asker[0].done():
                asker[0].set_exception(StoreError(str(self.failure)))


def _log(outcome: Outcome) -> None:
    for note in outcome.notes:
        context = {"job": note.job_id, "attempt": note.attempt, "node": note.node, "detail": note.text}
        log.info(note.kind, **{key: value for key, value in context.items() if value})


async def off_loop(work: Callable[..., T], *arguments: Any, thread: Executor | None = None) -> T:
    """Run blocking work on a thread.

    A cancellation waits for the thread, whose connection the caller is about to close or pass on.
    """
    done = asyncio.get_running_loop().run_in_executor(thread, work, *arguments)
    try:
        return await asyncio.shield(done)
    except asyncio.CancelledError:
        await asyncio.gather(done, return_exceptions=True)
        raise
