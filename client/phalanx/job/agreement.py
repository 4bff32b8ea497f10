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
from typing import TYPE_CHECKING, NamedTuple

from phalanx.job.environment import Environment
from phalanx.job.protocol import Reporter, read_notices

if TYPE_CHECKING:
    from phalanx.job.star import Star

VERSION = 1
DECIDE_EVERY_S = 0.25
MAX_QUIET_CALLS = 255  # Bounds how long a loop that suddenly slows down stays deaf.
UNADVISED_INTERVAL_S = 600.0
GATHER_TIMEOUT_S = 600.0  # One rank may still be compiling its first step.


class _Decision(NamedTuple):
    step: int
    save: bool
    request: int
    stop: bool
    quiet_calls: int


_WIRE = struct.Struct("!q?q?H")


class Agreement:
    def __init__(self, environment: Environment, reporter: Reporter) -> None:
        self.request = 0  # The last request that all ranks have heard of.
        self.stop = False
        self._environment = environment
        self._reporter = reporter
        self._listening = False
        self._star: Star | None = None
        self._quiet_calls = 0
        self._stride = 1  # Calls from the last decision to the next.
        self._decided_s = self._saved_s = -math.inf

    def poll(self, step: int, *, use_interval: bool) -> bool:
        """Whether a notice or the advised interval calls for a save at this step."""
        if self._quiet_calls:
            self._quiet_calls -= 1
            return False
        if not self._listening:
            self._listen()
        if self._star and self._environment.rank != 0:
            decision = _Decision(*_WIRE.unpack(self._star.receive(0, _WIRE.size)))
        else:
            decision = self._decide(step, use_interval)
            if self._star:
                self._star.send(_WIRE.pack(*decision))
        if decision.step != step:
            raise RuntimeError(
                f"Rank {self._environment.rank} called should_save({step}) where rank 0 called "
                f"should_save({decision.step}). Every rank must call it for the same steps."
            )
        self.request, self.stop, self._quiet_calls = decision.request, decision.stop, decision.quiet_calls
        return decision.save

    def restart_interval(self) -> None:
        self._saved_s = time.monotonic()

    def _listen(self) -> None:
        environment = self._environment
        if environment.world_size > 1:
            from phalanx.job.star import Star  # Not at the top: most importers never need a socket.

            if environment.save_address is None:
                raise RuntimeError("should_save needs PHALANX_SAVE_PORT, which did not reach this process.")
            self._star = Star.gather(
                environment.save_address,
                environment.rank,
                environment.world_size,
                purpose="should_save",
                group=f"version {VERSION}, {environment.holder}, launch {environment.launch}",
                timeout_s=GATHER_TIMEOUT_S,
            )
        self._listening = True
        self._reporter.send("listening")
        self.restart_interval()

    def _decide(self, step: int, use_interval: bool) -> _Decision:
        notices = read_notices(self._environment.notices)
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
        return _Decision(step, save, request, stop, quiet_calls=self._stride - 1)
