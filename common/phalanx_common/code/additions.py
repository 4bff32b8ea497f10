"""The files that jobs turn out to use, beyond the snapshot that was taken when they were submitted."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from phalanx_common import atomic
from phalanx_common.code import places, selection
from phalanx_common.code.store import Copies, Store, own_folders, own_store, store_of
from phalanx_proto.protocol import Code


def add(code: Code, workdir: str, files: selection.Files) -> Copies:
    """Keep these files too, for every job of the snapshot's submission. Raises OSError."""
    store = own_store(workdir)
    digests = store.keep(workdir, files, forgets_others=False)
    store.write_manifest(digests, f"used/{code.taken_at}")
    return {name: store.object(digest) for name, digest in digests.items()}


def added(code: Code, workdir: str) -> Copies:
    """Return what has been added to a snapshot. Of two copies of a file, the earlier counts."""
    manifests, copies = [], Copies()
    for directory in {*own_folders(workdir), store_of(code, workdir).directory}:
        with contextlib.suppress(OSError):
            found = (directory / f"used/{code.taken_at}").glob("[!.]*.json")
            manifests += [(each.stat().st_mtime_ns, each, directory) for each in found]
    for _, manifest, directory in sorted(manifests, reverse=True):
        with contextlib.suppress(OSError, ValueError):
            copies |= Store(directory).copies_in(str(manifest))
    return copies


def remember(workdir: str, names: Iterable[str]) -> None:
    """Have later submissions keep these files, and a module's whole folder. Raises OSError."""
    paths = (Path(workdir, name) for name in names)
    known = remembered(workdir)
    wanted = dict.fromkeys([*(each.parent if each.suffix == ".py" else each for each in paths), *known])
    wanted.pop(Path(workdir), None)
    tops = [each for each in wanted if wanted.keys().isdisjoint(each.parents)]
    if set(tops) != set(known):
        (folder := own_store(workdir).directory / "used").mkdir(exist_ok=True)
        with atomic.replacing(folder / "places.json") as file:
            file.write(json.dumps(list(map(str, tops[: places.PLACES_MAX]))).encode())


def remembered(workdir: str) -> list[Path]:
    for directory in own_folders(workdir):
        with contextlib.suppress(OSError, ValueError, TypeError):
            return list(map(Path, json.loads((directory / "used/places.json").read_bytes())))
    return []
