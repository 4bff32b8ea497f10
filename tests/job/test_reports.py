import os
import re
import subprocess
import sys

import pytest

from tests.job.harness import together


def test_a_rank_tells_its_story(job):
    job.ranks()[0](
        "resume(); job.report_step(1, compute_s=0.25); job.should_save(1); save(1); job.finished()"
    )
    assert [re.sub(r"blocked_s=[\d.]+", "blocked_s=X", line) for line in job.reports()] == [
        "resumed 0",
        "step 1 rank=0 compute_s=0.250000",
        "listening",
        "saving 1 rank=0",
        f"saved 1 request=0 path={job.directory}/step-00000001",
        "unblocked 1 blocked_s=X rank=0",
        "finished",
    ]


def test_a_step_carries_the_times_that_it_is_given(job):
    (rank,) = job.ranks()
    rank("job.report_step(1); job.report_step(2, input_s=0); job.report_step(3, compute_s=2, input_s=0.5)")
    assert job.reports() == [
        "step 1 rank=0",
        "step 2 rank=0 input_s=0.000000",
        "step 3 rank=0 compute_s=2.000000 input_s=0.500000",
    ]


def test_a_flood_of_steps_that_nobody_reads_neither_blocks_nor_crowds_out_a_save(job):
    (rank,) = job.ranks()
    rank("for step in range(20_000): job.report_step(step)")
    rank("save(20_000); job.finished()")
    assert [line.split()[0] for line in job.reports()[-4:]] == ["saving", "saved", "unblocked", "finished"]


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, str], ids=["no reader", "not a FIFO", "missing"])
def test_training_goes_on_with_nobody_listening(job, make):
    make(job.home / "elsewhere")
    (rank,) = job.ranks(PHALANX_REPORTS=job.home / "elsewhere")
    rank("for step in range(10_000): job.report_step(step); job.finished()")
    assert rank.exit() == (0, "")


def test_a_path_that_would_break_the_line_is_left_out(job):
    job.ranks(PHALANX_CHECKPOINT_DIR=job.home / "two\nlines")[0]("save(1)")
    assert job.reports("saved") == ["saved 1 request=0"]


def test_outside_phalanx_there_are_only_checkpoints(job):
    ranks = job.ranks(2, attempt=None, PHALANX_CHECKPOINT_DIR=None)
    due = together(ranks, "[step for step in range(2500) if job.should_save(step)]")
    assert due == [[1000, 2000]] * 2
    together(ranks, "job.report_step(1); save(1, 'plain'); job.finished()")
    assert ranks[0]("resume()") == (1, ["plain", "plain"])
    assert ranks[0]("job.should_stop() or 'socket' in sys.modules") is False
    assert os.listdir(job.home / "phalanx-checkpoints/.phalanx") == ["staging"]


def test_the_import_loads_nothing_slow_and_nothing_foreign():
    script = "import sys; old = set(sys.modules); import phalanx.job; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    packages = {name.partition(".")[0] for name in loaded}
    assert packages - sys.stdlib_module_names == {"phalanx"}
    assert not packages & {"dataclasses", "hashlib", "inspect", "logging", "shutil", "socket", "subprocess"}
