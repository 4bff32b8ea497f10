"""Turns the name of an image into a root file system on this node. Podman pulls, stores and mounts images.

Each account has a store of its own for each repository. So nobody runs what another's password has pulled,
and the digest that Podman gives for an image is one that its registry knows. Podman runs as
root, and so is never given a user's path: their files are opened with their own rights, and handed to it.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from phalanx_agent.supervisor import mounts, prctl
from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.holding import StopError
from phalanx_agent.supervisor.plans import Containers
from phalanx_common import images
from phalanx_proto.protocol import Cause, Container

FREE_BYTES_MIN = 2 << 30  # A pull is given up before it takes this room from the logs and the agent's state.
POLL_S = 0.1
LOGINS_BYTES_MAX = 1 << 20

_LOGINS = (".config/containers/auth.json", ".docker/config.json")
_OF_THE_JOB = re.compile(
    r"manifest unknown|name unknown|not found|denied|unauthorized|authentication required"
    r"|invalid (reference|username)|no image found in|unsupported|: 40[134]\b|StatusCode: 40[134]",
    re.IGNORECASE,
)
_OF_THE_NODE = re.compile(
    r"no space left|read-only file system|input/output error|permission denied", re.IGNORECASE
)


class Image(NamedTuple):
    root: int  # This is a descriptor of the folder.
    digest: str  # This name always means the same content.
    env: dict[str, str]
    lock: int  # The image stays in the cache for as long as this descriptor is open.
    remark: str = ""


class _PodmanError(Exception):
    """The message is Podman's last line."""


def fetch(
    wanted: Container, plan: Containers, account: Account | None, node: str, on_pull: Callable[[], None]
) -> Image:
    """This process must have a mount namespace of its own. Raises StopError or OSError."""
    if wanted.image.startswith("/"):
        with mounts.file_rights_of(account):
            path = wanted.digest or os.path.realpath(wanted.image)
            root = _open(path, os.O_RDONLY | os.O_DIRECTORY, node)
        return Image(root, path, {}, os.dup(root))
    source = hashlib.sha256(images.repository(wanted.image).encode()).hexdigest()[:16]
    store = _Store(plan, f"{account.uid if account else 0}.{source}", node, on_pull)
    try:
        if wanted.digest and (known := store.inspect(wanted.digest)):
            return store.mount(known, wanted.digest)
        image = (_load if wanted.image.startswith(images.ARCHIVE) else _pull)(store, wanted, account)
        store.evict()
        return image
    except _PodmanError as error:
        raise StopError(Cause.LAUNCH_REFUSED, f"{node} cannot store images: {error}") from None


def _pull(store: "_Store", wanted: Container, account: Account | None) -> Image:
    name, remark = wanted.digest or wanted.image, ""
    # As Docker has it, a registry on the node itself needs no certificate.
    flags = ["--tls-verify=false"] if re.match(r"(localhost|127\.0\.0\.1)[:/]", name) else []
    try:
        with tempfile.NamedTemporaryFile("w", dir=store.folder) as logins:
            json.dump({"auths": _logins(account)}, logins)
            logins.flush()
            store.bring("pull", "--quiet", f"--authfile={logins.name}", *flags, f"docker://{name}")
    except _PodmanError as error:
        if _OF_THE_NODE.search(str(error)):
            raise
        problem = f"{name} could not be pulled on {store.node}: {error}"
        if _OF_THE_JOB.search(str(error)):
            raise StopError(Cause.LAUNCH_FAILED, f"{problem}; check --image, or run `podman login`") from None
        if not store.inspect(name):
            raise StopError(Cause.PULL_FAILED, problem) from None
        remark = f"runs the copy of {name} that {store.node} had, as its registry could not be reached"
    if not (found := store.inspect(name)):
        raise _PodmanError(f"{name} is not there after its pull")
    digest = f"{images.repository(name)}@{name.partition('@')[2] or found['Digest']}"
    return store.mount(found, digest)._replace(remark=remark)


