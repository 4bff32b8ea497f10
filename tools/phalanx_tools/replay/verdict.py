"""Says in words how Phalanx did against the best of its rivals, which may differ from measure to measure."""

from collections.abc import Callable

from phalanx_common.inputs.units import format_duration
from phalanx_scheduler.simulator.results import Result, Study


def verdict(study: Study) -> list[str]:
    """Returns nothing unless Phalanx and a rival both finished some jobs."""
    results = study.results
    ours = next((each for each in results if each.policy == "phalanx" and each.finished), None)
    rivals = [each for each in results if each.policy != "phalanx" and each.finished]
    if ours is None or not rivals:
        return []
    best = min(rivals, key=_lost)
    sentences = [_compared("GPU-hours lost", ours, [best], _lost, _hours)]
    if best.name in study.better_users:
        sentences[0] += f" That is not like for like, as the users of {best.name} save better."
        if alike := [each for each in rivals if each.name not in study.better_users]:
            sentences.append(_compared("GPU-hours lost with the same users", ours, alike, _lost, _hours))
    return [
        *sentences,
        _compared("Mean wait", ours, rivals, lambda each: each.wait.mean_s, format_duration),
        _compared(
            "The largest jobs' p99 wait",
            ours,
            rivals,
            lambda each: each.by_size[-1].wait.p99_s,
            format_duration,
        ),
    ]


def _compared(
    title: str,
    ours: Result,
    rivals: list[Result],
    read: Callable[[Result], float],
    write: Callable[[float], str],
) -> str:
    best = min(rivals, key=read)
    figures = f"{write(read(ours))} with {ours.name}, and {write(read(best))} with {best.name}"
    return f"{title}: {figures}{_ratio(read(ours), read(best))}."


def _lost(result: Result) -> float:
    return result.hours_lost


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{round(hours, 3) + 0.0:.3g}"


def _ratio(ours: float, theirs: float) -> str:
    return f", a ratio of {ours / theirs:,.2f}" if theirs >= 0.001 else ""
