"""The functions that a training script calls, and the state that its process keeps between them."""

import operator
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from . import resuming
from .agreement import Agreement, Channel
from .background import Background
from .environment import Environment
from .protocol import Reporter
from .saving import Saver

EVERY_STEPS_OUTSIDE_PHALANX = 1000
AGREEMENT_VERSION = 2
GATHER_TIMEOUT_S = 600.0  # One rank may still be compiling its first step.


def latest() -> resuming.Checkpoint | None:
    """The newest checkpoint that passes its checksums, or None. Every rank that asks gets the same answer.

    This shuts out earlier attempts first, so none of them can add a checkpoint afterwards.
    """
    process = this_process()
    checkpoint = process.latest()
    process.reporter.send("resumed", checkpoint.step if checkpoint else 0)
    return checkpoint


def report_step(step: int, *, compute_s: float | None = None, input_s: float | None = None) -> None:
    """Say that a step is done, and if you can, where its time went.

    `compute_s` is this rank's own work in the step, without waiting for its peers. It shows which rank is
    slow. `input_s` is how long it waited for data. It shows why the devices are idle.
    """
    this_process().reporter.step(_checked(step, "step"), compute_s=compute_s, input_s=input_s)


def should_save(step: int, *, every_steps: int | None = None) -> bool:
    """Whether to save now. Every rank must call this once a step, and all get the same answer.

    The reason may be a request, a drain, a preemption or the passing of the advised interval. `every_steps`
    replaces that interval. Outside Phalanx it is the only reason, and is 1000 unless given.
    """
    process = this_process()
    step = _checked(step, "step")
    if every_steps is None and not process.environment.holder:
        every_steps = EVERY_STEPS_OUTSIDE_PHALANX
    due = every_steps is not None and step % _checked(every_steps, "every_steps", least=1) == 0 and step > 0
    process.saver.withdraw_leftovers()
    if not process.environment.holder:
        return due
    return process.agreement.poll(step, use_interval=every_steps is None) or due


def should_stop() -> bool:
    """Whether the last save answered a notice to stop. If so, leave the loop and exit, without `finished`."""
    process = this_process()
    if process.stopping:
        process.background.wait()
    return process.stopping


@contextmanager
def save(step: int, *, keep: int = 3) -> Iterator[Path]:
    """Save a checkpoint. Every rank calls this, and writes what it has, if anything, into the folder given.

    No rank waits for another: the last to finish publishes the checkpoint and prunes all but the newest
    `keep`. An exception in the body publishes nothing. An attempt that was replaced gets `FencedError`.
    """
    process = this_process()
    step, keep = _checked(step, "step"), _checked(keep, "keep", least=1)
    with process.blocked_by_save(step) as request, process.saver.save(step, request, keep) as folder:
        yield folder


def save_in_background(step: int, write: Callable[[Path], object], *, keep: int = 3) -> None:
    """Like `save`, but `write(folder)` runs in a thread, so it must write a snapshot and not the live state.

    An earlier save is waited for first. A failure is raised by the next save or by `finished`, and otherwise
    makes the process exit with status 1.
    """
    process = this_process()
    step, keep = _checked(step, "step"), _checked(keep, "keep", least=1)
    with process.blocked_by_save(step) as request:

        def write_and_commit() -> None:
            with process.saver.save(step, request, keep) as folder:
                write(folder)

        process.background.start(write_and_commit, f"the save of step {step}")


def finished() -> None:
    """Say that the job's work is complete, so that it is not run again even if it had been told to stop."""
    process = this_process()
    process.background.wait()
    process.reporter.send("finished")


class Process:
    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.reporter = Reporter(environment)
        self.agreement = Agreement(environment, self._listen)
        self.saver = Saver(environment, self.reporter)
        self.background = Background()
        self.stopping = False

    def latest(self) -> resuming.Checkpoint | None:
        self.background.wait()
        self.saver.withdraw_leftovers()
        return resuming.latest(self.environment)

    def _listen(self) -> Channel | None:
        environment, star = self.environment, None
        if environment.world_size > 1:
            from .star import Star  # Most importers never need a socket.

            if environment.save_address is None:
                raise RuntimeError("should_save needs PHALANX_SAVE_PORT, which did not reach this process.")
            star = Star.gather(
                environment.save_address,
                environment.rank,
                environment.world_size,
                purpose="should_save",
                group=f"version {AGREEMENT_VERSION}, {environment.holder}, launch {environment.launch}",
                key=environment.save_key,
                timeout_s=GATHER_TIMEOUT_S,
            )
        self.reporter.send("listening")
        return star

    @contextmanager
    def blocked_by_save(self, step: int) -> Iterator[int]:
        """Account for the time in which this rank does not train. Gives the request that the save answers."""
        began_s = time.monotonic()
        self.reporter.send("saving", step, rank=self.environment.rank)
        try:
            self.background.wait()
            self.stopping = self.agreement.stop
            yield self.agreement.request
        finally:
            self.agreement.restart_interval()
            blocked_s = time.monotonic() - began_s
            self.reporter.send("unblocked", step, blocked_s=blocked_s, rank=self.environment.rank)


@cache
def this_process() -> Process:
    """Made at the first call and not at import, as a script may set `RANK` in between."""
    return Process(Environment.parse(os.environ))


def _checked(number: int, name: str, *, least: int = 0) -> int:
    number = operator.index(number)  # Accepts the integers of NumPy and PyTorch, and refuses a float.
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    return number
