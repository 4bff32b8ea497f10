"""Starts a warm parent for each of a job's recipes. This runs in the agent's Python, as the job's account."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from .. import fence
from . import recipes

PARENTS_MAX = 3
POLL_S = 0.5


def serve(checkpoint_dir: Path, name: str, own_env: dict[str, str]) -> NoReturn:
    """The parents share this process's input, and exit when that ends."""
    started: dict[Path, subprocess.Popen[bytes]] = {}
    while True:
        with suppress(OSError, ValueError, KeyError):
            for path in sorted(
                set((checkpoint_dir / fence.PRIVATE / recipes.FOLDER).glob("*.json")) - started.keys()
            ):
                # The checkpoint directory may be a group's, and a recipe names a program to run.
                with open(path, "rb") as file:
                    if len(started) < PARENTS_MAX and os.fstat(file.fileno()).st_uid == os.getuid():
                        started[path] = _start(json.load(file), path, name, own_env)
        time.sleep(POLL_S)


def _start(
    recipe: dict[str, object], path: Path, name: str, own_env: dict[str, str]
) -> "subprocess.Popen[bytes]":
    recorded, secrets, command = recipe["env"], recipe["secrets"], recipe["command"]
    assert isinstance(recorded, dict) and isinstance(secrets, list) and isinstance(command, list)
    env = {key: value for key, value in recorded.items() if not key.startswith("PHALANX_")}
    env |= {key: own_env[key] for key in (*secrets, "PHALANX_JOB_ID") if key in own_env}
    if env.get("TMPDIR", "") == recorded.get("PHALANX_TMPDIR"):  # Its name may differ from node to node.
        env["TMPDIR"] = own_env["TMPDIR"]
    ours = own_env["PYTHONPATH"].split(os.pathsep)[0]  # Each node has its own copy of the adapters.
    folders = env.get("PYTHONPATH", "").split(os.pathsep)
    env["PYTHONPATH"] = os.pathsep.join(
        ours if Path(each).name.startswith("adapters-") else each for each in folders
    )
    env[recipes.PARENT_VARIABLE] = json.dumps({"recipe": str(path), "name": name})
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        command, cwd=str(recipe["workdir"]), env=env, stdout=quiet, stderr=quiet, start_new_session=True
    )
