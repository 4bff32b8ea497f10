"""What the kernel says that a process is doing. None of these reads waits for a process that is stuck."""

import contextlib
import os
import stat
import time

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_STATE, _FLAGS, _REAPED_USER, _REAPED_SYSTEM = 0, 6, 13, 14  # Fields of `stat`, counted from after the name.
_PF_EXITING, _PF_FORKNOEXEC = 0x4, 0x40
_CPUCLOCK_SCHED = 2


def cpu_s(pid: int) -> float:
    """Return the CPU time of the process and of the children that it has reaped.

    Raises OSError if it has gone.
    """
    fields = _stat(f"/proc/{pid}")
    reaped_s = (int(fields[_REAPED_USER]) + int(fields[_REAPED_SYSTEM])) / _TICKS_PER_S
    # The clock that clock_getcpuclockid(3) names. `stat` counts ticks, too coarse for 2% of a second.
    return time.clock_gettime(~pid << 3 | _CPUCLOCK_SCHED) + reaped_s


def moved_bytes(pid: int) -> int:
    """Return the bytes that the process has read, written, and loaded from disk into mapped files.

    The kernel does not count send and recv.
    """
    with contextlib.suppress(OSError, KeyError), open(f"/proc/{pid}/io", "rb", 0) as file:
        words = file.read().split()
        counts = dict(zip(words[::2], words[1::2], strict=False))
        return sum(int(counts[name]) for name in (b"rchar:", b"wchar:", b"read_bytes:"))
    return 0


def state(pid: int) -> str:
    """Return the state of the process's main thread, as ps(1) shows it. Empty if it has gone."""
    with contextlib.suppress(OSError):
        return _stat(f"/proc/{pid}")[_STATE].decode()
    return ""


def waits_in_kernel(pid: int) -> bool:
    """Whether any of its threads is in state D, as one is that waits for a disk or a driver."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                if _stat(f"/proc/{pid}/task/{thread}")[_STATE] == b"D":
                    return True
    return False


def sleeps_in(pid: int) -> str:
    """The kernel function in which its main thread sleeps, or "0" while that runs."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/wchan", "rb", 0) as file:
        return file.read().decode()
    return ""


def first_argument(pid: int) -> int | None:
    """Return the first argument of the system call in which the main thread sleeps, if it can be seen."""
    with contextlib.suppress(OSError, IndexError, ValueError), open(f"/proc/{pid}/syscall", "rb", 0) as file:
        return int(file.read().split()[1], 16)
    return None


def times_run(pid: int) -> int | None:
    """How often its main thread has gone to sleep, or None while it runs."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/status", "rb", 0) as file:
        if state(pid) != "R":
            return int(file.read().partition(b"\nvoluntary_ctxt_switches:")[2].split()[0])
    return None


def is_exiting(pid: int) -> bool:
    """True long before a large process has given back its memory."""
    with contextlib.suppress(OSError):
        fields = _stat(f"/proc/{pid}")
        return fields[_STATE] == b"Z" or bool(int(fields[_FLAGS]) & _PF_EXITING)
    return True


def is_only_forked(pid: int) -> bool:
    """Whether it still runs its parent's program."""
    with contextlib.suppress(OSError):
        return bool(int(_stat(f"/proc/{pid}")[_FLAGS]) & _PF_FORKNOEXEC)
    return False


def _stat(directory: str) -> list[bytes]:
    with open(f"{directory}/stat", "rb", 0) as file:
        if fields := file.read().rpartition(b")")[2].split():
            return fields
    raise ProcessLookupError(directory)


def sockets(pid: int) -> dict[int, int]:
    """Return the inodes of the process's sockets, by descriptor."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (target := os.readlink(f"/proc/{pid}/fd/{name}")).startswith("socket:["):
                    found[int(name)] = int(target[len("socket:[") : -1])
    return found


def open_to_write(pid: int) -> set[int]:
    """Return the inodes of the regular files that the process has open for writing."""
    found = set()
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for each in descriptors:
            with contextlib.suppress(OSError):
                if each.stat(follow_symlinks=False).st_mode & stat.S_IWUSR and each.is_file():
                    found.add(each.stat().st_ino)
    return found


def mount_id(descriptor: int) -> int:
    """Return the number of the mount through which one of this process's files was opened."""
    with open(f"/proc/self/fdinfo/{descriptor}", "rb", 0) as file:
        return int(file.read().partition(b"mnt_id:")[2].split()[0])


def mount_ids(pid: int) -> set[int]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mountinfo", "rb") as file:
        return {int(line.partition(b" ")[0]) for line in file}
    return set()


def own_descriptors() -> int:
    """Count the descriptors that this process has open."""
    return len(os.listdir("/proc/self/fd"))
