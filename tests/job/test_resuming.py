import json

import pytest

from phalanx.job import frameworks
from tests.job.harness import RankError, together

MANIFEST = "phalanx-checkpoint.json"

COUNT_READS = """
reads = []
def checksum(*arguments, checksum=job.layout.checksum):
    reads.append(arguments)
    return checksum(*arguments)
job.layout.checksum = checksum
"""

FAIL_READS = """
def checksum(*arguments, checksum=job.layout.checksum):
    if failures and failures.pop():
        raise OSError(5, "Input/output error")
    return checksum(*arguments)
job.layout.checksum = checksum
"""


@pytest.fixture
def newest(job):
    """Two ranks have saved steps 1 and 2."""
    together(job.ranks(2), "save(1, 'one'); save(2, 'two')")
    return job.directory / "step-00000002"


def test_a_first_attempt_finds_nothing_and_makes_nothing(job):
    assert job.ranks()[0]("resume()") is None
    assert job.reports() == ["resumed 0"]
    assert not job.directory.exists()


def test_one_rank_can_ask_alone_and_at_another_world_size(job, newest):
    rank = job.ranks(3, attempt=2)[2]
    assert rank("resume()") == (2, ["two", "two"])
    assert job.reports("resumed") == ["resumed 2"]
    with pytest.raises(RankError, match="was saved by 2 ranks, and has no rank 2"):
        rank("job.latest().folder(2)")


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("rank-1/state", "tw0", "rank-1/state fails its checksum"),
        ("rank-1/state", "t", "rank-1/state has 1 bytes instead of 3"),
        ("rank-0/state", None, "rank-0/state is missing"),
        (MANIFEST, '{"form', f"{MANIFEST} cannot be parsed"),
        (MANIFEST, None, f"{MANIFEST} is missing"),
    ],
)
def test_all_ranks_fall_back_past_damage_and_one_says_so(job, newest, name, text, complaint):
    (newest / name).unlink()
    if text:
        (newest / name).write_text(text)
    ranks = job.ranks(2, attempt=2)
    assert together(ranks, "resume()") == [(1, ["one", "one"])] * 2
    assert "".join(rank.exit()[1] for rank in ranks).count(complaint) == 1
    assert job.published() == ["damaged-step-00000002", "step-00000001"]
    assert [found.step for found in frameworks.complete_checkpoints(job.directory)] == [1]


def test_a_step_that_was_damaged_can_be_saved_and_resumed_again(job, newest):
    (newest / "rank-0/state").write_text("???")
    ranks = job.ranks(2, attempt=2)
    together(ranks, "resume()")
    together(ranks, "save(2, 'again')")
    assert together(ranks, "resume()") == [(2, ["again", "again"])] * 2


def test_a_rank_does_not_read_what_another_has_checked(job, newest):
    first, second = ranks = job.ranks(2, attempt=2)
    together(ranks, COUNT_READS)
    first("resume()")
    second("resume()")
    assert together(ranks, "len(reads)") == [2, 0]


def test_ranks_share_the_blocks_of_one_large_file(job):
    together(job.ranks(2), "job.layout.BLOCK_BYTES = 10; save(1, 'x' * 100 * (os.environ['RANK'] == '0'))")
    first, second = ranks = job.ranks(2, attempt=2)
    together(ranks, COUNT_READS)
    first(f"failures = [True] * 3 + [False] * 5\n{FAIL_READS}")
    with pytest.raises(RankError):
        first("resume()")
    assert second("resume()") == (1, ["x" * 100, ""])
    assert together(ranks, "len(reads)") == [5, 6]


def test_trouble_with_the_storage_is_not_damage(job, newest):
    (rank,) = job.ranks(attempt=2)
    rank(f"failures = [True] * 4\n{FAIL_READS}")
    with pytest.raises(RankError, match="Input/output error"):
        rank("resume()")
    assert rank("resume()") == (2, ["two", "two"])  # The fourth failure passes with a retry.


def test_a_newer_format_is_an_error_and_not_damage(job, newest):
    (newest / MANIFEST).write_text(json.dumps({"format": 2}))
    with pytest.raises(RankError, match=r"has format 2, .* Upgrade Phalanx"):
        job.ranks(attempt=2)[0]("resume()")
    assert newest.exists()


def test_another_job_is_refused(job, newest):
    with pytest.raises(RankError, match=r"FencedError: .* held by attempt 1 of job 7"):
        job.ranks(PHALANX_JOB_ID=8)[0]("resume()")


def test_looking_from_outside_phalanx_changes_nothing(job, newest):
    (newest / "rank-0/state").write_text("???")
    before = sorted(job.directory.rglob("*"))
    (rank,) = job.ranks(attempt=None)
    assert rank("resume()") == (1, ["one", "one"])
    assert "step-00000002 is damaged" in rank.exit()[1]
    assert sorted(job.directory.rglob("*")) == before
