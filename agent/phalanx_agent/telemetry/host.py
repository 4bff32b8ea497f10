"""The host's disks and memory."""

import errno
import os
import tempfile

import psutil

from phalanx_agent.telemetry.source import Disk, Sample, Source, SourceError

PERIOD_S = 10.0


class Directory(Source):
    """One source for each, so that a mount that hangs silences nothing else."""

    period_s = PERIOD_S

    def __init__(self, path: str) -> None:
        self.name = f"disk:{path}"
        self._path = path

    def sample(self) -> Sample:
        try:
            status = os.statvfs(self._path)
        except OSError:  # Absent, stale or broken: nothing can be kept there.
            return Sample(disks=(Disk(self._path, 0, writable=False),))
        return Sample(disks=(Disk(self._path, status.f_bavail * status.f_frsize, self._takes_a_file()),))

    def _takes_a_file(self) -> bool:
        # Flags and permissions do not show a failed disk, a spent quota or a want of inodes.
        try:
            with tempfile.TemporaryFile(dir=self._path, prefix=".phalanx-", buffering=0) as file:
                file.write(b"\n")
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # Our trouble, not the disk's.
                raise SourceError(f"{self._path} could not be tried: {error.strerror}") from None
            return False
        return True


class Memory(Source):
    name = "memory"
    period_s = PERIOD_S

    def sample(self) -> Sample:
        try:
            return Sample(memory_available_bytes=psutil.virtual_memory().available)
        except OSError as error:
            raise SourceError(f"/proc/meminfo cannot be read: {error.strerror}") from None
