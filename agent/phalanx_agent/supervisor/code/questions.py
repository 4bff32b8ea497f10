"""The files over which a job has been paused, so that its owner is asked once. To resume is to answer."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

from phalanx.job import fence
from phalanx_common import atomic
from phalanx_proto.protocol import Launch


class Questions:
    def __init__(self, launch: Launch, topic: str) -> None:
        self._path = Path(launch.checkpoint_dir, fence.PRIVATE, f"asked-{topic}")

    def answered(self) -> set[str]:
        with contextlib.suppress(OSError, ValueError):
            return set(json.loads(self._path.read_bytes()))
        return set()

    def add(self, names: Collection[str]) -> None:
        with contextlib.suppress(OSError), atomic.replacing(self._path) as file:
            file.write(json.dumps([*self.answered(), *names]).encode())
