"""Tells whether one file or folder is a complete checkpoint, for each library that writes them.

Only names, times, JSON and the opcodes of pickles are looked at. Loading a pickle would run the job's code.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from . import layout

FILES_CACHED = 500
CLOCK_SKEW_S = 5.0  # Each node stamps its own files, and their clocks may differ by this much.
PICKLE_BYTES_MAX = 64 << 20
ORBAX_UNFINISHED = ".orbax-checkpoint-tmp"

_STEP = re.compile(r"(?:step|iter|iteration|^checkpoint|^ckpt|^(?=\d+$))[-_=]?(\d+)")
_DCP_SHARD = re.compile(r"__(\d+)_\d+\.distcp")
_TRAINER_NAME = re.compile(r"(tmp-)?checkpoint-(\d+)")
_TRAINER_RNG = re.compile(r"rng_state_(\d+)\.pth")
_TRAINER_ARGUMENTS = "training_args.bin"
_ACCELERATE_RNG = re.compile(r"random_states_(\d+)\.pkl")
_MEGATRON_NAME = re.compile(r"iter_(\d{7,})")
_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"


class Found(NamedTuple):
    path: Path
    step: int | None
    writer: str  # The library, such as "phalanx", "torch-dcp", "huggingface" or "lightning".
    saved_at: float  # Seconds since the epoch, by the file system's clock.


class Candidate(NamedTuple):
    found: Found
    # Where nothing records what there should be, these are compared with those of the checkpoint before.
    parts: frozenset[str] = frozenset()


Judge = Callable[[Path, list[str]], Candidate | None]


def judge_for(path: Path, names: list[str], *, is_root: bool) -> Judge | None:
    """Tell whose checkpoint a directory is, complete or not."""
    if layout.is_ours(names) and layout.parse_name(path.name):
        return _phalanx
    if "_CHECKPOINT_METADATA" in names:
        return _orbax
    if _MEGATRON_NAME.fullmatch(path.name) and any(n.startswith(("mp_rank_", "common.pt")) for n in names):
        return _megatron
    if any(map(_DCP_SHARD.fullmatch, names)):
        return _dcp
    if any(name.endswith("_model_states.pt") for name in names):
        return _deepspeed
    if any(map(_ACCELERATE_RNG.fullmatch, names)):
        return _accelerate
    if _TRAINER_NAME.fullmatch(path.name) and not is_root:
        return huggingface
    return None


def _phalanx(path: Path, names: list[str]) -> Candidate | None:
    manifest = path / layout.MANIFEST
    step = _integer_in(manifest, "step")
    return None if step is None else Candidate(Found(path, step, "phalanx", manifest.stat().st_mtime))


def _dcp(path: Path, names: list[str]) -> Candidate | None:
    """Metadata is written last: one file for all ranks or, without collectives, one for each.

    Lightning and Megatron build on this format, and each adds a last file of its own.
    """
    if any(name.endswith(".metadata.tmp") for name in names):
        return None
    if path.suffix == ".ckpt" and "meta.pt" not in names:
        return None
    is_megatrons = "common.pt" in names or (path.parent / _MEGATRON_TRACKER).exists()
    if is_megatrons and "metadata.json" not in names:
        return None
    shards = {match[0]: int(match[1]) for match in map(_DCP_SHARD.fullmatch, names) if match}
    ranks = range(0 if ".metadata" in names else max(shards.values()) + 1)
    markers = [(path / name).stat() for name in [f"__{rank}.metadata" for rank in ranks] or [".metadata"]]
    for name, rank in shards.items():
        # A save over an older checkpoint leaves the old metadata in place until its end.
        shard, marker = (path / name).stat(), markers[rank if ranks else 0]
        is_same_clock = bool(ranks or rank == 0) and shard.st_mtime <= shard.st_ctime
        is_later = is_same_clock and shard.st_mtime > marker.st_ctime
        if is_later or shard.st_mtime > marker.st_mtime + CLOCK_SKEW_S:
            return None
    saved_at = max(marker.st_mtime for marker in markers)
    return Candidate(Found(path, step_in(path.name), "torch-dcp", saved_at), frozenset(map(str, ranks)))


def huggingface(path: Path, names: list[str]) -> Candidate | None:
    """Trainer writes in place and leaves no marker. The state is rank 0's last write, and others may lag."""
    if path.name.startswith("tmp-") or "checkpoint-is-incomplete.txt" in names:
        return None
    state = path / "trainer_state.json"
    step, saved_at = _integer_in(state, "global_step"), state.stat().st_mtime
    weights = (name for name in names if name.startswith(("model", "pytorch_model", "adapter_model")))
    if step is None or any((path / name).stat().st_mtime > saved_at for name in weights):
        return None
    parts = _ranks_with_whole_archives(path, names, _TRAINER_RNG)
    if parts is None or ("rng_state.pth" in names and not _is_whole_archive(path / "rng_state.pth")):
        return None
    if _TRAINER_ARGUMENTS in names and 0 < len(parts) < (
        _read_archive(path / _TRAINER_ARGUMENTS).world_size or 0
    ):
        return None
    has_optimizer = any("optimizer" in name or name.startswith("global_step") for name in names)
    if not has_optimizer and ("scheduler.pt" in names or not (parts or "rng_state.pth" in names)):
        return None  # With `save_only_model` there are only weights.
    return Candidate(Found(path, step, "huggingface", saved_at), parts)


