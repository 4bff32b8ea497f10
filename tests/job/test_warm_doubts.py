"""A warm parent gives way to a cold start whenever its fork could differ from one."""

import json
import os
import subprocess
import sys

import pytest

PARENT = """
import json, os, sys
from phalanx.job.warm.preloading import Preloader, StopError
steps, changes, touches = json.loads(sys.argv[1])
preloader, start = Preloader(None), dict(os.environ)
try:
    preloader.follow(steps)
except StopError:
    print("left to the fork")
else:
    for path in touches:
        os.utime(path, ns=(1, 1))
    print(preloader.doubt() or preloader.difference(start | changes) or "warm")
"""


@pytest.mark.parametrize(
    ("source", "changes", "verdict"),
    [
        ("import os", {"RANK": "3", "MASTER_PORT": "1"}, "warm"),
        ("import os; os.getenv('RANK')", {"RANK": "3"}, "library reads RANK as it is imported, and that"),
        ("import os; dict(os.environ)['RANK']", {"RANK": "3"}, "library reads RANK"),
        ("import os", {"OMP_NUM_THREADS": "7"}, "OMP_NUM_THREADS has changed"),
        ("import random; random.random()", {}, "left to the fork"),
        ("raise RuntimeError", {}, "left to the fork"),
        (
            "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
            {},
            "starts a thread",
        ),
    ],
)
def test_an_import_that_depends_on_its_process_is_not_shared(tmp_path, source, changes, verdict):
    assert verdict in judge(tmp_path / "site-packages", source, changes)


def test_fsspec_may_look_through_the_variables_for_its_own(tmp_path):
    pytest.importorskip("fsspec")

    assert judge(tmp_path / "site-packages", "import fsspec", {"RANK": "3"}) == "warm"


def test_the_jobs_own_code_is_never_loaded_ahead(tmp_path):
    assert judge(tmp_path / "project", "", {}) == "left to the fork"


def test_a_library_that_has_been_upgraded_means_a_cold_start(tmp_path):
    assert judge(tmp_path / "site-packages", "", {}, is_touched=True).endswith("library.py has changed")


def test_a_library_that_reads_what_the_script_computes_is_left_to_the_fork(tmp_path):
    verdict = judge(tmp_path / "site-packages", "import os; os.getenv('SEED')", {}, before=[["SEED", "5"]])

    assert verdict == "left to the fork"


def test_each_fork_draws_its_own_random_numbers():
    pytest.importorskip("numpy")
    script = """
import os, numpy.random
from phalanx.job.warm.preloading import Preloader
preloader = Preloader(None)
for _ in range(2):
    if not os.fork():
        preloader.become(dict(os.environ))
        print(numpy.random.random(), flush=True)
        os._exit(0)
    os.wait()
"""
    assert len(set(subprocess.check_output([sys.executable, "-c", script]).split())) == 2


def judge(folder, source, changes, before=(), is_touched=False):
    folder.mkdir()
    (path := folder / "library.py").write_text(source)
    orders = json.dumps([[*before, ["library", str(path), "import"]], changes, [str(path)] * is_touched])
    script = f"import sys; sys.path.append({str(folder)!r})\n{PARENT}"
    return subprocess.check_output(
        [sys.executable, "-Bc", script, orders], text=True, env=os.environ | {"RANK": "0"}
    ).strip()
