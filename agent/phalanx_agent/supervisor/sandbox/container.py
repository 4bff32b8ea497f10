"""Makes a container from an image: a writable layer in the task's scratch space, and the job's folders.

Root does this for a user who chooses both the image and the folders. So each folder is looked up with the
user's own rights. And root creates mount points only while it can see nothing but the image, where no link
can lead it into a folder of the host.
"""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from phalanx_agent.supervisor import mounts, records
from phalanx_agent.supervisor.accounts import SYSTEM_PATH, Account
from phalanx_agent.supervisor.holding import StopError
from phalanx_agent.supervisor.sandbox import images, runc, scratch
from phalanx_common.images import Mount
from phalanx_proto.protocol import Cause, Container, Launch

ACCOUNTS_BYTES_MAX = 16 << 20
_COPIED = ("/etc/hosts", "/etc/resolv.conf")


class Made(NamedTuple):
    namespace: int
    image: images.Image
    env: dict[str, str]  # These are the variables of the image and of its devices.


def make(
    wanted: Container,
    task: records.Task,
    launch: Launch,
    account: Account | None,
    on_pull: Callable[[], None],
) -> Made:
    """This process must be in the task's namespace, and stays there. Raises StopError."""
    if (plan := task.containers) is None:
        raise StopError(
            Cause.LAUNCH_REFUSED,
            f"{task.node} cannot run containers; it needs runc, and an agent that is root",
        )
    if plan.edits.problem:
        raise StopError(Cause.LAUNCH_REFUSED, f"{task.node} {plan.edits.problem}")
    umask = os.umask(0o022)
    try:
        with contextlib.ExitStack() as held:
            image = images.fetch(wanted, plan, account, task.node, on_pull)
            os.makedirs(scratch.BUNDLES, 0o700, exist_ok=True)
            bundle = Path(tempfile.mkdtemp(dir=scratch.BUNDLES))
            root = _overlay(bundle, held.enter_context(mounts.closing(image.root)))
            folders = _folders(wanted, task, launch, account, root)
            trees = [held.enter_context(mounts.closing(_clone(each, account, task.node))) for each in folders]
            _furnish(root, folders, trees, account)
            namespace = runc.create(bundle, root, plan)
            with mounts.returning(), mounts.file_rights_of(account):
                mounts.enter(namespace)
                for folder, tree in zip(folders, trees, strict=True):
                    _attach(folder, tree)
    except OSError as error:
        raise StopError(
            Cause.LAUNCH_REFUSED, f"{task.node} could not make its container: {error.strerror}"
        ) from None
    finally:
        os.umask(umask)
    # Packages in the user's home are for the host's Python, and would hide the image's.
    ours = {"PATH": SYSTEM_PATH, "PYTHONUSERBASE": f"{task.scratch.tmpdir}/.local"}
    return Made(namespace, image, ours | image.env | plan.edits.env)


def _overlay(bundle: Path, lower: int) -> Path:
    root, upper, work = bundle / "root", Path(scratch.LAYERS, bundle.name), bundle / "work"
    for each in (root, upper, work):
        each.mkdir(parents=True)
    mounts.mount(
        "overlay", str(root), "overlay", f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work}"
    )
    return root


def _folders(
    wanted: Container, task: records.Task, launch: Launch, account: Account | None, root: Path
) -> list[Mount]:
    """List what the container sees of the host, with each folder before those in it."""
    assert task.containers is not None
    home = account.home if account else os.path.expanduser("~")
    with mounts.file_rights_of(account):
        with contextlib.suppress(OSError):  # The storage worker will say what is wrong.
            if launch.checkpoint_dir_named:
                os.umask(launch.umask)
                os.makedirs(launch.checkpoint_dir, exist_ok=True)
        os.umask(0o022)
        usual = [
            each
            for each in (home, launch.workdir, launch.checkpoint_dir)
            if os.path.isdir(each) and each != "/"
        ]
    # Many images keep programs in /root.
    if (
        home in usual
        and home != launch.workdir
        and any(not each.name.startswith(".") for each in root.glob(f"{home[1:] or '.'}/*"))
    ):
        usual.remove(home)
    # A job's default checkpoint directory comes and goes, so it must not be a mount point.
    own = [each for each in usual if not any(Path(other) in Path(each).parents for other in usual)]
    own += "/sys", scratch.SHARED_MEMORY, task.scratch.tmpdir, *task.containers.folders
    own += () if account else task.containers.own_folders
    by_target = {
        each.target.rstrip("/"): each
        for each in (*(Mount(each, each) for each in own), *map(Mount.of, wanted.mounts))
    }
    return [by_target[target] for target in sorted(by_target)]


def _clone(folder: Mount, account: Account | None, node: str) -> int:
    try:
        with mounts.file_rights_of(account):
            return mounts.clone(folder.source)
    except OSError as error:
        raise StopError(
            Cause.LAUNCH_FAILED, f"cannot mount {folder.source} on {node}: {error.strerror}; check --mount"
        ) from None


def _furnish(root: Path, folders: Sequence[Mount], trees: Sequence[int], account: Account | None) -> None:
    copies = {name: Path(name).read_bytes() for name in _COPIED if os.path.exists(name)}
    with mounts.returning():
        os.chroot(root)
        os.chdir("/")
        try:
            for name in ("/etc", "/proc", "/dev", "/tmp", "/var/tmp", runc.HOST):
                if not os.path.isdir(name):
                    os.makedirs(name)
                    os.chmod(name, 0o1777 if name.endswith("tmp") else 0o755)
            for name, content in copies.items():
                Path(name).unlink(missing_ok=True)
                Path(name).write_bytes(content)
            if account:
                _add_first(
                    "/etc/passwd",
                    f"{account.name}:x:{account.uid}:{account.gid}::{account.home}:/bin/sh",
                    account,
                )
                _add_first("/etc/group", f"{account.name}:x:{account.gid}:", account)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EIO):
                raise
            problem = f"{error.filename} in the image cannot be set up: {error.strerror}; check --image"
            raise StopError(Cause.LAUNCH_FAILED, problem) from None
        for folder, tree in zip(folders, trees, strict=True):
            with contextlib.suppress(OSError):  # Attaching it will then fail, and say so.
                _make_mount_point(folder.target, tree)


def _add_first(name: str, line: str, account: Account) -> None:
    """An image may have an account with the same number, and the first that matches is used."""
    old = b""
    with contextlib.suppress(OSError), mounts.file_rights_of(account):  # It may be a link to a private file.
        if os.path.isfile(name):
            with open(name, "rb") as file:
                old = file.read(ACCOUNTS_BYTES_MAX)
    Path(name).unlink(missing_ok=True)
    with open(name, "xb") as new:
        new.write(f"{line}\n".encode() + old)


def _make_mount_point(target: str, tree: int) -> None:
    is_folder = stat.S_ISDIR(os.fstat(tree).st_mode)
    os.makedirs(target if is_folder else os.path.dirname(target), exist_ok=True)
    if not os.path.exists(target):
        Path(target).touch()


def _attach(folder: Mount, tree: int) -> None:
    try:
        _make_mount_point(folder.target, tree)  # It may lie in a folder that has just been attached.
        mounts.attach(tree, folder.target, is_read_only=folder.is_read_only)
    except OSError as error:
        raise StopError(
            Cause.LAUNCH_FAILED,
            f"cannot mount at {folder.target} in the image: {error.strerror}; check --mount",
        ) from None
