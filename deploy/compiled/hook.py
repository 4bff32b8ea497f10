"""This hook of Hatch's compiles the scheduler's core with mypyc, when `HATCH_BUILD_HOOKS_ENABLE=1` is set.

It works on a copy, so the checkout is never changed, and an editable install stays plain.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileTheCore(BuildHookInterface):
    _copy: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root = Path(self.root)
        copy = self._copy = Path(tempfile.mkdtemp(prefix="phalanx-build-"))
        for package in map(Path, self.build_config.packages):
            shutil.copytree(root / package, copy / package.name, ignore=shutil.ignore_patterns("__pycache__"))
        if subprocess.run([sys.executable, root / "deploy/compiled/extensions.py"], cwd=copy).returncode:
            shutil.rmtree(copy)
            raise SystemExit(
                "The core could not be compiled. That takes a C compiler and Python's headers; "
                "without HATCH_BUILD_HOOKS_ENABLE, the install needs neither."
            )
        # The rewritten sources replace the originals, since a traceback has their line numbers.
        for pattern in ("*.so", "phalanx_scheduler/**/*.so", "phalanx_scheduler/**/*.py"):
            for path in copy.glob(pattern):
                build_data["force_include"][str(path)] = str(path.relative_to(copy))
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._copy:
            shutil.rmtree(self._copy)
