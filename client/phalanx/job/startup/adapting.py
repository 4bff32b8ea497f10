"""Installs an adapter when its framework is imported."""

import os
import sys

from . import history, pipes

_ADAPTERS = {
    "transformers.trainer": "trainer",
    "transformers.training_args": "launchers",
    "accelerate.commands.launch": "launchers",
    "accelerate.accelerator": "accelerate",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "jax.distributed": "jax",
    "orbax.checkpoint.checkpoint_manager": "jax",
}
_RUN_AS_MAIN = "accelerate.commands.launch"

_waiting: "list[tuple[str, object]] | None" = None


def put_off() -> None:
    """A warm parent leaves the adapters to its forks."""
    global _waiting
    _waiting = []


def catch_up() -> None:
    global _waiting
    waiting, _waiting = _waiting or [], None
    for name, module in waiting:
        _install(name, module)


class Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        history.note_import(name)
        if name not in _ADAPTERS:
            return None
        for finder in sys.meta_path:
            find = getattr(finder, "find_spec", None)
            spec = find(name, path, target) if find and not isinstance(finder, Finder) else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self.__dict__.get("_loader"), name)

    def get_code(self, name: str) -> object:
        """`python -m` calls this, and would run a copy of the module that no adapter has seen."""
        if name == _RUN_AS_MAIN:
            return compile("from " + name + " import main; main()", name, "exec")
        return self._loader.get_code(name)  # type: ignore[attr-defined]

    def exec_module(self, module: object) -> None:
        name = vars(module)["__name__"]
        if name != _RUN_AS_MAIN:  # After a warm start, `python -m` finds that one loaded already.
            vars(module)["__loader__"] = vars(module)["__spec__"].loader = self._loader
        self._loader.exec_module(module)  # type: ignore[attr-defined]
        if _waiting is None:
            _install(name, module)
        else:
            _waiting.append((name, module))


def _install(name: str, module: object) -> None:
    try:
        __import__("_phalanx_job.adapters." + _ADAPTERS[name], fromlist=["install"]).install(module)
    except Exception as error:
        _warn("its adapter for " + name + " could not be installed: " + repr(error))


def _warn(text: str) -> None:
    sys.stderr.write("phalanx: " + text + "\n")
    line = b"warning " + " ".join(text.split()).encode("ascii", "replace")[:1000] + b"\n"
    pipes.send(os.environ.get("PHALANX_REPORTS", ""), line)
