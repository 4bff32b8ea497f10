"""Repeats a recipe's imports in a warm parent, and watches for what would make a fork differ."""

import ast
import importlib
import os
import random
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from . import recipes, recording

FORK_TEST_S = 20.0
# Native libraries read these as they load, where we cannot see it.
_NATIVE = re.compile(
    r"(G?OMP|MKL|KMP|OPENBLAS|NUMEXPR|ONEDNN|DNNL|ATEN|PYTORCH|TORCH|XLA|TF|LD|CUDA(?!_VISIBLE))_.*"
)
_RANK_ZERO = ("lightning.fabric.utilities.rank_zero", "lightning_fabric.utilities.rank_zero")
# These read a rank's variables only to label their logs or errors, or have them put right after the fork.
# fsspec, which `datasets` imports, reads them all to find its own.
_HARMLESS_READERS = (*_RANK_ZERO, "torch._logging._internal", "fsspec.config")


class StopError(Exception):
    """The import at this step of the recipe must be left to the fork, with all that follow."""


class Preloader:
    def __init__(self, limit: int | None) -> None:
        self.done, self._limit = 0, limit
        self._start_env = {
            name: value for name, value in os.environ.items() if name != recipes.PARENT_VARIABLE
        }
        self._set_by_us: set[str] = set()  # The script sets these again by itself.
        self._unknown: set[str] = set()  # The script has changed these, to what may differ each time.
        self._readers: dict[str, str] = {}
        self._has_read_unknown = False
        self._files: dict[str, int] = {}
        self._constants = _constant_variables()
        self._set("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # The other check would spoil CUDA for every fork.

    def follow(self, steps: list[list[Any]]) -> None:
        """Take the steps that are new. Raises StopError."""
        expected = {step[0]: step[1] for step in steps if len(step) == 3}
        environ_type = type(os.environ)
        get, path = environ_type.__getitem__, sys.path[:]
        environ_type.__getitem__ = lambda env, name: get(env, self._note_read(name))  # type: ignore[method-assign]
        sys.path.insert(
            0,
            folder := os.getcwd() if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0])),
        )
        try:
            while self.done < len(steps[: self._limit]):
                if len(step := steps[self.done]) == 2:
                    self._change(*step)
                elif step[0] not in sys.modules:
                    self._import(step[0], expected)
                self.done += 1
        finally:
            environ_type.__getitem__ = get  # type: ignore[method-assign]
            if sys.path.count(folder) > path.count(folder):
                sys.path.remove(folder)
        files = filter(None, map(recording.file_of, list(sys.modules)))
        self._files = {
            each: _changed_at(each)
            for each in (*files, *filter(recording.is_installed, (f"{each}/" for each in sys.path)))
        } | self._files

    def doubt(self) -> str:
        """Say why no fork of this process can be trusted, if none can."""
        if sum(each.is_alive() for each in threading.enumerate()) > 1:
            return "an import starts a thread"
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if (
                    "nvidia-uvm" in (target := os.readlink(f"/proc/self/fd/{descriptor}"))
                    or target == "/dev/kfd"
                ):
                    return "an import starts to use the GPUs"
        return "" if _fork_works() else "a fork of its imports cannot compute"

    def difference(self, env: dict[str, str]) -> str:
        """Say why a process with these variables must start cold, if it must."""
        for name in sorted({name for name, _ in env.items() ^ self._start_env.items()} - self._set_by_us):
            if name in self._readers:
                return f"{self._readers[name]} reads {name} as it is imported, and that has changed"
            if not recipes.OF_AN_ATTEMPT.fullmatch(name) and name != "PATH":
                return f"{name} has changed"
        changed = (path for path, at in self._files.items() if _changed_at(path) != at)
        return next((f"{path} has changed" for path in changed), "")

    def become(self, env: dict[str, str]) -> None:
        """In a fork, take over the stub's variables, and draw anew whatever a cold start would have."""
        by_imports = {
            name: value
            for name, value in os.environ.items() - self._start_env.items()
            if name not in self._set_by_us
        }
        os.environ.clear()
        os.environ.update(env | by_imports)
        os.environ.pop(recipes.PARENT_VARIABLE, None)
        importlib.invalidate_caches()
        if tempfile := sys.modules.get("tempfile"):  # TMPDIR may not have been there when an import looked.
            vars(tempfile)["tempdir"] = None
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        for module in filter(None, map(sys.modules.get, _RANK_ZERO)):
            module.rank_zero_only.rank = module._get_rank() or 0

    def _set(self, name: str, value: str) -> None:
        self._set_by_us.add(name)
        os.environ[name] = value

    def _change(self, name: str, value: str | None) -> None:
        if os.environ._data.get(os.fsencode(name)) == (value if value is None else os.fsencode(value)):  # type: ignore[attr-defined]
            return  # An import has done that here too.
        if value is not None and self._constants.get(name) == value:
            self._set(name, value)
        elif _NATIVE.fullmatch(name):
            self._limit = self.done
        else:
            self._unknown.add(name)

    def _import(self, name: str, expected: dict[str, str]) -> None:
        before, draws = set(sys.modules), _generator_states()
        try:
            importlib.import_module(name)
        except BaseException:
            raise StopError from None
        loaded = {each: recording.file_of(each) for each in sys.modules.keys() - before}
        is_another = any(
            path and (expected.get(each, path) != path or not _may_preload(path))
            for each, path in loaded.items()
        )
        has_drawn = any(state != _generator_states()[kind] for kind, state in draws.items())
        if is_another or has_drawn or self._has_read_unknown:
            raise StopError

    def _note_read(self, name: str) -> str:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in (
            "os",
            "collections.abc",
            "_collections_abc",
        ):
            if frame.f_code.co_name in ("__iter__", "copy", "update", "__or__"):
                return name  # To copy them all is not to use this one.
            frame = frame.f_back
        if (
            reader := frame.f_globals.get("__name__", "")
        ) not in _HARMLESS_READERS and "phalanx" not in reader:
            self._readers.setdefault(name, reader)
            self._has_read_unknown |= name in self._unknown
        return name


def _may_preload(path: str) -> bool:
    return recording.is_installed(path) or not os.path.isfile(path)


def _generator_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, position, *_ = numpy_random.get_state()
        states["numpy"] = key.tobytes(), position
    if torch := sys.modules.get("torch"):
        states["torch"] = bytes(torch.get_rng_state()[:64].tolist())
    return states


def _constant_variables() -> dict[str, str]:
    """Find the script's top-level `os.environ["NAME"] = "value"` lines, and those with `setdefault`."""
    found = {}
    with suppress(OSError, SyntaxError, ValueError), open(sys.argv[0], "rb") as script:
        for statement in ast.parse(script.read()).body:
            pattern = r"os\.environ(?:\['(\w+)'\] = |\.setdefault\('(\w+)', )'([^'\\]*)'\)?"
            if isinstance(statement, ast.Assign | ast.Expr) and (
                line := re.fullmatch(pattern, ast.unparse(statement))
            ):
                found[line[1] or line[2]] = line[3]
    return found


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _fork_works() -> bool:
    """A fork hangs in its first parallel operation if its parent has ever run one."""
    if (torch := sys.modules.get("torch")) is None:
        return True
    if not (pid := os.fork()):
        try:
            os._exit(int(torch.ones(1 << 20).sum() != 1 << 20))
        finally:
            os._exit(1)
    deadline_s = time.monotonic() + FORK_TEST_S
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline_s:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    return ended[1] == 0
