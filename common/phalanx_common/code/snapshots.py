"""Takes a snapshot of a job's code, and compares snapshots."""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from phalanx_common.code import additions, git, places, selection
from phalanx_common.code.store import Store, digest_of, own_store, read_manifest
from phalanx_common.errors import InputError
from phalanx_proto.protocol import Code


def take(invocation: places.Invocation, *, like: Code | None = None) -> Code | None:
    """Keep the code as it is now, with whatever the older snapshot that it is `like` had outside.

    Returns None if there is none and none can turn up, or if only the nodes have the directory.
    """
    workdir, taken_at = invocation.workdir, time.time()
    if not os.path.isdir(workdir):
        return None
    found = places.find(invocation)
    files, more = selection.files_in(found), _still_outside(like) if like else {}
    if files or found.runs_python:
        more |= selection.files_at(found, additions.remembered(workdir))
    if not files and not more:
        return Code("", sources_digest({}), taken_at=taken_at) if found.runs_python else None
    status = git.ask_status(workdir) if found.is_in_repository else None
    try:
        store = own_store(workdir)
        digests = store.keep(workdir, files | more)
        manifest = store.write_manifest(digests)
    except OSError as error:
        raise InputError(
            f"cannot keep a copy of the code in {workdir}: {error.strerror}; make room, or add --live-code "
            "to run the files as they are at each start"
        ) from None
    finally:
        commit, is_dirty = git.commit_in(status) if status else ("", False)
    sources = sources_digest({name: digest for name, digest in digests.items() if name in files})
    own_job = re.fullmatch(r"[0-9]{1,18}", os.environ.get("PHALANX_JOB_ID", ""))
    return Code(str(manifest), sources, commit, is_dirty, taken_at, int(own_job[0]) if own_job else 0)


def submitted_ns(code: Code) -> int:
    """Return the time of the submission by the storage's clock, if that can be had."""
    with contextlib.suppress(OSError):
        return os.stat(code.manifest).st_mtime_ns
    return int(code.taken_at * 1e9)


def sources_digest(digests: Mapping[str, str]) -> str:
    return digest_of(ascii(sorted(each for each in digests.items() if selection.is_source(each[0]))).encode())


def is_same_code(old_manifest: str, new_manifest: str) -> bool:
    """Whether no file has been edited between two snapshots. New files and jobs' outputs do not count."""
    if not (old_manifest and new_manifest) or Path(old_manifest).name == Path(new_manifest).name:
        return True
    try:
        old, new, store = read_manifest(old_manifest), read_manifest(new_manifest), Store.of(old_manifest)
        since_ns = os.stat(old_manifest).st_mtime_ns
    except (OSError, ValueError):
        return False
    edited = [name for name in old if new.get(name, old[name]) != old[name]]
    return all(store.written_since(name, since_ns) for name in edited)


def _still_outside(code: Code) -> selection.Files:
    files = {}
    with contextlib.suppress(OSError, ValueError):
        for name in filter(os.path.isabs, read_manifest(code.manifest)):
            with contextlib.suppress(OSError):
                files[name] = os.stat(name)
    return files
