"""Chooses the policies that a replay compares, by name or by settings file, and runs them together."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from phalanx_common.errors import InputError, PhalanxError
from phalanx_common.inputs import fields, ranges, settings
from phalanx_scheduler.model.attempts import Attempt
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.simulator.policies import POLICIES, Policy
from phalanx_scheduler.simulator.replay import Replay, Scenario
from phalanx_scheduler.simulator.results import Result
from phalanx_scheduler.simulator.trace import TracedJob
from phalanx_tools.output import plain

POLICIES_MAX = 6
STEPS_PER_UPDATE = 1000
FORK_FROM_JOBS = 1000  # A shorter trace takes about a second for each policy.
YOUNG_OBJECTS_MAX = 100_000


def read(names: list[str], files: list[Path], overrides: list[str], *, all_by_default: bool) -> list[Policy]:
    meanings = {ranges.letters(name): [name] for name in POLICIES} | {"all": list(POLICIES)}
    words = [word for each in names for word in each.split(",")]
    if not (words or files):
        words = ["all" if all_by_default else "phalanx"]
    with fields.prefixed("--policy"):
        chosen = [
            name
            for word in words
            for name in ranges.word(word, meanings, "slurm-tuned, phalanx, slurm, fifo or all")
        ]
    found = [
        replace(POLICIES[name], settings=settings.load(Settings, None, overrides, POLICIES[name].settings))
        for name in dict.fromkeys(chosen)
    ]
    if len(found) + len(files) > POLICIES_MAX:
        raise InputError(
            f"at most {POLICIES_MAX} policies and settings files can be compared at once; give fewer"
        )
    for file in files:
        is_clear = sum(each.name == file.name for each in files) == 1
        name = file.name if is_clear else str(file)
        found.append(
            replace(POLICIES["phalanx"], name=name, settings=settings.load(Settings, file, overrides))
        )
    return found


def cluster_file(policies: list[Policy]) -> Path | None:
    """Returns the cluster file that the policies' settings name, if they name one."""
    named = sorted({each.settings.cluster_file for each in policies} - {""})
    if len(named) > 1:
        raise InputError(
            f"the settings name the cluster files {named[0]} and {named[1]}; choose with --cluster-file"
        )
    return Path(named[0]) if named else None


def replay_all(
    scenario: Scenario, policies: list[Policy], on_attempt: Callable[[TracedJob, Attempt], None] | None
) -> list[Result]:
    """Replays the policies, with a progress bar on a terminal. `on_attempt` gets the first one's attempts.

    With a long trace, each policy but the first runs in a fork, so that they use as many cores.
    """
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("jobs"),
        TimeRemainingColumn(),
    )
    bar = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        disable=not sys.stderr.isatty(),
    )
    tasks = [bar.add_task(plain(policy.name), total=len(scenario.jobs)) for policy in policies]
    results: dict[int, Result] = {}

    def tell(place: int, news: int | Result) -> None:
        if isinstance(news, Result):
            results[place] = news
        bar.update(tasks[place], completed=news if isinstance(news, int) else len(scenario.jobs))

    def hear_forks(timeout_s: float | None) -> None:
        ready = wait([pipe for place, pipe in pipes.items() if place not in results], timeout_s)
        for place, pipe in pipes.items():
            while pipe in ready and place not in results and pipe.poll():
                tell(place, _receive(pipe, policies[place]))
        bar.refresh()

    here = 1 if len(scenario.jobs) >= FORK_FROM_JOBS else len(policies)
    with _few_collections(), contextlib.ExitStack() as stack:
        pipes = {
            place: stack.enter_context(_forked(scenario, policy))
            for place, policy in enumerate(policies[here:], here)
        }
        stack.enter_context(bar)
        for place, policy in enumerate(policies[:here]):
            for news in _news_of(Replay(scenario, policy, None if place else on_attempt)):
                tell(place, news)
                hear_forks(0)
        while len(results) < len(policies):
            hear_forks(None)
    return [results[place] for place in range(len(policies))]


def _news_of(replay: Replay) -> Iterator[int | Result]:
    """Runs the replay. Yields now and then how many jobs are over, and last the result."""
    steps = 0
    while replay.step():
        if (steps := steps + 1) % STEPS_PER_UPDATE == 0:
            yield replay.jobs_over
    yield replay.result()


@contextlib.contextmanager
def _forked(scenario: Scenario, policy: Policy) -> Iterator[Connection]:
    """Replays the policy in a fork, which sends its news through the pipe that is given."""
    parent, (receiver, sender) = os.getpid(), multiprocessing.Pipe(duplex=False)

    def work() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends its forks.
        for news in _news_of(Replay(scenario, policy)):
            if os.getppid() != parent:
                return
            sender.send(news)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    sender.close()
    try:
        yield receiver
    finally:
        process.kill()
        process.join()
        receiver.close()


def _receive(pipe: Connection, policy: Policy) -> int | Result:
    try:
        news: int | Result = pipe.recv()
    except EOFError:
        raise PhalanxError(
            f"the replay of {policy.name} died; if memory ran out, compare fewer policies at once"
        ) from None
    return news


@contextlib.contextmanager
def _few_collections() -> Iterator[None]:
    """A replay makes few cycles, and each full collection would otherwise walk the whole trace."""
    usual = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS_MAX)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