def _load(store: "_Store", wanted: Container, account: Account | None) -> Image:
    path = wanted.image.removeprefix(images.ARCHIVE)
    with mounts.file_rights_of(account):
        archive = _open(path, os.O_RDONLY | os.O_NONBLOCK, store.node)
    with mounts.closing(archive):
        if not stat.S_ISREG((status := os.fstat(archive)).st_mode):
            raise StopError(Cause.LAUNCH_FAILED, f"{path} is not a file; check --image")
        key = repr((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        memo = store.folder / f"archive-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        if not (found := memo.exists() and store.inspect(memo.read_text())):
            try:
                said = store.bring("load", "--quiet", stdin=archive)
            except _PodmanError as error:
                if _OF_THE_NODE.search(str(error)):
                    raise
                raise StopError(
                    Cause.LAUNCH_FAILED,
                    f"{path} is no image archive, or is damaged; make one with `podman save`",
                ) from None
            if not (found := store.inspect(said.split()[-1].split(",")[0])):
                raise _PodmanError(f"{path} is not there after its loading")
            memo.write_text(found["Id"])
    if wanted.digest not in ("", digest := f"sha256:{found['Id']}"):
        raise StopError(
            Cause.CODE_CHANGED,
            f"paused, as {path} is no longer the image that it began with; put that back and resume it, or "
            "resubmit it",
        )
    return store.mount(found, digest)


def _open(path: str, flags: int, node: str) -> int:
    try:
        return os.open(path, flags)
    except OSError as error:
        raise StopError(
            Cause.LAUNCH_FAILED, f"cannot read {path} on {node}: {error.strerror}; check --image"
        ) from None


def _logins(account: Account | None) -> dict[str, Any]:
    """Return the account's passwords for registries.

    Its credential helpers would run as root, and are left out.
    """
    found: dict[str, Any] = {}
    home = account.home if account else os.path.expanduser("~")
    with mounts.file_rights_of(account):
        for name in reversed(_LOGINS):
            with (
                contextlib.suppress(OSError, ValueError, KeyError, TypeError),
                open(f"{home}/{name}", "rb") as file,
            ):
                found |= json.loads(file.read(LOGINS_BYTES_MAX))["auths"]
    return found


def _used_at(path: Path) -> float:
    with contextlib.suppress(OSError):  # Another task may just have evicted it.
        return path.stat().st_mtime
    return 0.0


class _Store:
    """Each image that has been used has a file in `used/`, which holds its size and which its users lock."""

    def __init__(self, plan: Containers, name: str, node: str, on_pull: Callable[[], None]) -> None:
        self.node, self.folder, self._used = node, Path(plan.cache, name), Path(plan.cache, "used")
        self._plan, self._on_pull = plan, on_pull
        for each in (Path(plan.cache), self.folder, self._used):
            each.mkdir(0o700, exist_ok=True)

    def inspect(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(_PodmanError):
            return dict(json.loads(self._podman("image", "inspect", "--", name))[0])
        return {}

    def mount(self, found: dict[str, Any], digest: str) -> Image:
        lock = os.open(self._used / f"{self.folder.name}-{found['Id']}", os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_SH)
        os.write(lock, str(found["Size"]).encode())
        root = os.open(self._podman("image", "mount", found["Id"]).strip(), os.O_RDONLY)
        env = dict(each.partition("=")[::2] for each in found.get("Config", {}).get("Env") or ())
        return Image(root, digest, env, lock)

    def bring(self, *arguments: str, stdin: int = subprocess.DEVNULL) -> str:
        """Run a command that adds an image.

        The account's other tasks wait, and then find its layers there.
        """
        self._on_pull()
        with open(self.folder / "lock", "w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            self.evict(spare_own=True)
            shutil.rmtree(self.folder / "tmp", ignore_errors=True)
            (self.folder / "tmp").mkdir()
            return self._podman(*arguments, stdin=stdin, writes=True)

    def evict(self, *, spare_own: bool = False) -> None:
        """Before a pull this store is spared, since it may have the very image or its layers."""
        total = 0
        for path in sorted(self._used.iterdir(), key=_used_at, reverse=True):
            with contextlib.suppress(OSError, ValueError, _PodmanError), path.open() as file:
                total += int(file.read())
                store, image = path.name.split("-")
                if spare_own and store == self.folder.name:
                    continue
                if total > self._plan.cache_bytes or shutil.disk_usage(self.folder).free < 4 * FREE_BYTES_MIN:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _Store(self._plan, store, self.node, self._on_pull)._podman("rmi", "--force", image)
                    path.unlink()

    def _podman(self, *arguments: str, stdin: int = subprocess.DEVNULL, writes: bool = False) -> str:
        if not (program := shutil.which("podman")):
            raise _PodmanError("podman is not installed")
        run_dir, parent = (
            f"{self._plan.run_dir}-{hashlib.sha256(self.folder.name.encode()).hexdigest()[:16]}",
            os.getpid(),
        )
        places = (f"--root={self.folder}/storage", f"--runroot={run_dir}", f"--tmpdir={run_dir}/libpod")
        podman = subprocess.Popen(
            [
                program,
                *places,
                "--events-backend=none",
                "--cgroup-manager=cgroupfs",
                "--runtime=runc",
                *arguments,
            ],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"TMPDIR": str(self.folder / "tmp")},
            errors="replace",
            preexec_fn=lambda: prctl.die_with(parent),
        )
        deadline = time.monotonic() + self._plan.pull_timeout_s
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, errors = podman.communicate(timeout=POLL_S)
                if podman.returncode:
                    raise _PodmanError(" ".join(errors.rpartition("Error: ")[2].split())[-300:])
                return output
            if writes and shutil.disk_usage(self.folder).free < FREE_BYTES_MIN:
                podman.kill()
                shutil.rmtree(self.folder / "tmp", ignore_errors=True)
                raise _PodmanError(f"there is no space left in {self._plan.cache}")
        podman.kill()
        raise _PodmanError(f"it took longer than {self._plan.pull_timeout_s:g} s (pull_timeout)")
