"""Snapshots of a training run in host memory, from which it resumes after a fault.

Each node has a keeper, which outlives the attempt. Rank 0 decides when all ranks take a snapshot. Each writes
its part into a buffer of its keeper's and goes on training, while the keeper copies the part to a partner.
Rank 0's keeper counts the parts that are in both places. A snapshot counts once all are, and no new one
begins before then. Each part is written with the name of the newest snapshot that counts, which no keeper
then overwrites.

A new attempt has taken the fence on disk before it gets here. It has the keepers refuse earlier attempts, and
only then chooses one snapshot for all ranks. Whatever goes wrong, training goes on, or resumes from disk.
"""

import json
import mmap
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from . import fence, messages
from . import snapshot_plans as plans
from .environment import Environment
from .protocol import Notices, Reporter
from .snapshot_plans import Address, Holding, Id, Label

KEEPER_START_S = 3.0
ANSWER_S = 120.0  # A keeper may have to find the memory, or fetch a part.
OVERDUE_S = 120.0
RETRY_MIN_S, RETRY_MAX_S, WARN_AFTER_S = 0.5, 600.0, 4.0


class Group(Protocol):
    rank: int
    size: int

    def exchange(self, value: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
        """Rank 0 calls `decide` with every rank's value, and each rank gets its own item of the result."""


class Content(Protocol):
    size: int

    def write(self, view: memoryview) -> None: ...


class Action(IntEnum):
    NONE = 0
    ARRANGE = 1
    TAKE = 2


class Order(NamedTuple):
    action: int = Action.NONE
    number: int = 0
    keep_attempt: int = 0
    keep_number: int = 0


class KeeperError(Exception):
    """The message says what the keeper could not do."""


class Snapshots:
    def __init__(self, environment: Environment, group: Group, reporter: Reporter) -> None:
        assert environment.holder is not None
        self._environment, self._group, self._reporter = environment, group, reporter
        self._attempt, self._keeper = environment.holder.attempt, _Keeper(environment)
        self._list_path = (
            environment.directory / fence.PRIVATE / f"keepers-{Path(environment.series).name}.json"
        )
        self._is_arranged = False
        # Only rank 0 uses the rest.
        self._keep: Id = (0, 0)
        self._began_at = time.monotonic()
        self._number, self._due_at, self._taken_at = 0, self._began_at + plans.FIRST_AFTER_S, 0.0
        self._blocked_s: list[float] = []
        self._retry_s = RETRY_MIN_S
        self._mtbf_s: float | None = None
        if group.rank == 0:
            reporter.send("keeper")

    # Resuming.

    def restore(self, newer_than: int) -> tuple[int, memoryview] | None:
        """Return a step and this rank's part, on every rank or on none."""
        if not self._group.exchange(None, lambda _: ["PHALANX_HAS_KEEPERS" in os.environ] * self._group.size):
            return None
        held: list[Any] = []
        with suppress(KeeperError):
            self._keeper.connect(wait_s=KEEPER_START_S)
            held = self._keeper.ask(verb="list", attempt=self._attempt, others=[])["parts"]
        for holdings in self._group.exchange(
            (self._keeper.address, held), lambda found: self._choose(found, newer_than)
        ):
            label, view = holdings[0].label, None
            with suppress(KeeperError):
                uses, holders = max(each.uses for each in holdings), [each.holder for each in holdings]
                view = self._keeper.buffer(verb="get", label=label, uses=uses, holders=holders)
            if (
                self._group.exchange(view is not None, lambda found: [all(found)] * len(found))
                and view is not None
            ):
                self._keep, self._due_at = label.id, 0.0  # Its parts may now be in only one place.
                self._arrange()
                return label.step, view[: label.size]
        return None

    def _choose(self, found: list[Any], newer_than: int) -> list[Any]:
        def usable(listed: list[Any]) -> list[list[list[Holding]]]:
            holdings = {Holding(Label.of(label), uses, Address(*holder)) for label, uses, holder in listed}
            return plans.usable(holdings, len(found), newer_than)

        listed = [each for _, held in dict(found).items() for each in held]
        if not usable(listed):  # The nodes that the job has left may still be there.
            with suppress(OSError, ValueError, KeeperError):
                present = {address.node for address, _ in found if address}
                if others := [
                    each for each in json.loads(self._list_path.read_text()) if each[0] not in present
                ]:
                    listed += self._keeper.ask(verb="list", attempt=self._attempt, others=others)["parts"]
        snapshots = usable(listed)
        return [[snapshot[rank] for snapshot in snapshots] for rank in range(len(found))]

    # Taking snapshots.

    def decide(self, notices: Notices, saved_at: float) -> Order:
        """Rank 0 calls this between steps, with the time of its last save. Every rank must then obey."""
        now = time.monotonic()
        if now < self._due_at:
            return Order()
        if not self._is_arranged:
            return Order(Action.ARRANGE)
        if self._is_replaced_by_save(notices, saved_at, now):
            return Order()
        try:
            status = self._keeper.ask(verb="status")
            if self._taken_at and status["is_pending"]:
                if now < self._taken_at + OVERDUE_S:
                    return Order()  # The copying lags, so all ranks skip.
                raise KeeperError("a snapshot was never completed")
            if self._taken_at and status["failure"]:
                raise KeeperError(status["failure"])
            if self._taken_at:
                self._retry_s = RETRY_MIN_S
            self._number = max(self._number + 1, time.time_ns())
            counts = self._keeper.ask(verb="begin", id=(self._attempt, self._number))["counts"]
        except KeeperError as error:
            self._put_off(str(error))
            return Order()
        self._keep, self._taken_at, self._mtbf_s = (
            max(self._keep, (counts[0], counts[1])),
            now,
            notices.mtbf_s,
        )
        return Order(Action.TAKE, self._number, *self._keep)

    def obey(self, order: Order, step: int, capture: Callable[[], Content]) -> None:
        if order.action == Action.ARRANGE:
            self._arrange()
        elif order.action == Action.TAKE:
            began_s = time.monotonic()
            self._take(order, step, capture)
            if self._group.rank == 0:
                self._plan_next(time.monotonic() - began_s)

    def close(self) -> None:
        """The run has finished, so its snapshots may go."""
        with suppress(KeeperError):
            self._keeper.ask(verb="forget")
        self._keeper.close()
        if self._group.rank == 0:
            with suppress(OSError):
                self._list_path.unlink()

    def _take(self, order: Order, step: int, capture: Callable[[], Content]) -> None:
        label, keep = (
            Label((self._attempt, order.number), step, self._group.rank, self._group.size, 0),
            order[2:],
        )
        try:
            content = capture()
            label = label._replace(size=content.size)
            view = self._keeper.buffer(verb="reserve", label=label, keep=keep, used_bytes=_used_bytes())
            content.write(view[: content.size])
            self._keeper.ask(verb="written", keep=keep)
        except Exception as error:
            with suppress(KeeperError):
                why = (
                    str(error)
                    if isinstance(error, KeeperError)
                    else f"its state cannot be copied: {error!r:.200}"
                )
                self._keeper.ask(verb="failed", label=label, why=why)

    def _is_replaced_by_save(self, notices: Notices, saved_at: float, now: float) -> bool:
        if len(self._blocked_s) <= plans.WARM_UP_COUNT or not 0 < self._taken_at < saved_at:
            return False
        interval_s = plans.interval_s(min(self._blocked_s), notices.mtbf_s, saved_at - self._began_at)
        return interval_s >= plans.REPLACED_FROM_S and now < saved_at + interval_s

    def _plan_next(self, blocked_s: float) -> None:
        self._reporter.send("copied", blocked_s=blocked_s)
        self._blocked_s, now = [*self._blocked_s[-plans.WARM_UP_COUNT :], blocked_s], time.monotonic()
        interval_s = plans.interval_s(min(self._blocked_s), self._mtbf_s, now - self._began_at)
        if len(self._blocked_s) <= plans.WARM_UP_COUNT:
            interval_s = min(interval_s, plans.WARM_UP_INTERVAL_S)
        self._due_at = now + interval_s

    def _arrange(self) -> None:
        """Find every rank's keeper, and tell each its partner."""
        with suppress(KeeperError):
            self._keeper.connect(wait_s=0)
        if arrangement := self._group.exchange(self._keeper.address, self._pair):
            with suppress(KeeperError):
                self._keeper.ask(verb="arrange", **arrangement)

    def _pair(self, keepers: list[Any]) -> list[Any]:
        if None in keepers:
            self._put_off(f"rank {keepers.index(None)} has no keeper")
            return [None] * len(keepers)
        self._is_arranged, partners = True, plans.partners(keepers)
        if not partners:
            self._reporter.say(
                "snapshots", "a job on one node has no partner, so they would be lost with the node"
            )
        elif any(one.domain == other.domain for one, other in partners.items()):
            self._reporter.say(
                "snapshots", "some partners share a rack, as the job has too few nodes in others"
            )
        else:
            self._reporter.say("snapshots", "each node's partner is in another rack")
        with suppress(OSError):
            self._list_path.write_text(json.dumps(sorted(set(keepers))))
        return [{"first": keepers[0], "partner": partners.get(keeper)} for keeper in keepers]

    def _put_off(self, why: str) -> None:
        self._reporter.say("snapshots", f"none for now, as {why}")
        if "memory" in why:  # That will not pass by itself.
            self._retry_s = max(self._retry_s, WARN_AFTER_S)
        if self._retry_s == WARN_AFTER_S and "no keeper" not in why:
            self._reporter.say("warning", f"saves only to disk, and takes no snapshots, as {why}")
        self._is_arranged, self._taken_at, self._due_at = False, 0.0, time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, RETRY_MAX_S)