def _accelerate(path: Path, names: list[str]) -> Candidate | None:
    """Each rank writes its random state after the model and the optimizer, and then any custom objects."""
    ranks = _ranks_with_whole_archives(path, names, _ACCELERATE_RNG)
    custom = [name for name in names if name.startswith("custom_checkpoint_")]
    if ranks is None or not all(_is_whole_archive(path / name) for name in custom):
        return None
    saved_at = (path / "random_states_0.pkl").stat().st_mtime
    state = (name for name in names if name.startswith(("model", "pytorch_model.", "optimizer.")))
    if any((path / name).stat().st_mtime > saved_at for name in state):
        return None
    # Its own numbering, as in checkpoint_3, counts saves and not steps.
    step = None if path.name.startswith("checkpoint_") else step_in(path.name)
    return Candidate(Found(path, step, "accelerate", saved_at), ranks.union(custom))


def _deepspeed(path: Path, names: list[str]) -> Candidate | None:
    """After all ranks have written, rank 0 puts the folder's name in the file `latest` beside it."""
    tracker = path.parent / "latest"
    step, latest = step_in(path.name), tracker.read_text(errors="replace").strip()
    if latest != path.name and (step is None or step >= (step_in(latest) or 0)):
        return None
    saved_at = max((path / name).stat().st_mtime for name in names)
    if saved_at > tracker.stat().st_mtime + CLOCK_SKEW_S:
        return None
    if path.parent.suffix == ".ckpt":  # Lightning takes the folder above.
        path, step = path.parent, step_in(path.parent.stem)
    return Candidate(Found(path, step, "deepspeed", saved_at))


def _megatron(path: Path, names: list[str]) -> Candidate | None:
    """The sharded format ends with `metadata.json`. After either format, a file beside it names the step."""
    step, tracker = step_in(path.name) or 0, path.parent / _MEGATRON_TRACKER
    is_sharded = "common.pt" in names
    if is_sharded and "metadata.json" not in names:
        return None
    if tracker.exists() or not is_sharded:
        latest = tracker.read_text(errors="replace").strip()
        if not latest.isdecimal() or step > int(latest):
            return None
    return Candidate(Found(path, step, "megatron", max((path / name).stat().st_mtime for name in names)))


def _orbax(path: Path, names: list[str]) -> Candidate | None:
    """Orbax commits by a rename, or by a marker where there are no renames. The marker can come first."""
    if any(ORBAX_UNFINISHED in name for name in (path.name, *names)):
        return None
    metadata = path / "_CHECKPOINT_METADATA"
    if "commit_success.txt" not in names and _integer_in(metadata, "commit_timestamp_nsecs") is None:
        return None
    return Candidate(Found(path, step_in(path.name), "orbax", metadata.stat().st_mtime))


def lightning_file(path: Path) -> Candidate | None:
    """Lightning moves a finished file into place, but from another file system that move is a copy."""
    if not _is_whole_archive(path):
        return None
    pickled = _read_archive(path)
    if pickled.lacks_optimizer:
        return None
    step = step_in(path.stem) if pickled.step is None else pickled.step
    return Candidate(Found(path, step, "lightning", path.stat().st_mtime))


class _Pickled(NamedTuple):
    """A file of `torch.save` tells this much without being loaded."""

    lacks_optimizer: bool = False
    step: int | None = None
    world_size: int | None = None


def _read_archive(path: Path) -> _Pickled:
    status = path.stat()
    return _parse_archive(path, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=FILES_CACHED)
def _parse_archive(path: Path, mtime_ns: int, size: int) -> _Pickled:
    import zipfile  # A starting rank should not wait for this, nor for pickletools.

    with suppress(zipfile.BadZipFile, ValueError, StopIteration, NotImplementedError, RuntimeError):
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            with archive.open(name) as file:
                data = file.read(PICKLE_BYTES_MAX)
        if data.startswith(b"\x80"):
            has_optimizer = b"optimizer_states" in data or b"param_groups" in data
            return _Pickled(
                not has_optimizer, _count_after("global_step", data), _count_after("num_processes", data)
            )
    return _Pickled()


def _count_after(key: str, pickle: bytes) -> int | None:
    import pickletools

    values = (value for opcode, value, _ in pickletools.genops(pickle) if not opcode.name.endswith("PUT"))
    count = next(values) if key.encode() in pickle and key in values else None
    return count if isinstance(count, int) and count >= 0 else None


def _ranks_with_whole_archives(
    path: Path, names: list[str], pattern: re.Pattern[str]
) -> frozenset[str] | None:
    """Return the ranks that have such a file, or None if one is torn or a rank in between has none."""
    by_rank = {int(match[1]): match[0] for match in map(pattern.fullmatch, names) if match}
    if by_rank.keys() != set(range(len(by_rank))):
        return None
    is_whole = all(_is_whole_archive(path / name) for name in by_rank.values())
    return frozenset(map(str, by_rank)) if is_whole else None


def _is_whole_archive(path: Path) -> bool:
    """`torch.save` writes a zip file, which ends with a record of 22 bytes."""
    if not path.is_file() or (size := path.stat().st_size) < 22:
        return False
    with path.open("rb") as file:
        file.seek(size - 22)
        return file.read(4) == b"PK\x05\x06"


def step_in(name: str) -> int | None:
    match = _STEP.search(name)
    return int(match[1]) if match else None


def _integer_in(path: Path, key: str) -> int | None:
    """Return a field of a JSON file, if the file is whole."""
    status = path.stat()
    return _parse_integer(path, key, status.st_mtime_ns, status.st_size) if path.is_file() else None


@lru_cache(maxsize=FILES_CACHED)  # Trainer's state holds its whole log, so it is parsed once per change.
def _parse_integer(path: Path, key: str, mtime_ns: int, size: int) -> int | None:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        value = json.loads(path.read_bytes())[key]
        return value if isinstance(value, int) and value >= 0 else None
    return None
