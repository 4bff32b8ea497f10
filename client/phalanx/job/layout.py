"""What a checkpoint looks like on disk.

    DIR/step-00000100/              a second save of that step is step-00000100.1
        phalanx-checkpoint.json     the manifest
        rank-0/  rank-1/  ...       what each rank wrote
        shared/                     what the ranks wrote together, if they did
        rank-0.json  ...            each rank's share of the manifest, and its word that it has finished

Checksums cover blocks instead of files, so that ranks can share the checking of even one large file.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

from . import files

FORMAT = 1
MANIFEST = "phalanx-checkpoint.json"
BLOCK_BYTES = 64 << 20
DAMAGED_PREFIX = "damaged-"
SHARED = "shared"
ADAPTERS = "adapter-saves"  # This folder of a checkpoint directory has one for each training run.
CONTAINER_FILES = "container-files"  # Beside a job's logs, this has what it wrote in its image.
FINISHED = "finished"  # This file in a run's folder has the id of the job whose result the run is.

_NAME = re.compile(r"step-(\d{8,})(?:\.([1-9]\d*))?")


class Name(NamedTuple):
    """The name of a checkpoint's directory. The greatest is the one to resume from."""

    step: int
    revision: int = 0

    def __str__(self) -> str:
        return f"step-{self.step:08}" + (f".{self.revision}" if self.revision else "")


class Block(NamedTuple):
    """A stretch of one file. Every file has at least one, even if it is empty."""

    path: str  # Relative to the checkpoint.
    file_bytes: int
    offset: int
    length: int
    sha256: str


class Manifest(NamedTuple):
    step: int
    world_size: int
    blocks: list[Block]
    owner: str = ""  # Who submitted the job that saved it. It is empty outside Phalanx, and in release 0.1.


class DamagedError(Exception):
    """A checkpoint is not what was saved."""


def parse_name(text: str) -> Name | None:
    match = _NAME.fullmatch(text)
    name = Name(int(match[1]), int(match[2] or 0)) if match else None
    return name if str(name) == text else None


def published(directory: Path) -> list[Name]:
    """This library's checkpoints, sound or not, oldest first. Another writer's namesakes are left out."""
    names = filter(None, map(parse_name, files.names_in(directory)))
    return sorted(name for name in names if is_ours(files.names_in(directory / str(name))))


def is_ours(contents: list[str]) -> bool:
    # Either will do, so that losing one file counts as damage and not as absence.
    return MANIFEST in contents or receipt_name(0) in contents


def next_name(directory: Path, step: int) -> Name:
    """A name that sorts after every earlier save of this step, even one that was set aside."""
    names = (parse_name(text.removeprefix(DAMAGED_PREFIX)) for text in files.names_in(directory))
    return Name(step, max((name.revision + 1 for name in names if name and name.step == step), default=0))


def folder_name(rank: int) -> str:
    return f"rank-{rank}"


def receipt_name(rank: int) -> str:
    return f"rank-{rank}.json"


def encode(manifest: Manifest) -> str:
    blocks = [block._asdict() for block in manifest.blocks]
    return json.dumps({"format": FORMAT, **manifest._asdict(), "blocks": blocks})


def read_manifest(path: Path) -> Manifest:
    """Read a manifest, or a receipt, which is the manifest of one rank's folder."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise RuntimeError(
                f"The checkpoint {path.parent} has format {fields['format']}, and this Phalanx reads up to "
                f"{FORMAT}. Upgrade Phalanx in the job's environment."
            )
        blocks = [Block(**block) for block in fields["blocks"]]
        return Manifest(fields["step"], fields["world_size"], blocks, fields.get("owner", ""))
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path.name} cannot be parsed") from error


def checksum(path: Path, offset: int, length: int) -> str:
    import hashlib  # Loads OpenSSL, which a rank with nothing to resume from should not wait for.

    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while length and (chunk := file.read(min(length, 1 << 20))):
            digest.update(chunk)
            length -= len(chunk)
    return digest.hexdigest()
