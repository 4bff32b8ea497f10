"""The promises, held against the evidence. Nothing here does I/O.

No scheduler can run a job exactly once: a node that falls silent may or may not have finished it. So three
kinds of repeat are counted apart from the violations. Each needs the scheduler to have named a cause, and a
fault that can have that effect to have struck a node of that very attempt while it ran.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from benchmarks.chaos.evidence import Entry, Evidence, Submission

LOST = "acknowledged jobs lost"
RUN_AGAIN = "finished jobs run again"
LAUNCHED_TWICE = "tasks launched twice"
SHARED = "devices owned twice"
ORPHANS = "orphans"
WRONG_WEIGHTS = "wrong final weights"
UNWELL = "daemons or nodes not recovered"
PROMISES = (LOST, RUN_AGAIN, LAUNCHED_TWICE, SHARED, ORPHANS, WRONG_WEIGHTS, UNWELL)

GIVEN_UP = "finished on a silent node, but given up before the result arrived"
STRUCK = "killed or drained in the moment of finishing"
LATE = "given up on a silent node, and started there after its successor succeeded"
REPEATS = (GIVEN_UP, STRUCK, LATE)

SILENCES = {"kill-agent", "stop-agent", "freeze", "power-off", "cut-from-scheduler", "cut-from-all"}
EXPLANATIONS = {  # By the cause that the scheduler gave.
    "node-lost": (GIVEN_UP, SILENCES),
    "rank-failed": (STRUCK, {"kill-rank"}),
    "supervisor-lost": (STRUCK, {"kill-supervisor"}),
    "drained": (STRUCK, {"drain"}),
}
RECONNECT_S = 10.0  # A node stays silent after a partition has healed, until TCP's back-off runs out.

Finding = tuple[str, str]


def judge(evidence: Evidence) -> dict[str, list[str]]:
    """For each promise and each kind of repeat, its cases."""
    found: dict[str, list[str]] = {heading: [] for heading in (*PROMISES, *REPEATS)}
    found |= {SHARED: evidence.shared_devices, ORPHANS: evidence.strays, UNWELL: evidence.unwell}
    journals = defaultdict(list)
    for entry in evidence.journal:
        journals[entry.name].append(entry)
    for submission in evidence.submissions:
        history = _History(evidence, submission, journals[submission.name])
        for check in (history.kept, history.launched_once, history.finished_once, history.right_weights):
            for heading, detail in check():
                found[heading].append(f"job {submission.job_id} ({submission.name}): {detail}")
    return found


class _History:
    def __init__(self, evidence: Evidence, submission: Submission, journal: list[Entry]) -> None:
        self._evidence, self._submission = evidence, submission
        self._job = evidence.jobs.get(submission.job_id)
        self._attempts = {attempt.number: attempt for attempt in self._job.attempts} if self._job else {}
        self._weights = evidence.weights.get(submission.name, {})
        self._starts = [entry for entry in journal if entry.event == "started"]
        ends = {(entry.attempt, entry.rank) for entry in journal if entry.event == "ended"}
        self._finished = [
            number
            for number, ranks in Counter(number for number, _ in ends).items()
            if ranks == submission.ranks
            # A trainer also exits with 0 when it is asked to stop.
            and (submission.expected_weights is None or number in self._weights)
        ]

    def kept(self) -> Iterator[Finding]:
        job = self._job
        if job is None:
            yield LOST, "the scheduler does not know it"
        elif job.name != self._submission.name:
            yield LOST, f"its id now belongs to {job.name}"
        elif job.state != "succeeded":
            yield LOST, f"it is {job.state}: {job.reason}"
        elif job.attempts[-1].number not in self._finished:
            yield LOST, "it is said to have succeeded, but not every rank of its last attempt finished"

    def launched_once(self) -> Iterator[Finding]:
        for (number, rank), times in Counter((each.attempt, each.rank) for each in self._starts).items():
            if times > 1:
                yield LAUNCHED_TWICE, f"rank {rank} of attempt {number} started {times} times"
        for other in {entry.job_id for entry in self._starts} - {self._submission.job_id}:
            yield LAUNCHED_TWICE, f"the same submission also ran as job {other}"

    def finished_once(self) -> Iterator[Finding]:
        submission = self._submission
        for number in self._finished:
            if any(entry.attempt > number for entry in self._starts):
                yield self._explanation(number), f"attempt {number} finished, and a later one started"
        for entry in self._starts:
            if submission.succeeded_at is not None and entry.at > submission.succeeded_at:
                stale = entry.attempt < submission.succeeded_attempt
                excused = stale and self._struck(entry.attempt, (entry.node,), SILENCES)
                yield (
                    LATE if excused else RUN_AGAIN,
                    f"attempt {entry.attempt} started on {entry.node} after the job was reported succeeded",
                )

    def right_weights(self) -> Iterator[Finding]:
        if (expected := self._submission.expected_weights) is None:
            return
        if not self._weights:
            yield WRONG_WEIGHTS, "it wrote none"
        for number, text in self._weights.items():
            if text != expected:
                yield WRONG_WEIGHTS, f"those of attempt {number} differ from an undisturbed run's"

    def _explanation(self, number: int) -> str:
        if (attempt := self._attempts.get(number)) and attempt.cause in EXPLANATIONS:
            heading, faults = EXPLANATIONS[attempt.cause]
            if self._struck(number, attempt.nodes, faults):
                return heading
        return RUN_AGAIN

    def _struck(self, number: int, nodes: tuple[str, ...], faults: set[str]) -> bool:
        attempt = self._attempts.get(number)
        if attempt is None or attempt.ended_at is None:
            return False
        return any(
            injury.fault in faults
            and not set(injury.hosts).isdisjoint(nodes)
            and injury.began_at <= attempt.ended_at.timestamp()
            and attempt.placed_at.timestamp() <= injury.healed_at + RECONNECT_S
            for injury in self._evidence.injuries
        )
