import pytest

from tests.job.harness import RankError, together, wait_until


def test_the_last_rank_to_finish_publishes_and_reports(job):
    first, second = job.ranks(2)
    first("save(100, 'a')")
    assert job.published() == []
    second("save(100, 'b')")
    assert job.reports("saved") == [f"saved 100 request=0 path={job.directory}/step-00000100"]
    assert first("resume()") == (100, ["a", "b"])


def test_ranks_that_race_publish_each_checkpoint_once(job):
    ranks = job.ranks(4)
    together(ranks, "for step in range(1, 21): save(step)")
    for step in range(21, 41):
        together(ranks, f"save({step})")
    assert [int(line.split()[1]) for line in job.reports("saved")] == list(range(1, 41))
    assert job.published() == ["step-00000038", "step-00000039", "step-00000040"]
    assert list(job.directory.glob(".phalanx/*/staging-*/*")) == []


def test_a_rank_may_write_nothing_or_a_whole_tree(job):
    first, second = job.ranks(2)
    first("with job.save(1): pass")
    second("begin_save(1); (folder / 'a/b').mkdir(parents=True); (folder / 'a/b/c d').touch()")
    second("(folder / 'link').symlink_to('nowhere'); end_save()")
    assert first("os.listdir(job.latest().folder(0))") == []
    assert first("sorted(os.listdir(job.latest().folder(1)))") == ["a", "link", "state"]


def test_everything_is_synced_before_it_is_published(job):
    (rank,) = job.ranks()
    rank("synced = []; os.fsync = lambda fd: synced.append(os.readlink(f'/proc/self/fd/{fd}'))")
    rank("begin_save(1); (folder / 'deep').mkdir(); (folder / 'deep/file').touch(); end_save()")
    *before, last = rank("synced")
    folder = rank("str(folder)")
    draft = rank("str(folder.parent)")
    assert {f"{folder}/state", f"{folder}/deep/file", f"{folder}/deep", folder, draft} <= set(before)
    assert last == str(job.directory)


def test_an_exception_on_one_rank_publishes_nothing(job):
    first, second = job.ranks(2)
    first("save(1)")
    with pytest.raises(RankError, match="ZeroDivisionError"):
        second("with job.save(1): 1 / 0")
    assert job.published() == []
    assert len(job.reports("unblocked 1 ")) == 2

    second("save(2)")
    first("save(2)")
    assert job.published() == ["step-00000002"]
    assert list(job.directory.glob(".phalanx/*/staging-*/*")) == []


def test_saving_a_step_again_adds_a_revision(job):
    first, second = job.ranks(2)
    first("save(100, 'old'); save(100, 'new')")
    second("save(100, 'old'); save(100, 'new')")
    assert job.published() == ["step-00000100", "step-00000100.1"]
    assert first("resume()") == (100, ["new", "new"])


def test_pruning_spares_the_checkpoint_just_saved_and_what_others_wrote(job):
    (job.directory / "step-00000001").mkdir(parents=True)
    (rank,) = job.ranks()
    rank("save(500); save(10, keep=1); save(20, keep=1)")
    assert job.published() == ["step-00000001", "step-00000020", "step-00000500"]


def test_a_save_cut_short_by_a_crash_is_invisible(job):
    ranks = job.ranks(2)
    together(ranks, "save(1, 'whole')")
    ranks[0]("save(2, 'torn')")
    ranks[1]("begin_save(2)")
    for rank in ranks:
        rank.kill()
    assert together(job.ranks(2, attempt=2), "resume()") == [(1, ["whole", "whole"])] * 2


@pytest.mark.parametrize("attempt", [1, None], ids=["within one attempt", "outside Phalanx"])
@pytest.mark.parametrize("first_call", ["resume()", "job.should_save(1)"])
def test_leftovers_do_not_complete_a_save_of_a_launch_that_looks_the_same(job, attempt, first_call):
    old = job.ranks(2, attempt=attempt, MASTER_PORT=29500)
    old[0]("save(5, 'old')")
    for rank in old:
        rank.kill()

    new = job.ranks(2, attempt=attempt, MASTER_PORT=29500)
    together(new, first_call)
    new[1]("save(5, 'new')")
    assert job.published() == []
    new[0]("save(5, 'new')")
    assert new[0]("resume()") == (5, ["new", "new"])