class _Keeper:
    """This rank's connection to its node's keeper."""

    def __init__(self, environment: Environment) -> None:
        self.address: Address | None = None
        self._environment = environment
        self._link: socket.socket | None = None
        self._views: dict[int, memoryview] = {}  # Mapping a buffer again would cost a fault for each page.

    def connect(self, wait_s: float) -> None:
        self.close()
        deadline_s, environment = time.monotonic() + wait_s, self._environment
        while self._link is None:
            try:
                self._link = messages.connect(os.environ["PHALANX_KEEPER"], ANSWER_S)
            except (OSError, KeyError):
                if time.monotonic() >= deadline_s:
                    raise KeeperError("its keeper is not there") from None
                time.sleep(0.01)
        assert environment.holder is not None
        hello = self.ask(
            series=environment.series, attempt=environment.holder.attempt, reports=environment.reports
        )
        self.address = Address(*hello["address"])

    def ask(self, **request: Any) -> dict[str, Any]:
        return self._call(request)[0]

    def buffer(self, **request: Any) -> memoryview:
        [descriptor] = self._call(request)[1]
        try:
            key = os.fstat(descriptor).st_ino
            view = self._views.pop(key, None) or memoryview(
                mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            )
        except OSError as error:
            raise KeeperError(f"a buffer cannot be mapped: {error.strerror}") from None
        finally:
            os.close(descriptor)
        self._views = {**dict(list(self._views.items())[-1:]), key: view}
        return view

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link, self.address, self._views = None, None, {}

    def _call(self, request: dict[str, Any]) -> tuple[dict[str, Any], list[int]]:
        try:
            if self._link is None:
                raise ConnectionError
            messages.send(self._link, request)
            answer, descriptors = messages.receive(self._link)
        except OSError:
            self.close()
            raise KeeperError("a keeper has gone") from None
        if "error" in answer:
            self._views = {}
            raise KeeperError(answer["error"])
        return answer, descriptors


def _used_bytes() -> int:
    with open("/proc/self/statm") as figures:
        _, resident, shared = map(int, figures.read().split()[:3])
    return (resident - shared) * mmap.PAGESIZE
