"""A task's scratch space, which holds its TMPDIR. It is a file system of its own, so its size is a hard cap.

It lies in a sparse file with no name, and is mounted only in the task's namespace. So the kernel frees it
with the task's last process, however that ends. A new one is copied from a template, which is quicker than
mke2fs.
"""

import errno
import fcntl
import os
import shutil
import stat
import struct
import subprocess
import tempfile
from pathlib import Path

import msgspec

from phalanx_agent.supervisor import mounts
from phalanx_agent.supervisor.accounts import Account
from phalanx_agent.supervisor.plans import Scratch
from phalanx_common import atomic

ROOT = "/run/phalanx-tmp"
BUNDLES = f"{ROOT}/containers"  # Only root may enter this.
LAYERS = f"{BUNDLES}/layers"  # Each container's writable layer is in here.
SHARED_MEMORY = "/dev/shm"

_BLOCK_BYTES = 4096
_LOOP_GET_FREE, _LOOP_CONFIGURE, _AUTOCLEAR_DIRECT = 0x4C82, 0x4C0A, 4 | 16
_LOOP_CONFIG = struct.Struct("=II52xI240x")  # The file, the block size and the flags of struct loop_config.
# Nothing here outlives a crash, so there is no journal and no spare superblock.
_FEATURES = "^has_journal,^resize_inode,^metadata_csum,^64bit,sparse_super2,uninit_bg"
_MKFS = (
    "-q",
    "-F",
    "-t",
    "ext4",
    "-b",
    str(_BLOCK_BYTES),
    "-m",
    "0",
    "-i",
    "16384",
    "-G",
    "4096",
    "-O",
    _FEATURES,
)
_MKFS_EXTENDED = "num_backup_sb=0,nodiscard,lazy_itable_init=1"
_Pieces = list[tuple[int, bytes]]


def mount(plan: Scratch, account: Account | None, memory_bytes: int) -> None:
    """This process must have a mount namespace of its own. Raises OSError."""
    os.makedirs(ROOT, 0o755, exist_ok=True)
    with tempfile.TemporaryFile(dir=plan.disk) as file:
        file.truncate(plan.size_bytes)
        for offset, data in _template(plan):
            os.pwrite(file.fileno(), data, offset)
        _mount_loop(file.fileno())
    os.mkdir(plan.tmpdir, 0o700)
    if account:
        os.chown(plan.tmpdir, account.uid, account.gid)
    for folder in plan.covers:  # Its pages count towards the job's memory.
        mounts.mount("shm", folder, "tmpfs", f"mode=1777,size={memory_bytes or '50%'}")


def make_plain(plan: Scratch) -> None:
    """Make a TMPDIR with no cap, as the job's account, on a node that cannot mount one. Raises OSError."""
    if plan.tmpdir and not plan.size_bytes:
        Path(plan.tmpdir).mkdir(0o700, exist_ok=True)
        if not stat.S_ISDIR((status := os.lstat(plan.tmpdir)).st_mode) or status.st_uid != os.geteuid():
            raise FileExistsError(errno.EEXIST, "another account has made its TMPDIR")


def remove_plain(plan: Scratch) -> None:
    if plan.tmpdir and not plan.size_bytes:
        shutil.rmtree(plan.tmpdir, ignore_errors=True)


def _mount_loop(backing: int) -> None:
    with mounts.closing(os.open("/dev/loop-control", os.O_RDWR)) as control:
        while True:
            path = f"/dev/loop{fcntl.ioctl(control, _LOOP_GET_FREE)}"
            with mounts.closing(os.open(path, os.O_RDWR)) as device:
                try:
                    fcntl.ioctl(
                        device, _LOOP_CONFIGURE, _LOOP_CONFIG.pack(backing, _BLOCK_BYTES, _AUTOCLEAR_DIRECT)
                    )
                except OSError as error:
                    if error.errno == errno.EBUSY:  # Another task was quicker.
                        continue
                    raise
                mounts.mount(
                    path, ROOT, "ext4", "noinit_itable,nobarrier,noblock_validity,no_prefetch_block_bitmaps"
                )
                return


def _template(plan: Scratch) -> _Pieces:
    """Return the parts of an empty file system of this size that are not holes."""
    path = Path(plan.templates, str(plan.size_bytes))
    if not path.exists():
        path.parent.mkdir(0o700, exist_ok=True)
        with atomic.replacing(path, sync=True) as file:
            file.write(msgspec.msgpack.encode(_format(plan)))
    return msgspec.msgpack.decode(path.read_bytes(), type=_Pieces)


def _format(plan: Scratch) -> _Pieces:
    if not (program := shutil.which("mke2fs", path=f"{os.defpath}:/usr/sbin:/sbin")):
        raise FileNotFoundError(errno.ENOENT, "mke2fs, of e2fsprogs, is not installed")
    with tempfile.TemporaryFile(dir=plan.disk) as file:
        file.truncate(plan.size_bytes)
        image, pieces, end = file.fileno(), list[tuple[int, bytes]](), 0
        command = [program, *_MKFS, "-E", _MKFS_EXTENDED, f"/proc/self/fd/{image}"]
        if (made := subprocess.run(command, capture_output=True, text=True, pass_fds=[image])).returncode:
            raise OSError(0, f"mke2fs failed: {made.stderr.strip()[-100:]!a}")
        while True:
            try:
                start = os.lseek(image, end, os.SEEK_DATA)
            except OSError:  # Only a hole is left.
                return pieces
            if (end := os.lseek(image, start, os.SEEK_HOLE)) - start == plan.size_bytes:
                raise OSError(0, f"the file system of {plan.disk} has no sparse files")
            pieces.append((start, os.pread(image, end - start, start)))