def test_leftovers_do_not_survive_a_restart_by_torchrun_even_if_a_save_is_the_first_call(job):
    launch = {"MASTER_PORT": 29500, "LOCAL_WORLD_SIZE": 2}
    job.ranks(2, TORCHELASTIC_RESTART_COUNT=0, **launch)[0]("save(5, 'old')")
    job.ranks(2, TORCHELASTIC_RESTART_COUNT=1, **launch)[1]("save(5, 'new')")
    assert job.published() == []


@pytest.mark.parametrize("meanwhile", ["pass", "os.makedirs(folder / 'shards')"])
def test_an_attempt_replaced_in_the_middle_of_a_save_cannot_commit(job, meanwhile):
    (old,), (new,) = job.ranks(attempt=1), job.ranks(attempt=2)
    old("save(1); begin_save(2)")
    assert new("resume()") == (1, [""])
    old(meanwhile)
    with pytest.raises(RankError, match=r"FencedError: .* replaced by attempt 2"):
        old("end_save()")
    with pytest.raises(RankError, match="FencedError"):
        old("save(3)")
    assert job.published() == ["step-00000001"]


def test_an_attempt_replaced_just_before_its_rename_cannot_commit(job):
    (old,), (new,) = job.ranks(attempt=1), job.ranks(attempt=2)
    old("save(1)")
    old("""
def publish_after_a_pause(*paths, publish=job.files.publish):
    print((True, "paused"), flush=True)
    sys.stdin.readline()
    return publish(*paths)

job.files.publish = publish_after_a_pause
""")
    assert old("save(2)") == "paused"
    assert new("resume()") == (1, [""])
    with pytest.raises(RankError, match="FencedError"):
        old("go on")
    assert job.published() == ["step-00000001"]


def test_a_background_save_lets_training_go_on_and_holds_up_the_exit(job):
    (rank,) = job.ranks()
    rank("job.save_in_background(1, lambda folder: threading.main_thread().join())")
    assert [line.split()[0] for line in job.reports()] == ["saving", "unblocked"]
    assert rank.exit() == (0, "")
    assert job.published() == ["step-00000001"]


def test_a_background_save_waits_for_the_one_before(job):
    (rank,) = job.ranks()
    rank("def write(folder):\n    while not os.path.exists('go'): time.sleep(0.005)")
    rank("job.save_in_background(1, write)")
    rank.begin("job.save_in_background(2, lambda folder: None); job.finished()")
    wait_until(lambda: job.reports("saving 2"))
    (job.home / "go").touch()
    rank.result()
    order = [" ".join(line.split()[:2]) for line in job.reports()]
    assert order.index("saved 1") < order.index("unblocked 2")
    assert order.index("saved 2") < order.index("finished")


@pytest.mark.parametrize("next_call", ["save(2)", "job.finished()"])
def test_a_background_failure_is_raised_by_the_next_call_that_waits(job, next_call):
    (rank,) = job.ranks()
    rank("job.save_in_background(1, lambda folder: 1 / 0)")
    with pytest.raises(RankError, match="ZeroDivisionError"):
        rank(next_call)
    assert job.published() == []
    assert job.reports("finished") == []


def test_a_background_failure_that_nothing_waited_for_fails_the_process(job):
    (rank,) = job.ranks()
    rank("job.save_in_background(1, lambda folder: 1 / 0)")
    status, errors = rank.exit()
    assert status == 1
    assert "the save of step 1 failed: ZeroDivisionError" in errors


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("save(-1)", "step must be at least 0"),
        ("save(1.5)", "TypeError"),
        ("save(1, keep=0)", "keep must be at least 1"),
        ("job.should_save(1, every_steps=0)", "every_steps must be at least 1"),
    ],
)
def test_bad_arguments_are_refused(job, call, message):
    with pytest.raises(RankError, match=message):
        job.ranks()[0](call)
    assert not job.directory.exists()
