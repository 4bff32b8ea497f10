"""The fence: at most one attempt can change a checkpoint directory, whatever any scheduler believes.

    DIR/.phalanx/fence-<generation>/
        holder.json         cluster, job and attempt, and the job's owner and recipe; never changes
        life                rewritten by each touch
        released            there once the attempt has ended; says "finished" if its first node succeeded
        stopped             there if another node did not
        staging-<random>/   all that the holder publishes or removes passes through here

The highest generation holds the directory. A claim is one rename of a prepared directory to the next
generation, which fails if another claimant got there first.

Checking the fence and then committing would be a race, as a process can be paused between the two for any
length of time. So a commit is a rename out of the holder's staging directory, and no claim returns until
every older staging directory is gone. Three details keep that true:

- A delayed claimant can recreate a generation that has been retired. Its staging directory has a new random
  name, so nobody holds a path into it, and what is read from a generation counts only if that generation is
  still the highest afterwards.
- A fence that has been damaged, by a purge of scratch space say, names nobody, and the next claim replaces
  it.
- A rename works on directories that were looked up earlier: by a moment in the kernel, by up to a minute on
  an NFS client. Moving an old staging directory would not stop it, so it is emptied and removed.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from . import files

FORMAT = 1
PRIVATE = ".phalanx"
_FINISHED = b"finished"


class Holder(NamedTuple):
    cluster_id: str
    job_id: int
    attempt: int

    def __str__(self) -> str:
        return f"attempt {self.attempt} of job {self.job_id} on cluster {self.cluster_id}"


class Origin(NamedTuple):
    """Whose work a directory holds. A fence from release 0.1 does not say."""

    owner: str = ""
    recipe: str = ""
    code: str = ""  # This is the path of its code's manifest, unless it ran live code.


class FencedError(RuntimeError):
    """The checkpoint directory is not this attempt's to change."""


class _Fence(NamedTuple):
    generation: int
    holder: Holder | None  # None if the fence is damaged.
    origin: Origin
    staging: Path

    @property
    def path(self) -> Path:
        return self.staging.parent


def claim(
    directory: Path, me: Holder, *, take_over_from: Holder | None = None, origin: Origin | None = None
) -> Path:
    """Become the holder, unless `me` is already, and return the holder's staging directory.

    An attempt succeeds earlier attempts of its own job, and `take_over_from`. Any other holder, or a fence
    of a newer format, raises `FencedError`.
    """
    while (fence := _current(directory)) is None or not _is_whole_and_mine(fence, me):
        other = fence.holder if fence else None
        if other and other not in (me, take_over_from) and not _succeeds(me, other):
            raise _refusal(directory, me, other)
        inherited = fence.origin if fence and other and _same_job(me, other) else Origin()
        _propose(directory, fence.generation + 1 if fence else 1, me, origin or inherited)
    for generation in _generations(directory):
        if generation < fence.generation:
            _retire(_path(directory, generation), successor=fence)
    return fence.staging


def holder(directory: Path) -> Holder | None:
    """Who claimed the directory last, released or not. A fence of a newer format raises `FencedError`."""
    fence = _current(directory)
    return fence.holder if fence else None


def last_claim(directory: Path) -> tuple[Holder | None, Origin] | None:
    """The last holder with its origin, or None if no job has ever held the directory."""
    fence = _current(directory)
    return (fence.holder, fence.origin) if fence else None


def remove(directory: Path, me: Holder) -> None:
    """Take away the fence of an attempt that has ended, and the directory too if that leaves it empty."""
    if (fence := _current(directory)) and fence.holder == me:
        with files.unless_gone():
            fence.staging.rmdir()  # Its name is unique, so this fails once the generation is another's.
            files.discard(fence.path, through=fence.path.parent)
            files.remove_if_empty(directory / PRIVATE)
            files.remove_if_empty(directory)


def check(directory: Path, me: Holder) -> None:
    """Raise `FencedError` if another attempt holds the directory."""
    if (current := holder(directory)) and current != me:
        raise _refusal(directory, me, current)


def touch(directory: Path, me: Holder) -> None:
    """Give a sign of life, if `me` is the holder."""
    if (fence := _current(directory)) and fence.holder == me:
        # In place: an NFS client revalidates a file when it opens it, but may remember which file a name had.
        with files.unless_gone(), (fence.path / "life").open("r+b") as file:
            file.write(os.urandom(8).hex().encode())


def release(directory: Path, me: Holder, *, finished: bool = False) -> None:
    """Record that the attempt has ended, if `me` is the holder. It stays the holder until the next claim."""
    if (fence := _current(directory)) and fence.holder == me:
        with files.unless_gone():
            (fence.path / "released").write_bytes(_FINISHED if finished else b"")


def record_stop(directory: Path, me: Holder) -> None:
    """Record that a node other than the first has ended without finishing, if `me` is the holder."""
    if (fence := _current(directory)) and fence.holder == me:
        with files.unless_gone():
            (fence.path / "stopped").touch()


