"""The parts of a node die one by one: its agent, fork server, supervisors, storage workers and power."""

import contextlib
import os
import resource
import signal
import socket

import psutil
import pytest

from phalanx_agent import ports
from phalanx_agent.supervisor.processes import is_alive
from tests.support.live import LiveCluster, until

PATIENT = ("probe=10s", "patience_min=30s")
UNTIL_TOLD = "echo $$; until [ -e $0 ]; do sleep 0.05; done; exit $1"
FIRST_ATTEMPT_STAYS = '[ "$PHALANX_ATTEMPT" -gt 1 ] || { echo $$; exec sleep 600; }'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    shared = LiveCluster(tmp_path_factory.mktemp("cluster"))
    try:
        shared.up(nodes=1, scheduler_settings=PATIENT)
        yield shared
    finally:
        shared.close()


def printed_pids(cluster, job, count=1):
    def all_printed():
        words = cluster.output(job).split()
        return len(words) >= count and words

    return [int(word) for word in until(all_printed)]


def supervisor_of(cluster, job):
    return psutil.Process(printed_pids(cluster, job)[0]).parent()


def storage_worker_of(supervisor):
    return next(child for child in supervisor.children() if child.name() == "phalanx-storage")


def stop_agent(cluster, number=signal.SIGKILL):
    os.kill(cluster.bed.pid("gpu01"), number)
    until(lambda: not cluster.bed.pid("gpu01"))


def causes(job):
    return [attempt.cause for attempt in job.attempts]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "terminated"])
def test_a_restarted_agent_adopts_its_tasks(cluster, tmp_path, number):
    lasting = cluster.submit("sh", "-c", UNTIL_TOLD, str(tmp_path / "back"), "0", procs_per_node=2, gpus=4)
    failing = cluster.submit("sh", "-c", UNTIL_TOLD, str(tmp_path / "away"), "7")
    ranks, brief = printed_pids(cluster, lasting, 2), supervisor_of(cluster, failing)

    stop_agent(cluster, number)
    (tmp_path / "away").touch()
    until(lambda: not is_alive(brief.pid))
    cluster.up()

    failed = cluster.wait(failing)
    assert (failed.exit_code, causes(failed)) == (7, ["rank-failed"])
    assert all(map(is_alive, ranks))
    assert cluster.node("gpu01").free_gpus == 4
    (tmp_path / "back").touch()
    assert causes(cluster.wait(lasting)) == ["completed"]
    assert printed_pids(cluster, lasting) == ranks


def test_a_cancel_while_the_agent_is_away_is_carried_out_on_its_return(cluster):
    job = cluster.submit("sh", "-c", FIRST_ATTEMPT_STAYS)
    [rank] = printed_pids(cluster, job)

    stop_agent(cluster)
    cluster.client.cancel(job.id)
    cluster.up()

    assert cluster.wait(job).state == "cancelled"
    assert not is_alive(rank)


def test_a_supervisor_that_died_while_the_agent_was_away_is_noticed(cluster):
    job = cluster.submit("sh", "-c", FIRST_ATTEMPT_STAYS)
    supervisor = supervisor_of(cluster, job)

    stop_agent(cluster)
    supervisor.kill()
    cluster.up()

    assert causes(cluster.wait(job)) == ["supervisor-lost", "completed"]


def test_a_result_that_cannot_be_stored_waits_for_the_next_agent(cluster, tmp_path):
    job = cluster.submit("sh", "-c", UNTIL_TOLD, str(tmp_path / "full"), "0")
    supervisor = supervisor_of(cluster, job)
    storage_worker = storage_worker_of(supervisor)

    stop_agent(cluster)
    supervisor.rlimit(resource.RLIMIT_FSIZE, (0, 0))
    (tmp_path / "full").touch()
    until(lambda: not is_alive(storage_worker.pid))
    cluster.up()

    assert causes(cluster.wait(job)) == ["completed"]
    until(lambda: not is_alive(supervisor.pid))


def test_a_request_to_save_gets_through_once_the_nodes_disk_has_room(cluster):
    script = """
        trap 'touch signalled' USR1
        echo $$
        until grep -q 'save 1' "$PHALANX_NOTICES"; do sleep 0.05; done
        echo finished > "$PHALANX_REPORTS"
    """
    job = cluster.submit("sh", "-c", script, save_signal="USR1")
    supervisor = supervisor_of(cluster, job)
    limit = supervisor.rlimit(resource.RLIMIT_FSIZE)

    supervisor.rlimit(resource.RLIMIT_FSIZE, (0, limit[1]))
    cluster.client.checkpoint(job.id)
    until((cluster.work / "signalled").exists)
    supervisor.rlimit(resource.RLIMIT_FSIZE, limit)

    assert causes(cluster.wait(job)) == ["completed"]


