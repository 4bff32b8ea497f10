"""File operations that hold up under crashes, and under other hosts doing the same at once."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TRASH = "trash"

_NOT_EMPTY = (errno.ENOTEMPTY, errno.EEXIST)  # POSIX allows either.


def publish(prepared: Path, target: Path) -> bool:
    """Give a directory that is not empty its final name, or return False if that name is taken."""
    try:
        prepared.rename(target)
    except OSError as error:
        if error.errno in _NOT_EMPTY:
            return False
        raise
    return True


def write_synced(path: Path, text: str) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems have no such call.
            raise
    finally:
        os.close(descriptor)


def names_in(directory: Path) -> list[str]:
    """List a directory that may be missing. An NFS client revalidates a listing, but may not a `stat`."""
    with unless_gone():
        return os.listdir(directory)
    return []


def discard(path: Path, *, through: Path) -> None:
    """Make a directory vanish in one step, by moving it into `through`, and then delete what can be."""
    with unless_gone():
        delete(path.rename(through / unique_name(TRASH)))


def remove_if_empty(directory: Path) -> None:
    try:
        with unless_gone():
            directory.rmdir()
    except OSError as error:
        if error.errno not in _NOT_EMPTY:
            raise


def delete(directory: Path) -> None:
    import shutil  # Loads three compression libraries, which a starting rank should not wait for.

    shutil.rmtree(directory, ignore_errors=True)


def unique_name(prefix: str) -> str:
    return f"{prefix}-{os.urandom(8).hex()}"


@contextmanager
def unless_gone() -> Iterator[None]:
    """Abandon the block if something that it touches is not there, or no longer."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            yield
    except OSError as error:
        if error.errno != errno.ESTALE:  # How NFS says that another host has deleted it.
            raise
