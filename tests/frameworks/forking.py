"""Runs a script many times under the real adapters, paying for its framework's import only once.

This process imports the framework, and forks for each attempt that it is sent. It stands in for the
supervisor: it asks for a stop when the script prints a given step, and kills a script that has parked.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

gc.disable()  # Otherwise each attempt would look through the libraries, and copy all their pages.
for name in sys.argv[1:]:
    importlib.import_module(name)
importlib.import_module("torch._dynamo")
sys.modules["torch"].set_num_threads(1)
gc.freeze()
gc.enable()


class Asking:
    """The output, which asks for a stop while the script is still in the step."""

    def __init__(self, stop_at, crash_at):
        self._words, self._stop_at, self._crash_at = [], stop_at, crash_at

    def __getattr__(self, name):
        return getattr(sys.__stdout__, name)

    def write(self, text):
        self._words += text.split()
        sys.__stdout__.write(text)
        if self._words[-3:-1] == ["took", "step"] and text == "\n":
            steps = self._words.count("took")
            if steps == self._stop_at:
                Path("notices").write_text("save 1\nstop 1\n")
            if steps == self._crash_at:
                for thread in importlib.import_module("threading").enumerate()[1:]:
                    if not thread.daemon:
                        thread.join()
                sys.__stdout__.flush()
                os._exit(9)


def run_script(order):
    os.setsid()
    os.chdir(order["directory"])
    os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    os.environ.update(order["env"])
    importlib.import_module("tempfile").tempdir = None
    for name in ("_phalanx_job", "phalanx.job"):
        if agreement := sys.modules.get(f"{name}.agreement"):
            agreement.DECIDE_EVERY_S = 0  # It then decides at every step, however fast they are.
    if identity := sys.modules.get("_phalanx_job.adapters.identity"):
        for name in ("script", "arguments", "variables", "process", "_process"):
            getattr(identity, name).cache_clear()  # They have this server's values.
    if not order["adapters"]:
        del os.environ["PHALANX_JOB_ID"]
    sys.stdout, sys.argv = Asking(order["stop_at"], order["crash_at"]), order["argv"]
    try:
        with contextlib.suppress(SystemExit):
            runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)


for line in sys.stdin:
    order, (reading, writing) = json.loads(line), os.pipe()
    Path(order["directory"], "notices").write_text("")
    order["env"]["PHALANX_REPORTS"] = f"/proc/self/fd/{writing}"
    if not (pid := os.fork()):
        run_script(order)
    os.close(writing)
    reports = []
    with open(reading) as lines:
        for report in lines:
            reports.append(report.strip())
            if report.startswith("parked"):
                os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    print(json.dumps(reports), flush=True)
