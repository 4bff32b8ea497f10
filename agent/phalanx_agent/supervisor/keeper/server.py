"""The keeper's process. It serves its node's ranks on a Unix socket, and the other keepers over TLS."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from phalanx.job import messages
from phalanx.job.snapshot_plans import Address, Id, Label
from phalanx_agent.supervisor.keeper import buffers
from phalanx_agent.supervisor.keeper.buffers import Buffer
from phalanx_agent.supervisor.keeper.peers import SILENCE_S, Peers
from phalanx_agent.supervisor.keeper.shelf import Part, RefusedError, Shelf, Tally
from phalanx_slurm.steps.wire import listen

PING_EVERY_S = 0.3
# A node holds two snapshots of its own and two of its partner's, and a save to disk needs one more.
COPIES = 5
USABLE_SHARE = 0.9

Message = dict[str, Any]


@dataclass(slots=True)
class _Run:
    shelf: Shelf[Buffer]
    tally: Tally = field(default_factory=Tally)
    needs: dict[int, int] = field(default_factory=dict)  # Each rank here needs this much memory in all.
    reports: str = ""
    first: Address | None = None
    partner: Address | None = None
    answering: Address | None = None  # This partner has answered, and has not failed to since.
    began_at: float = 0.0
    ranks_connected: int = 0


class Keeper:
    def __init__(self, node: str, host: str, domain: str, identity: str, memory_bytes: int) -> None:
        self._peers, self._memory_bytes = Peers(identity), memory_bytes
        self._listener = listen(host)
        self._address = Address(node, host, self._listener.getsockname()[1], domain)
        self._runs: dict[str, _Run] = {}
        self._lock = threading.Lock()

    def serve(self, name: str) -> NoReturn:
        # Its threads then wait for their turn when they wake, and do not take a core from a rank in mid-step.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        local = socket.socket(socket.AF_UNIX)
        local.bind(f"\0{name}")
        local.listen(socket.SOMAXCONN)
        _in_background(self._watch_partners)
        _in_background(self._accept, self._listener, self._serve_peer)
        self._accept(local, self._serve_rank)

    def _accept(self, listener: socket.socket, serve: Callable[[socket.socket], None]) -> NoReturn:
        while True:
            with contextlib.suppress(OSError, RuntimeError):
                _in_background(serve, listener.accept()[0])

    def _run(self, series: str) -> _Run:
        with self._lock:
            return self._runs.setdefault(series, _Run(Shelf(self._allocate)))

    def _allocate(self, label: Label, old: Buffer | None) -> Buffer:
        if old and old.size >= label.size:
            return old
        if 2 * label.size > buffers.available_bytes():
            raise RefusedError(f"{self._address.node} has too little free memory")
        return Buffer(label.size)

    # The ranks.

    def _serve_rank(self, link: socket.socket) -> None:
        with link, contextlib.suppress(OSError):
            if not messages.is_own_account(link):
                return
            hello = messages.receive(link)[0]
            series, run = hello["series"], self._run(hello["series"])
            with self._lock:
                run.shelf.fence(hello["attempt"])
                run.reports, run.ranks_connected = hello["reports"], run.ranks_connected + 1
            try:
                messages.send(link, {"address": self._address})
                self._answer_rank(link, series, run)
            finally:
                with self._lock:
                    run.ranks_connected -= 1

    def _answer_rank(self, link: socket.socket, series: str, run: _Run) -> None:
        part: Part[Buffer] | None = None
        while request := messages.receive(link)[0]:
            answer: Message = {}
            try:
                match request["verb"]:
                    case "arrange":
                        run.first = Address(*request["first"])
                        run.partner = request["partner"] and Address(*request["partner"])
                        run.needs.clear()
                    case "list":
                        answer = {"parts": self._listing(series, request["attempt"], request["others"])}
                    case "get":
                        part = self._get(series, run, request)
                        answer = {"size": part.label.size}
                    case "status":
                        answer = {"is_pending": run.tally.pending is not None, "failure": run.tally.failure}
                    case "begin":
                        with self._lock:
                            answer = {"counts": run.tally.begin(_id(request["id"]))}
                            run.began_at = time.monotonic()
                    case "reserve":
                        part = self._reserve(run, request)
                    case "written" if part:
                        _in_background(self._copy, series, run, part, _id(request["keep"]))
                    case "failed":
                        _in_background(
                            self._tell_first, series, run, Label.of(request["label"]), request["why"]
                        )
                    case "forget":
                        self._runs.pop(series, None)
            except (RefusedError, OSError) as error:
                messages.send(link, {"error": str(error)})
            else:
                messages.send(
                    link,
                    answer,
                    [part.buffer.descriptor] if part and request["verb"] in ("get", "reserve") else [],
                )

    def _reserve(self, run: _Run, request: Message) -> Part[Buffer]:
        label = Label.of(request["label"])
        with self._lock:
            run.needs[label.rank] = request["used_bytes"] + COPIES * label.size
            needed = sum(need for each in self._runs.values() for need in each.needs.values())
            if self._memory_bytes and needed > USABLE_SHARE * self._memory_bytes:
                run.shelf = Shelf(self._allocate)
                raise RefusedError(
                    f"with them it would need {needed / USABLE_SHARE / 2**30:.1f} GiB on "
                    f"{self._address.node}, and it has "
                    f"{self._memory_bytes / 2**30:.1f}; ask for more with --memory-per-node"
                )
            return run.shelf.reserve(label, _id(request["keep"]))

    def _copy(self, series: str, run: _Run, part: Part[Buffer], keep: Id) -> None:
        label, failure, partner = part.label, "", run.partner
        part.checksum = part.buffer.checksum(label.size)
        if partner:
            try:
                with self._peers.to(partner) as link:
                    request = {"series": series, "label": label, "keep": keep, "checksum": part.checksum}
                    _ask(link, {"verb": "put", **request})
                    link.sendall(part.buffer.view[: label.size])
                    _ask(link, None)
                run.answering = partner
            except (RefusedError, OSError) as error:
                failure = f"a copy to {partner.node} failed: {error}"
        self._tell_first(series, run, label, failure)

    def _tell_first(self, series: str, run: _Run, label: Label, failure: str) -> None:
        with contextlib.suppress(RefusedError, OSError):  # The first rank then gives the snapshot up in time.
            if run.first:
                with self._peers.to(run.first) as link:
                    _ask(link, {"verb": "note", "series": series, "label": label, "failure": failure})

    def _listing(self, series: str, attempt: int, others: list[list[Any]]) -> list[Any]:
        """List this keeper's parts or, if some are named, those of other keepers that answer soon."""

        def of(address: Address) -> list[Any]:
            with contextlib.suppress(RefusedError, OSError), self._peers.to(address, SILENCE_S / 2) as link:
                return list(_ask(link, {"verb": "list", "series": series, "attempt": attempt})["parts"])
            return []

        if others:
            with ThreadPoolExecutor(64) as pool:
                return [each for found in pool.map(of, (Address(*each) for each in others)) for each in found]
        shelf = self._run(series).shelf
        with self._lock:
            shelf.fence(attempt)
            return [(part.label, part.uses, self._address) for part in shelf.whole_parts()]

    def _get(self, series: str, run: _Run, request: Message) -> Part[Buffer]:
        label = Label.of(request["label"])
        part = run.shelf.find(label.id, label.rank)
        if not (part and part.checksum == part.buffer.checksum(label.size)):
            part = None
            for holder in {Address(*each) for each in request["holders"]} - {self._address}:
                with (
                    contextlib.suppress(RefusedError, OSError),
                    self._peers.to(holder, SILENCE_S * 2) as link,
                ):
                    checksum = _ask(link, {"verb": "fetch", "series": series, "label": label})["checksum"]
                    with self._lock:
                        fetched = run.shelf.add(label)
                    _fill(link, fetched, checksum)
                    part = fetched
                    break
        if part is None:
            raise RefusedError(f"the part of rank {label.rank} is damaged or out of reach")
        part.uses = request["uses"] + 1
        return part

    # The other keepers.

    def _serve_peer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError), self._peers.accept(connection) as link:
            while request := messages.receive(link)[0]:
                try:
                    self._answer_peer(link, request)
                except RefusedError as error:
                    messages.send(link, {"error": str(error)})

    def _answer_peer(self, link: socket.socket, request: Message) -> None:
        answer: Message = {}
        match request["verb"]:
            case "list":
                answer = {"parts": self._listing(request["series"], request["attempt"], [])}
            case "put":
                shelf = self._run(request["series"]).shelf
                with self._lock:
                    copy = shelf.reserve(Label.of(request["label"]), _id(request["keep"]))
                messages.send(link, {})
                _fill(link, copy, request["checksum"])
            case "fetch":
                label = Label.of(request["label"])
                if (part := self._run(request["series"]).shelf.find(label.id, label.rank)) is None:
                    raise RefusedError("it has no such part")
                messages.send(link, {"checksum": part.checksum})
                link.sendall(part.buffer.view[: label.size])
                return
            case "note":
                run, label = self._run(request["series"]), Label.of(request["label"])
                with self._lock:
                    counts = run.tally.note(label, request["failure"])
                if counts:
                    age_s = time.monotonic() - run.began_at
                    _report(
                        run, f"snapshot {label.step} age_s={age_s:.3f}{' partner=1' if run.partner else ''}"
                    )
        messages.send(link, answer)

    def _watch_partners(self) -> None:
        """A partner that refuses may be yet to start, so that is reported only if it had answered before."""
        while True:
            time.sleep(PING_EVERY_S)
            for run in list(self._runs.values()):
                if (partner := run.partner) and run.ranks_connected:
                    try:
                        with self._peers.to(partner, SILENCE_S) as link:
                            _ask(link, {"verb": "ping"})
                        run.answering = partner
                    except RefusedError:
                        continue
                    except OSError as error:
                        if partner == run.answering or not isinstance(error, ConnectionError):
                            _report(run, f"silent {partner.node}")
                        run.answering = None


def _ask(link: socket.socket, request: Message | None) -> Message:
    if request:
        messages.send(link, request)
    if "error" in (answer := messages.receive(link)[0]):
        raise RefusedError(answer["error"])
    return answer


def _fill(link: socket.socket, part: Part[Buffer], checksum: int) -> None:
    messages.read_into(link, part.buffer.view[: part.label.size])
    if part.buffer.checksum(part.label.size) != checksum:
        raise RefusedError("a part fails its checksum")
    part.checksum = checksum


def _report(run: _Run, line: str) -> None:
    with (
        contextlib.suppress(OSError),
        open(os.open(run.reports, os.O_RDWR | os.O_NONBLOCK), "wb", 0) as reports,
    ):
        reports.write(f"{line}\n".encode())


def _id(fields: list[int]) -> Id:
    return fields[0], fields[1]


def _in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=partial(work, *arguments), daemon=True).start()
