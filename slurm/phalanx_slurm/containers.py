"""Reads an image and its mounts as a user types them, in a flag of `phalanx submit` or of Slurm's Pyxis."""

import os
from collections.abc import Iterable, Mapping

from phalanx_common import images
from phalanx_common.errors import InputError


def image(text: str) -> str:
    """A path becomes absolute, and a reference gets its registry."""
    kind, colon, path = text.partition(":")
    if f"{kind.lower()}{colon}" in (images.ARCHIVE, "docker-archive:"):
        return images.ARCHIVE + _absolute(path)
    if (
        text.startswith(("/", ".", "~"))
        or ("/" in text and os.path.exists(text))
        or os.path.isdir(f"{text}/etc")
    ):
        return images.ARCHIVE * os.path.isfile(path := _absolute(text)) + path
    return text and images.in_full(text)


def mounts(lists: Iterable[str]) -> tuple[str, ...]:
    """Each list has commas between its mounts. A source with no target is mounted in its own place."""
    found = []
    for text in filter(None, (each.strip() for items in lists for each in items.split(","))):
        source, *rest = text.split(":")
        flag = rest.pop().lower() if rest and rest[-1].lower() in ("ro", "rw") else ""
        mount = ":".join([_absolute(source), *(rest or [_absolute(source)])])
        found.append(f"{mount}:ro" if flag == "ro" else mount)
    return tuple(dict.fromkeys(found))


def from_options(options: Mapping[str, str]) -> tuple[str, tuple[str, ...]]:
    named, extra = image(options.get("container-image", "")), mounts([options.get("container-mounts", "")])
    if "container-image" in options and (problem := images.image_problem(named)):
        raise InputError(f"--container-image {problem}")
    if extra and not named:
        raise InputError("--container-mounts needs --container-image")
    if problem := images.mounts_problem(extra):
        raise InputError(f"--container-mounts {problem}")
    return named, extra


def _absolute(path: str) -> str:
    return path and os.path.abspath(os.path.expanduser(path))
