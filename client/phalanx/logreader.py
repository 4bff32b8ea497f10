"""Turning a job's log streams into lines, across attempts and reconnections. It makes no calls itself."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from phalanx.errors import NotFoundError
from phalanx.values import Attempt, Job, LogLine
from phalanx_proto.protocol import TaskId
from phalanx_proto.v1 import scheduler_pb2 as pb

LINE_BYTES_MAX = 1 << 16


class LogReader:
    def __init__(self, rank: int | None, attempt: int | None, follow: bool) -> None:
        self._rank, self._only, self._follow = rank, attempt, follow
        self._done = 0  # The last attempt that was read to its end.
        self._offsets: dict[int, int] = {}
        self._partial: dict[int, bytes] = {}

    def pending(self, job: Job) -> list[Attempt]:
        """The attempts still to read."""
        ranks = max([job.nodes, *(len(attempt.nodes) for attempt in job.attempts)]) * job.procs_per_node
        if self._rank is not None and not 0 <= self._rank < ranks:
            raise NotFoundError(f"job {job.id} has no rank {self._rank}; its ranks are 0 to {ranks - 1}")
        wanted = [attempt for attempt in job.attempts if self._only in (None, attempt.number)]
        if self._only is not None and not wanted and (job.ended or not self._follow):
            raise NotFoundError(
                f"job {job.id} has no attempt {self._only}; `phalanx status {job.id}` lists them"
            )
        # The attempts of an elastic job differ in size.
        with_rank = [each for each in wanted if (self._rank or 0) < len(each.nodes) * job.procs_per_node]
        if self._only is not None and wanted and not with_rank:
            last = len(wanted[0].nodes) * job.procs_per_node - 1
            raise NotFoundError(
                f"attempt {self._only} of job {job.id} has no rank {self._rank}; its ranks are 0 to {last}"
            )
        return [attempt for attempt in with_rank if attempt.number > self._done]

    def is_over(self, job: Job) -> bool:
        return job.ended or not self._follow or self._done == self._only

    def request(self, job: Job, attempt: Attempt) -> pb.StreamLogsRequest:
        return pb.StreamLogsRequest(
            id=job.id, attempt=attempt.number, rank=self._rank, follow=self._follow, offsets=self._offsets
        )

    def read(self, job: Job, attempt: Attempt, response: pb.StreamLogsResponse) -> Iterator[LogLine]:
        if response.HasField("chunk"):
            yield from self._lines(attempt, response.chunk.rank, response.chunk.offset, response.chunk.data)
            return
        missing = []
        for rank in response.gap.ranks:
            try:
                yield from self._from_copy(job, attempt, rank)
            except OSError:
                missing.append(rank)
        if missing:
            ranks = f"rank {missing[0]}" if len(missing) == 1 else f"ranks {min(missing)} to {max(missing)}"
            hint = "" if job.output_dir else "; --output DIR keeps a copy on shared storage"
            yield LogLine(
                attempt.number, None, f"output of {ranks} may be missing: {response.gap.reason}{hint}\n"
            )
        elif not response.gap.ranks:
            yield LogLine(attempt.number, None, f"{response.gap.reason}\n")

    def finish(self, attempt: Attempt) -> list[LogLine]:
        unfinished = sorted(self._partial.items())
        self._done, self._offsets, self._partial = attempt.number, {}, {}
        return [
            LogLine(attempt.number, rank, text.decode(errors="replace")) for rank, text in unfinished if text
        ]

    def _from_copy(self, job: Job, attempt: Attempt, rank: int) -> Iterator[LogLine]:
        """Read here, as the user, because the scheduler never touches a job's paths."""
        if not job.output_dir:
            raise FileNotFoundError
        with Path(job.output_dir, TaskId(job.id, attempt.number).log_name(rank)).open("rb") as file:
            file.seek(self._offsets.get(rank, 0))
            while data := file.read(1 << 20):
                written = data.lstrip(b"\0")  # A hole is where the node rotated faster than it could copy.
                if written:
                    yield from self._lines(attempt, rank, file.tell() - len(written), written)

    def _lines(self, attempt: Attempt, rank: int, offset: int, data: bytes) -> Iterator[LogLine]:
        if (skipped := offset - self._offsets.get(rank, 0)) > 0:
            self._partial.pop(rank, None)
            yield LogLine(attempt.number, None, f"{skipped:,} bytes of rank {rank} were rotated away\n")
        self._offsets[rank] = offset + len(data)
        lines = (self._partial.pop(rank, b"") + data).splitlines(keepends=True)
        if not lines[-1].endswith(b"\n"):
            last = lines.pop()
            # A very long line is handed over in pieces, which must not cut a character in two.
            cut = codecs.utf_8_decode(last, "replace", False)[1] if len(last) >= LINE_BYTES_MAX else 0
            lines += [last[:cut]] if cut else []
            self._partial[rank] = last[cut:]
        for line in lines:
            yield LogLine(attempt.number, rank, line.decode(errors="replace"))
