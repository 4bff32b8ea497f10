import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from phalanx.job.star import Star
from tests.job.harness import RankError, free_ports, together, wait_until

TRAIN = """
step = 0
def train_until_told(**options):
    global step
    while True:
        step += 1
        time.sleep(0.001 * int(os.environ["RANK"]) + 0.001)
        if job.should_save(step, **options):
            return step
"""


def trainers(job, count):
    ranks = job.ranks(count)
    together(ranks, TRAIN)
    return ranks


def test_ranks_of_different_speeds_answer_a_request_at_the_same_step(job):
    ranks = trainers(job, 3)
    for rank in ranks:
        rank.begin("train_until_told()")
    wait_until(lambda: len(job.reports("listening")) == 3)
    job.notify(save=4)
    (step,) = {rank.result() for rank in ranks}
    assert together(ranks, "save(step) or job.should_stop()") == [False] * 3
    assert job.reports("saved")[0].startswith(f"saved {step} request=4 ")


def test_a_request_is_answered_once_and_every_steps_replaces_the_interval(job):
    job.notify(save=1, interval_s=0.001)
    ranks = trainers(job, 2)
    assert together(ranks, "[train_until_told(every_steps=10) for _ in range(3)]") == [[1, 10, 20]] * 2


def test_the_advised_interval_falls_on_the_same_steps_everywhere(job):
    job.notify(interval_s=0.03)
    first, second = together(trainers(job, 2), "[train_until_told() for _ in range(4)]")
    assert first == second
    assert first[0] > 1


def test_a_save_begun_before_a_request_was_agreed_does_not_claim_it(job):
    (rank,) = trainers(job, 1)
    rank("go = threading.Event(); job.save_in_background(0, lambda folder: go.wait())")
    job.notify(save=1)
    rank("train_until_told(); go.set(); save(step)")
    assert [line.split()[2] for line in job.reports("saved")] == ["request=0", "request=1"]


def test_every_rank_stops_after_the_save_that_answers_a_stop(job):
    job.notify(save=1, stop=1)
    ranks = trainers(job, 2)
    together(ranks, "train_until_told()")
    assert together(ranks, "job.should_stop()") == [False, False]
    together(ranks, "job.save_in_background(step, lambda folder: None)")
    assert together(ranks, "job.should_stop()") == [True, True]
    assert job.published() == ["step-00000001"]


def test_a_fast_loop_decides_rarely(job):
    (rank,) = job.ranks()
    rank("opened = []; sys.addaudithook(lambda event, details: event == 'open' and opened.append(details))")
    rank("for step in range(10_000): job.should_save(step)")
    assert rank("len(opened)") < 100


def test_notices_that_make_no_sense_are_passed_over(job):
    (job.home / "notices").write_bytes(b"save soon\ninterval_s nan\n\xff\nweather fine\n")
    assert job.ranks()[0]("job.should_save(1)") is False


def test_ranks_that_are_at_different_steps_are_told(job):
    first, second = job.ranks(2)
    first.begin("job.should_save(101)")
    with pytest.raises(RankError, match=r"should_save\(1\) where rank 0 called should_save\(101\)"):
        second("job.should_save(1)")


def test_the_death_of_rank_0_is_noticed(job):
    first, second = ranks = trainers(job, 2)
    together(ranks, "job.should_save(0)")
    first.kill()
    with pytest.raises(RankError, match="Lost the connection to rank 0"):
        second("train_until_told()")


def test_strangers_on_the_port_are_dropped_and_hold_nobody_up(job):
    (port,) = free_ports(1)
    meeting = {"PHALANX_SAVE_PORT": port, "MASTER_PORT": 29500, "PHALANX_SAVE_KEY": "ours"}
    first, second = job.ranks(2, attempt=2, **meeting)
    stale = job.ranks(2, attempt=1, **meeting)[1]
    foreign = job.ranks(2, attempt=2, **meeting | {"PHALANX_SAVE_KEY": "a guess"})[1]
    first.begin("job.should_save(1)")

    with wait_until(lambda: dial(port)), dial(port) as talker:
        talker.sendall(b"GET / HTTP/1.1\r\n")
        assert talker.recv(1) == b""
        for stranger in (stale, foreign):
            with pytest.raises(RankError, match="heard nothing from rank 0"):
                stranger("job.api.GATHER_TIMEOUT_S = 0.2; job.should_save(1)")
        assert second("job.should_save(1)") is False
        assert first.result() is False


def test_a_rank_that_never_comes_is_named():
    address = ("127.0.0.1", *free_ports(1))
    with ThreadPoolExecutor() as pool:
        hub, _ = (
            pool.submit(Star.gather, address, rank, 3, purpose="should_save", group="test", timeout_s=1)
            for rank in (0, 1)
        )
    with pytest.raises(TimeoutError, match="heard nothing from rank 2"):
        hub.result()


def dial(port):
    try:
        return socket.create_connection(("127.0.0.1", port))
    except ConnectionRefusedError:
        return None
