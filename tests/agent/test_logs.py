import errno
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx_agent.supervisor import logs


def read_all(directory, rank=0, offset=0):
    offsets, pieces = {rank: offset}, []
    while more := logs.read(directory, offsets, 64):
        pieces += [(offset, data) for _, offset, data in more]
    return pieces


def text(pieces):
    return b"".join(data for _, data in pieces)


@settings(max_examples=50)
@given(st.lists(st.binary(min_size=1, max_size=50), min_size=1, max_size=30), st.integers(1, 400))
def test_what_is_kept_is_the_end_of_the_output_at_its_own_offsets(tmp_path_factory, writes, limit):
    directory, whole = tmp_path_factory.mktemp("logs"), b"".join(writes)
    log = logs.Log(directory, 0, limit)
    for data in writes:
        log.write(data)

    pieces = read_all(directory)

    assert text(pieces) == whole[pieces[0][0] :]
    assert min(len(whole), limit // 2) <= len(text(pieces)) <= limit + logs.SEGMENTS * 50


def test_a_reader_carries_on_from_an_offset_and_sees_only_its_rank(tmp_path):
    one, ten = logs.Log(tmp_path, 1, 1000), logs.Log(tmp_path, 10, 1000)
    one.write(b"first\nsecond\n")
    ten.write(b"other\n")

    assert read_all(tmp_path, rank=1, offset=6) == [(6, b"second\n")]
    assert read_all(tmp_path, rank=1, offset=13) == []
    assert read_all(tmp_path / "not yet made") == []


def test_a_stray_file_among_the_logs_is_ignored(tmp_path):
    logs.Log(tmp_path, 0, 1000).write(b"kept\n")
    (tmp_path / ".rank-0-0.log.swp").touch()

    assert text(read_all(tmp_path)) == b"kept\n"


def test_a_full_disk_leaves_a_gap_and_spares_what_came_before(tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    log = logs.Log(tmp_path, 0, 1000)
    log.write(b"before\n")
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", no_space)
        for _ in range(10):
            log.write(b"lost\n")
    log.write(b"after\n")

    assert read_all(tmp_path) == [(0, b"before\n"), (57, b"after\n")]
    assert log.last_lines().endswith("lost\nafter\n")


def test_the_last_lines_are_whole_and_bounded(tmp_path):
    log = logs.Log(tmp_path, 0, 1 << 20)
    log.write(b"a line of output\n" * 1000 + b"not UTF-8: \xff\n")

    assert log.last_lines().startswith("a line of output\n")
    assert log.last_lines().endswith("not UTF-8: \ufffd\n")
    assert len(log.last_lines()) <= logs.TAIL_BYTES
