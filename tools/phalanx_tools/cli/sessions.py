"""Working inside a job: `shell`, `exec` and `forward`, and the standard input of `run`."""

import contextlib
import os
import socket
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phalanx_common import job_options
from phalanx_common.errors import AccessError, InputError, PhalanxError
from phalanx_common.job_options import Panel
from phalanx_tools.cli.job_flags import given_flags, takes_flags
from phalanx_tools.output import JobId, connect, remark

if TYPE_CHECKING:
    from phalanx.client import Client
    from phalanx_slurm.steps.visiting import Connect

REPLAYED_BYTES_MAX = 1 << 30
NOTICE_POLL_S = 15.0

Node = Annotated[
    str, typer.Option(metavar="NAME", help="Use this node of the job. The default is its first.")
]

_BEST_SHELL = ["/bin/sh", "-c", 'exec "$(command -v bash || echo sh)"']  # An image may not have yours.
_OF_A_SHELL = [
    option
    for option in job_options.submittable()
    if option.key in ("name", "priority", "team", "workdir", "env", "clean_env", "image", "mount")
    or (
        option.panel in (Panel.SIZE, Panel.PLACEMENT) and option.key not in ("mpi", "spares", "node_multiple")
    )
]


@takes_flags(_OF_A_SHELL)
def shell(context: typer.Context, **_: Any) -> None:
    """Open a shell on a new allocation. Leaving it ends the job.

    For example: `phalanx shell --gpus 1`. Inside, `srun` and `mpirun` reach all of the job's nodes.
    """
    from phalanx import spec
    from phalanx_proto import json_calls
    from phalanx_slurm import allocation
    from phalanx_slurm.steps import visiting
    from phalanx_tools.slurm import FromOutside

    spec.check_flags(flags := given_flags(context, _OF_A_SHELL))
    job = spec.build(spec.read({"name": "shell", **flags, "command": ["shell"], "no_restart": True}))
    job.batch.options.update(
        {"interactive": "", "whole": "", "ntasks-per-node": str(flags.get("procs_per_node", 1))}
    )
    cluster = FromOutside(client := connect())
    command = _BEST_SHELL if job.image else [os.environ.get("SHELL") or "/bin/bash"]
    with allocation.allocated("phalanx", json_calls.fields(job), cluster) as running:
        entrance = allocation.entrance(running, cluster)
        remark(f"job {running['id']}: on {running['attempts'][-1]['nodes'][0]}; leaving the shell ends it")
        with showing_idle_notices(client, int(running["id"])):
            status = visiting.run(entrance, {"command": command, "claims": True}, has_terminal=os.isatty(0))
    raise typer.Exit(status)


def exec_(context: typer.Context, job_id: JobId, node: Node = "") -> None:
    """Run a command inside a running job, with its account, environment, devices and limits.

    For example: `phalanx exec 7 -- nvidia-smi`. It gets a terminal if you are at one, and with no command
    you get a shell. The exit status is the command's.
    """
    from phalanx_slurm.steps import visiting

    request = {"command": context.obj or [os.environ.get("SHELL") or "/bin/bash"]}
    entrance = _entrance(connect(), job_id, node)
    raise typer.Exit(visiting.run(entrance, request, has_terminal=os.isatty(0) and os.isatty(1)))


def forward(
    job_id: JobId,
    port: Annotated[int, typer.Argument(metavar="PORT", min=1, max=65535)],
    local_port: Annotated[
        int | None,
        typer.Option(
            metavar="PORT",
            min=0,
            max=65535,
            help="Listen on this port here. The default is the same, and 0 picks one.",
        ),
    ] = None,
    node: Node = "",
) -> None:
    """Make a port of a job's node reachable on this machine's loopback, as for Jupyter or TensorBoard.

    It follows the job through restarts, until the job ends or you press Ctrl-C.
    """
    from phalanx_slurm.steps import visiting

    client = connect()
    _entrance(client, job_id, node)().close()  # It is refused now if the job is another's.
    try:
        listener = socket.create_server(("127.0.0.1", port if local_port is None else local_port))
    except OSError as error:
        raise InputError(
            f"cannot listen on port {local_port or port}: {os.strerror(error.errno or 0)}; choose another "
            "with --local-port"
        ) from None

    def serve(visitor: socket.socket) -> None:
        with visitor, contextlib.suppress(OSError):
            try:
                if not _is_own(visitor):
                    raise AccessError("refused a connection that did not come from your own account")
                link = visiting.open_session(_entrance(client, job_id, node), {"port": port})
                visiting.follow(link, iter(lambda: _receive(visitor), b""), visitor.fileno())
            except PhalanxError as error:
                remark(str(error))
            visitor.shutdown(socket.SHUT_RDWR)

    def accept() -> None:
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    remark(f"job {job_id} has ended ({client.wait(job_id).state})")


