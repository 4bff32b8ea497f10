"""A network namespace with only loopback, for this process and all that it starts.

It has no name, so the kernel removes it along with its last process.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

from phalanx_agent.supervisor import processes

_PORT_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")
_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000
_SIOCSIFFLAGS, _SIOCSIFADDR, _IFF_UP = 0x8914, 0x8916, 1


@cache
def obstacle() -> str:
    """Why no namespace can be made, if none can."""
    if os.geteuid() != 0:
        return "it runs only in a network namespace, and making one needs root"
    trial = subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True, text=True)
    return f"no network namespace can be made ({trial.stderr.strip()})" if trial.returncode else ""


@contextlib.contextmanager
def namespace() -> Iterator[None]:
    """Enter it before any thread starts. Whatever else is in it at the end is killed."""
    if obstacle():
        yield
        return
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET | _CLONE_NEWUTS):
        sys.exit(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    socket.sethostname("localhost")  # The peers look their host's name up.
    _PORT_RANGE.write_text("10000 65535")  # This namespace's alone. See `connections_max`.
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        # With no address but 127.0.0.1, glibc tells Slurm that there is no IPv4.
        second = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        fcntl.ioctl(handle, _SIOCSIFADDR, second)
    try:
        yield
    finally:
        kill()


def connections_max() -> int:
    """To one address. Linux tries every even port before an odd one, so any more are slow to make."""
    low, high = map(int, _PORT_RANGE.read_text().split())
    return (high - low) // 2


def kill() -> None:
    """Every other process in the namespace, until a look finds none, since any of them may be forking."""
    ours = _network_of(os.getpid())
    assert ours not in ("", _OUTSIDE), "only in our own namespace is every process ours"
    while pids := [pid for pid in psutil.pids() if pid != os.getpid() and _network_of(pid) == ours]:
        processes.send(pids, signal.SIGKILL)


def _network_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return ""


_OUTSIDE = _network_of(os.getpid())