def has_finished(directory: Path, holder: Holder) -> bool:
    """Whether this is the last holder, and it has succeeded on all of its nodes."""
    if (
        (fence := _current(directory))
        and fence.holder == holder
        and "stopped" not in files.names_in(fence.path)
    ):
        with files.unless_gone():
            return (fence.path / "released").read_bytes() == _FINISHED
    return False


def sign_of_life(directory: Path) -> object | None:
    """A token that differs after each touch or new claim. None if there is no fence, or it is released."""
    fence = _current(directory)
    if fence is None or "released" in files.names_in(fence.path):
        return None
    with files.unless_gone():
        return fence.generation, (fence.path / "life").read_bytes()
    return fence.generation, None  # Succeeded this very moment, which is life of a kind.


def guard(directory: Path, me: Holder) -> None:
    """Record that this job's commits go through the fence. The directory must have been claimed."""
    if not is_guarded(directory, me):
        (directory / PRIVATE / _guard_name(me)).touch()


def is_guarded(directory: Path, me: Holder) -> bool:
    """Whether any attempt of this job has used `phalanx.job` here, so that a claim shuts it out at once."""
    return _guard_name(me) in files.names_in(directory / PRIVATE)


def _current(directory: Path) -> _Fence | None:
    generation = max(_generations(directory), default=0)
    while generation:
        record = b""
        with files.unless_gone():
            record = (_path(directory, generation) / "holder.json").read_bytes()
        highest = max(_generations(directory), default=0)
        if highest == generation:
            return _parse(directory, generation, record)
        generation = highest
    return None


def _parse(directory: Path, generation: int, record: bytes) -> _Fence:
    path = _path(directory, generation)
    try:
        fields = json.loads(record)
        if fields["format"] > FORMAT:
            raise FencedError(
                f"The fence {path} has format {fields['format']}, and this Phalanx reads up to {FORMAT}. "
                "Upgrade Phalanx here."
            )
        named = Holder(str(fields["cluster_id"]), int(fields["job_id"]), int(fields["attempt"]))
        origin = Origin(*(str(fields.get(name, "")) for name in Origin._fields))
        return _Fence(generation, named, origin, path / fields["staging"])
    except (ValueError, KeyError, TypeError, OverflowError):
        return _Fence(generation, None, Origin(), path / "staging")


def _is_whole_and_mine(fence: _Fence, me: Holder) -> bool:
    return fence.holder == me and fence.staging.name in files.names_in(fence.path)


def _propose(directory: Path, generation: int, me: Holder, origin: Origin) -> None:
    """Try to create a generation. Whether that made `me` the holder is for the caller to read afterwards."""
    prepared = directory / PRIVATE / files.unique_name("claim")
    staging = files.unique_name("staging")
    published = False
    try:
        (prepared / staging).mkdir(parents=True)
        (prepared / "life").touch()
        record = {"format": FORMAT, **me._asdict(), **origin._asdict(), "staging": staging}
        if generation == 1:  # Syncs would slow every start, and only a successor's claim shuts anybody out.
            (prepared / "holder.json").write_text(json.dumps(record), encoding="utf-8")
        else:
            files.write_synced(prepared / "holder.json", json.dumps(record))
            files.sync_directory(prepared)
        published = files.publish(prepared, _path(directory, generation))
    finally:
        if not published:
            files.delete(prepared)
    if generation > 1:
        files.sync_directory(prepared.parent)


def _retire(old: Path, successor: _Fence) -> None:
    """Remove an old generation. All claimants do so at once, as none may return before it is done."""
    while stagings := [old / name for name in files.names_in(old) if name.startswith("staging-")]:
        for staging in stagings:
            for name in files.names_in(staging):
                with files.unless_gone():
                    (staging / name).rename(old / files.unique_name(files.TRASH))
            files.remove_if_empty(staging)
    # What cannot be deleted now stays inside the successor, and is tried again when that is retired.
    files.discard(old, through=successor.path)


def _succeeds(me: Holder, other: Holder) -> bool:
    return _same_job(me, other) and me.attempt > other.attempt


def _same_job(one: Holder, other: Holder) -> bool:
    return (one.cluster_id, one.job_id) == (other.cluster_id, other.job_id)


def _refusal(directory: Path, me: Holder, other: Holder) -> FencedError:
    if _same_job(me, other):
        return FencedError(
            f"Attempt {me.attempt} of job {me.job_id} has been replaced by attempt {other.attempt}, "
            f"and may no longer write to {directory}."
        )
    return FencedError(
        f"{directory} is held by {other}, so job {me.job_id} may not write to it. "
        "Give each running job a --checkpoint-dir of its own."
    )


def _generations(directory: Path) -> list[int]:
    parts = (name.partition("-") for name in files.names_in(directory / PRIVATE))
    return [int(number) for kind, _, number in parts if kind == "fence" and number.isdecimal()]


def _path(directory: Path, generation: int) -> Path:
    return directory / PRIVATE / f"fence-{generation}"


def _guard_name(me: Holder) -> str:
    return f"guarded-{me.cluster_id}-{me.job_id}"