@contextlib.contextmanager
def showing_idle_notices(client: "Client", job_id: int) -> Iterator[None]:
    """Tell the owner at their terminal if the site is about to reclaim the job's idle GPUs."""
    is_over = threading.Event()

    def poll() -> None:
        shown = ""
        while not is_over.wait(NOTICE_POLL_S):
            with contextlib.suppress(PhalanxError, ValueError):  # gRPC raises the latter once it is closed.
                notice = next(
                    (each.text for each in client.status(job_id).concerns if each.kind == "idle"), ""
                )
                if notice and notice != shown:
                    remark(f"job {job_id}: {notice}")
                    sys.stderr.write("\r" if sys.stderr.isatty() else "")  # A shell's terminal is raw.
                shown = notice

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def has_input() -> bool:
    try:
        status = os.fstat(0)
    except OSError:
        return False
    return not (stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev)


def feed_input(client: "Client", job_id: int) -> None:
    """Give this process's input to the first rank of each attempt, from its beginning."""
    from phalanx_slurm.steps import visiting
    from phalanx_tools.slurm import FromOutside

    cluster, kept, fed = FromOutside(client), _KeptInput(), set[int]()

    def feed(attempt: int) -> None:
        with contextlib.suppress(PhalanxError, OSError):  # The attempt has ended.
            link = visiting.open_session(
                lambda: cluster.open_tunnel(job_id, attempt, is_input=True), {"input": True}
            )
            visiting.follow(link, kept.pieces(), 2)

    # `run` itself reports what goes wrong, and closes the client.
    with contextlib.suppress(PhalanxError, ValueError):
        for job in client.watch(job_id):
            if job.state == "running" and (attempt := job.attempts[-1].number) not in fed:
                if not kept.is_whole:
                    remark(
                        f"cancelling job {job_id}, as over 1 GiB of input cannot be given again; have it "
                        "read a file"
                    )
                    client.cancel(job_id)
                    return
                fed.add(attempt)
                threading.Thread(target=feed, args=(attempt,), daemon=True).start()


class _KeptInput:
    """Standard input, which is read only as fast as it is used, and kept in a file for the next attempt."""

    def __init__(self) -> None:
        from phalanx_slurm.steps import terminal

        self.is_whole = True
        self._source, self._reading = terminal.pieces_of(0), threading.Lock()
        self._file, self._size = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115

    def pieces(self) -> Iterator[bytes]:
        offset = 0
        while data := self._read(offset):
            offset += len(data)
            yield data

    def _read(self, offset: int) -> bytes:
        if offset >= self._size:
            with self._reading:
                if offset >= self._size:
                    return self._read_more()
        return os.pread(self._file.fileno(), 1 << 16, offset)

    def _read_more(self) -> bytes:
        data = next(self._source, b"")
        try:
            self.is_whole = (
                self.is_whole and self._size < REPLAYED_BYTES_MAX and self._file.write(data) == len(data)
            )
        except OSError:
            self.is_whole = False
        self._size += len(data)
        return data


def _entrance(client: "Client", job_id: int, node: str) -> "Connect":
    from phalanx_slurm import allocation
    from phalanx_tools.slurm import FromOutside

    cluster = FromOutside(client)
    job = next(each for each in cluster.watch(str(job_id)) if each["state"] != "JOB_STATE_STARTING")
    return allocation.entrance(job, cluster, node)


def _is_own(visitor: socket.socket) -> bool:
    """Say whether this account or root is at the other end, or the system does not tell whose sockets are."""
    ours, theirs = (
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (visitor.getsockname(), visitor.getpeername())
    )
    is_listed = False
    for table in ("tcp", "tcp6") * 2:  # A table that changes while it is read may skip a row.
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
                local, remote, uid, inode = row[1][-13:], row[2][-13:], int(row[7]), int(row[9])
                is_listed |= local == ours
                # One that has been closed has no inode, and passes for root's.
                if (local, remote) == (theirs, ours) and inode and uid in (0, os.geteuid()):
                    return True
    return not is_listed


def _receive(link: socket.socket) -> bytes:
    try:
        return link.recv(1 << 16)
    except OSError:
        return b""
