import os

from phalanx_agent.supervisor import records
from phalanx_agent.tasks.retention import prune

MIB = 1 << 20


def task(tasks_dir, name, *, at, log_bytes=0, forgotten=True):
    (tasks_dir / name / records.LOGS).mkdir(parents=True)
    (tasks_dir / name / records.LOGS / "rank-0-0.log").write_bytes(bytes(log_bytes))
    if not forgotten:
        (tasks_dir / name / records.TASK).touch()
    os.utime(tasks_dir / name, (at, at))


def test_tasks_go_once_they_are_old_unless_the_scheduler_still_knows_them(tmp_path):
    task(tmp_path, "1.1", at=100)
    task(tmp_path, "2.1", at=100, forgotten=False)
    task(tmp_path, "3.1", at=300)

    prune(tmp_path, before=200, limit_bytes=MIB)

    assert sorted(os.listdir(tmp_path)) == ["2.1", "3.1"]


def test_the_oldest_go_first_when_the_logs_are_too_large(tmp_path):
    for name, at in (("1.1", 300), ("2.1", 100), ("3.1", 200)):
        task(tmp_path, name, at=at, log_bytes=MIB)
    task(tmp_path, "4.1", at=50, log_bytes=3 * MIB, forgotten=False)

    prune(tmp_path, before=0, limit_bytes=3 * MIB)

    assert sorted(os.listdir(tmp_path)) == ["1.1", "3.1", "4.1"]


def test_even_tasks_that_printed_nothing_are_bounded_in_number(tmp_path):
    for number in range(100):
        task(tmp_path, f"{number}.1", at=number + 1)

    prune(tmp_path, before=0, limit_bytes=MIB)

    assert "99.1" in os.listdir(tmp_path)
    assert len(os.listdir(tmp_path)) < 50
