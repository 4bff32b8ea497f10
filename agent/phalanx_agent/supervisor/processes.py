"""Owning a process tree: finding every member, signalling the right ones, and killing them all.

A process group is not enough, because data loaders and daemons leave it. The supervisor is a subreaper, so
that whatever loses its parent becomes its child; and where a cgroup can be made the ranks are in one,
which holds the tree together even if the supervisor dies.
"""

import contextlib
import os
import signal
import traceback
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil

from phalanx_agent.supervisor import procfs

_WRAPPERS = {
    *("sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "timeout", "uv", "conda", "mpirun", "mpiexec"),
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"),
    *("accelerate.commands.launch", "deepspeed.launcher.launch"),
}
_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def fork(work: Callable[..., object], *arguments: Any, keep: Iterable[int]) -> int:
    """Run `work` in a child that has no descriptors but the standard three and `keep`, and never returns."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # `os.closerange` would try every number, for minutes, on a Python that was built without close_range.
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))).difference(keep, (0, 1, 2)):
            with contextlib.suppress(OSError):  # The listing's own descriptor is closed already.
                os.close(descriptor)
        work(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def children(pid: int) -> list[int]:
    with contextlib.suppress(OSError, psutil.Error):
        if not _KERNEL_LISTS_CHILDREN:
            return [child.pid for child in psutil.Process(pid).children()]
        found: list[int] = []
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as file:
                found += map(int, file.read().split())
        return found
    return []


def with_descendants(roots: Iterable[int]) -> list[int]:
    tree = list(roots)
    for pid in tree:
        tree += children(pid)
    return tree


def handlers(
    roots: Iterable[int], number: int, stand_ins: Mapping[int, int], *, inherited: bool = False
) -> list[int]:
    """The processes that a signal to "the trainer" is meant for: the topmost that handle it.

    Not their children, which inherit the handler but are data loaders. Not a wrapper that would die of it.
    And not a shell or launcher above a trainer, which would pass it to everyone, or to no one. Nor a
    wrapper's child between fork and exec, which has `inherited` a handler that it is about to drop.
    """
    found = []
    for pid in (stand_ins.get(each, each) for each in roots):
        is_copy = inherited and procfs.is_only_forked(pid)
        handles, below = not is_copy and catches(pid, number), []
        if not handles or is_wrapper(pid):
            below = handlers(children(pid), number, stand_ins, inherited=handles or is_copy)
        found += below or ([pid] if handles else [])
    return found


def freeze(roots: Iterable[int]) -> tuple[list[int], set[int]]:
    """Stop a tree, parents first, so that none starts a child or sees one stop.

    Returns the processes that it stopped, and those that were stopped already.
    """
    tree, already = list(roots), set()
    for pid in tree:
        if procfs.state(pid) in ("T", "t"):
            already.add(pid)
        else:
            send([pid], signal.SIGSTOP)
        tree += children(pid)
    return [pid for pid in tree if pid not in already], already


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def catches(pid: int, number: int) -> bool:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


def is_wrapper(pid: int, names: Container[str] = _WRAPPERS) -> bool:
    try:
        words = [word.rpartition("/")[2] for word in psutil.Process(pid).cmdline()]
    except psutil.Error:
        return False
    if words and words[0].startswith("python"):  # Only its script counts: an argument may be "deepspeed" too.
        words = [word for word in words[1:] if not word.startswith("-")]
    return bool(words) and words[0] in names