@pytest.mark.parametrize("cgroups", ["true", "false"])
def test_a_dead_supervisors_tree_is_gone_before_the_next_attempt(start_cluster, cgroups):
    cluster = start_cluster(nodes=1, scheduler_settings=PATIENT, agent_settings=(f"cgroups={cgroups}",))
    script = """
        exec 9> device && flock --nonblock 9 || exit 1
        [ "$PHALANX_ATTEMPT" -gt 1 ] && exit 0
        echo $$
        (setsid sh -c 'env -i sleep 600 >&- 2>&- & echo $$ $!; exec >&- 2>&-; wait' &)
        (setsid env -i sleep 600 & echo $!)
        sleep 600 & echo $!
        wait
    """
    job = cluster.submit("sh", "-c", script, gpus=8)
    tree = printed_pids(cluster, job, 5)
    cluster.wait_for(job, lambda job: job.state == "running")

    supervisor_of(cluster, job).kill()

    ended = cluster.wait(job)
    assert causes(ended) == ["supervisor-lost", "completed"]
    assert ended.attempts[0].blame == "node"
    assert not any(map(is_alive, tree))


def test_a_killed_fork_server_is_replaced_and_takes_no_task_with_it(cluster, tmp_path):
    job = cluster.submit("sh", "-c", UNTIL_TOLD, str(tmp_path / "done"), "0")

    supervisor_of(cluster, job).parent().kill()

    assert cluster.wait(cluster.submit("true")).state == "succeeded"
    (tmp_path / "done").touch()
    assert causes(cluster.wait(job)) == ["completed"]


def test_a_dead_storage_worker_ends_its_attempt_which_would_have_no_fence(cluster):
    job = cluster.submit("sh", "-c", FIRST_ATTEMPT_STAYS)

    storage_worker_of(supervisor_of(cluster, job)).kill()

    assert causes(cluster.wait(job)) == ["supervisor-lost", "completed"]


def test_a_hung_file_system_does_not_block_a_cancel(cluster):
    job = cluster.submit("sh", "-c", FIRST_ATTEMPT_STAYS, checkpoint_dir="hung", gpus=8)
    storage_worker = storage_worker_of(supervisor_of(cluster, job))

    storage_worker.suspend()
    cluster.client.cancel(job.id)

    assert cluster.wait(job).state == "cancelled"
    node = cluster.node("gpu01")
    assert (node.holds, node.free_gpus) == ((), 8)
    until(lambda: not is_alive(storage_worker.pid))


def test_a_node_is_held_while_a_job_is_slow_to_die_and_returns_by_itself(start_cluster):
    cluster = start_cluster(nodes=1, scheduler_settings=(*PATIENT, "kill_wait=0.1s", "cleanup=0.5s"))
    job = cluster.submit("sh", "-c", FIRST_ATTEMPT_STAYS)
    supervisor = supervisor_of(cluster, job)

    supervisor.suspend()
    cluster.client.cancel(job.id)

    assert cluster.wait(job).state == "cancelled"
    [hold] = until(lambda: cluster.node("gpu01").holds)
    assert (hold.owner, f"job {job.id}" in hold.reason) == ("cleanup", True)
    following = cluster.submit("true")
    assert following.state == "queued"
    supervisor.resume()
    assert cluster.wait(following).state == "succeeded"


def test_a_blip_ends_nothing(cluster, tmp_path):
    job = cluster.submit("sh", "-c", UNTIL_TOLD, str(tmp_path / "back"), "0")
    printed_pids(cluster, job)

    cluster.bed.fault("gpu01", "freeze")
    until(lambda: cluster.node("gpu01").state == "suspect")
    cluster.bed.fault("gpu01", "thaw")

    (tmp_path / "back").touch()
    assert causes(cluster.wait(job)) == ["completed"]


def test_a_reboot_is_proof_that_the_task_is_dead(cluster):
    job = cluster.submit("sh", "-c", FIRST_ATTEMPT_STAYS, restart_after_confirmed_death=True)
    printed_pids(cluster, job)

    cluster.bed.fault("gpu01", "kill")
    cluster.bed.fault("gpu01", "clear")

    ended = cluster.wait(job)
    assert causes(ended) == ["node-lost", "completed"]
    assert (ended.attempts[0].blame, ended.attempts[0].detail) == ("node", "gpu01 rebooted")


def test_a_launch_refused_for_a_taken_port_costs_the_job_nothing(cluster):
    cluster.wait(probe := cluster.submit("printenv", "MASTER_PORT"))
    free_port = int(cluster.output(probe))
    first = free_port - (free_port - ports.FIRST_PORTS.start) % ports.BLOCK
    with contextlib.ExitStack() as squatters:
        for port in range(first, first + ports.BLOCK):
            squatters.enter_context(socket.create_server(("127.0.0.1", port)))
        job = cluster.submit("true", no_restart=True)
        refused = cluster.wait_for(job, lambda job: job.attempts and job.attempts[0].ended_at)

    assert "is in use" in refused.attempts[0].detail
    ended = cluster.wait(job)
    assert (ended.state, set(causes(ended))) == ("succeeded", {"launch-refused", "completed"})


def test_a_second_agent_on_one_state_is_refused(cluster):
    directory = cluster.bed.directory / "gpu01"
    second = cluster.cli("agent", "--name=gpu01", "--simulate=8xH100", "--state-dir", directory)

    assert second.returncode != 0
    assert f"already using {directory}" in second.stderr
    assert cluster.wait(cluster.submit("true")).state == "succeeded"
