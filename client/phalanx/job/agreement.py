"""How all ranks come to save at the same step.

A notice reaches each node at a different moment, and no two clocks agree on when an interval ends. A rank
that acted alone would leave the others waiting for it in a collective. So rank 0 decides, and at each call
the others wait to hear what it decided. Rank 0 waits for nobody, and the scheduler plays no part.

A message for every step would slow a fast loop. So each decision also says for how many calls the answer
will be no, which rank 0 chooses from the pace so far so as to decide about four times a second.
"""

import math
import struct
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from .environment import Environment
from .protocol import Notices, read_notices

DECIDE_EVERY_S = 0.25
MAX_QUIET_CALLS = 255  # Bounds how long a loop that suddenly slows down stays deaf.
UNADVISED_INTERVAL_S = 600.0


class _Decision(NamedTuple):
    step: int
    save: bool
    request: int
    stop: bool
    quiet_calls: int
    is_asked: bool  # The save answers a notice, and not just the passing of time.


_WIRE = struct.Struct("!q?q?H?B3q")  # The last four are the order about a snapshot.


class Channel(Protocol):
    def share(self, message: bytes) -> bytes:
        """Return rank 0's message on every rank. The others pass one of the same length."""


class Agreement:
    def __init__(self, environment: Environment, listen: Callable[[], Channel | None]) -> None:
        """`listen` is called at the first poll. It connects the ranks, if there are several."""
        self.request = 0  # The last request that all ranks have heard of.
        self.stop = self.is_asked = False
        self.decide_snapshot: Callable[[Notices, float], tuple[int, ...]] | None = None
        self.snapshot_order: tuple[int, ...] = ()  # This is what the latest call says to do.
        self._environment = environment
        self._listen: Callable[[], Channel | None] | None = listen
        self._channel: Channel | None = None
        self._quiet_calls = 0
        self._stride = 1  # Calls from the last decision to the next.
        self._decided_s = self._saved_s = -math.inf

    def poll(self, step: int, *, use_interval: bool) -> bool:
        """Whether a notice or the advised interval calls for a save at this step."""
        self.snapshot_order = ()
        if self._quiet_calls:
            self._quiet_calls -= 1
            return False
        self.listen()
        message = bytes(_WIRE.size)
        if self._environment.rank == 0:
            notices = read_notices(self._environment.notices)
            decision = self._decide(step, use_interval, notices)
            order: tuple[int, ...] = (0,) * 4
            if self.decide_snapshot and not decision.save:
                order = self.decide_snapshot(notices, self._saved_s)
            message = _WIRE.pack(*decision, *order)
        fields = _WIRE.unpack(self._channel.share(message) if self._channel else message)
        decision, self.snapshot_order = _Decision(*fields[:-4]), fields[-4:]
        if decision.step != step:
            raise RuntimeError(
                f"Rank {self._environment.rank} called should_save({step}) where rank 0 called "
                f"should_save({decision.step}). Every rank must call it for the same steps."
            )
        self.request, self.stop, self._quiet_calls = decision.request, decision.stop, decision.quiet_calls
        self.is_asked = decision.is_asked
        return decision.save

    def listen(self) -> None:
        if self._listen:
            self._channel, self._listen = self._listen(), None
            self.restart_interval()

    def restart_interval(self) -> None:
        self._saved_s = time.monotonic()

    def _decide(self, step: int, use_interval: bool, notices: Notices) -> _Decision:
        now_s = time.monotonic()
        requested = notices.save > self.request or (notices.stop and not self.stop)
        interval_s = notices.interval_s or UNADVISED_INTERVAL_S
        save = requested or (use_interval and now_s - self._saved_s >= interval_s)
        if save:
            self._saved_s = now_s

        # The stride only doubles, so that a few quick calls are not taken for the loop's pace.
        calls_per_s = self._stride / max(now_s - self._decided_s, 1e-9)
        wanted = int(calls_per_s * min(DECIDE_EVERY_S, interval_s))
        self._stride = max(1, min(wanted, 2 * self._stride, MAX_QUIET_CALLS + 1))
        self._decided_s = now_s
        request, stop = max(notices.save, self.request), notices.stop or self.stop
        return _Decision(step, save, request, stop, self._stride - 1, requested)
