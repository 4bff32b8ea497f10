"""Who may do what, and the record of it."""

import json
import os
import signal
import subprocess

import grpc
import pytest
from grpc import StatusCode

import phalanx
from phalanx_common import invitation
from phalanx_common.credentials import Credentials, read_credentials
from phalanx_proto.transport import CHANNEL_OPTIONS, authorization, digest, new_token
from phalanx_proto.v1 import agents_pb2, agents_pb2_grpc, scheduler_pb2
from tests.support.live import until

METHODS = [
    *scheduler_pb2.DESCRIPTOR.services_by_name["Scheduler"].methods,
    *agents_pb2.DESCRIPTOR.services_by_name["Agents"].methods,
]
# Written apart from the scheduler's own table. A new call fails the walk until it is put in one of these.
USERS = """
    SubmitJob ResubmitJob CancelJob PauseJob ResumeJob UpdateJob RequestCheckpoint StreamLogs GetJob
    WatchJob ListJobs ExplainJob GetGoodput GetReport ListTeams ListNodes GetNode ListEvents ListWindows
    ListPools ListPowerBudgets ListDatasets ListCircuits ListCorrections GetInfo SubmitJobs
    RequeueJob Connect CancelUsersJobs Exchange
"""
ADMINS = """
    DrainNodes UndrainNodes RetestNodes ReclaimNodes RemoveNodes ProbeStorage AddWindow RemoveWindow
    SetPowerLimit ForgetCopy ReloadSettings Backup AddToken RevokeTokens ListTokens ListAudit Release Join
    RemoveUser
"""
OPEN_TO = {"user": USERS, "admin": USERS + ADMINS, "node": "Attach Relay UploadLogs Tunnel", "join": "Join"}


@pytest.fixture(scope="module")
def channel(cluster):
    with grpc.insecure_channel(cluster.client.address, CHANNEL_OPTIONS) as opened:
        yield opened


@pytest.fixture
def user(cluster):
    """Their jobs run as whoever runs the tests."""
    clients = []

    def add(name, **keys):
        token = cluster.client.add_token(name, unix_user=cluster.client.info().caller.name, **keys)
        clients.append(phalanx.Client(cluster.client.address, token, retry_s=0))
        return clients[-1], token

    yield add
    for client in clients:
        client.close()


def walk(channel, token):
    """What an empty request gets from each call. On the wire, every kind of call is a stream each way."""
    codes = {}
    for method in METHODS:
        send = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        call = send(iter([b""]), metadata=authorization(token) if token else None, timeout=60)
        try:
            list(call)
            codes[method.name] = StatusCode.OK
        except grpc.RpcError as error:
            codes[method.name] = error.code()
    return codes


def join(cluster, channel, name):
    secret, request = new_token(), cluster.client.add_token("joiner", role="join")
    stub = agents_pb2_grpc.AgentsStub(channel)
    stub.Join(agents_pb2.JoinRequest(node=name, digest=digest(secret)), metadata=authorization(request))
    return secret


@pytest.mark.parametrize("role", OPEN_TO)
def test_each_role_opens_its_own_calls_and_no_others(cluster, channel, role):
    token = (
        join(cluster, channel, "walker")
        if role == "node"
        else cluster.client.add_token(f"a-{role}", role=role)
    )
    codes = walk(channel, token)
    assert {name for name in codes if codes[name] is not StatusCode.PERMISSION_DENIED} == set(
        OPEN_TO[role].split()
    )
    assert not {StatusCode.UNAUTHENTICATED, StatusCode.UNIMPLEMENTED, StatusCode.UNKNOWN} & set(
        codes.values()
    )


def test_no_call_is_open_to_a_token_that_is_missing_wrong_expired_or_revoked(cluster, channel):
    expired, revoked = (
        cluster.client.add_token(name, role="admin", lifetime=lasts)
        for name, lasts in (("e", "1s"), ("r", None))
    )
    cluster.client.revoke_tokens("r")
    until(lambda: "e" not in [each.name for each in cluster.client.tokens()])
    for token in ("", "wrong", expired, revoked):
        assert set(walk(channel, token).values()) == {StatusCode.UNAUTHENTICATED}


def test_a_node_speaks_only_for_itself_and_nobody_can_take_its_name(cluster, channel):
    hello = agents_pb2.Hello(node="gpu01", inventory={"cpus": 1}, report={"whole": True})
    messages, token = iter([agents_pb2.AgentMessage(hello=hello)]), join(cluster, channel, "other")
    with pytest.raises(grpc.RpcError, match="speaks only for other"):
        next(agents_pb2_grpc.AgentsStub(channel).Attach(messages, metadata=authorization(token)))
    with pytest.raises(grpc.RpcError, match="another agent has joined as gpu01"):
        join(cluster, channel, "gpu01")


def test_a_user_can_neither_steer_nor_read_anothers_job(cluster, user):
    (ada, _), (bo, _) = user("ada"), user("bo")
    job = ada.wait(
        ada.submit(
            command=["sh", "-c", "echo hunter2; exit 1"], workdir=cluster.work, env={"A": "hunter2"}
        ).id
    )
    assert (job.owner, job.attempts[0].first_failure.last_lines) == ("ada", "hunter2\n")
    for act in (
        bo.cancel,
        bo.pause,
        bo.resume,
        bo.resubmit,
        bo.checkpoint,
        lambda job_id: list(bo.logs(job_id)),
    ):
        with pytest.raises(phalanx.AccessError, match="is ada's"):
            act(job.id)
    with pytest.raises(phalanx.AccessError, match="is ada's"):
        bo.update(job.id, name="mine")
    assert "hunter2" not in repr(
        (bo.status(job.id), bo.wait(job.id), bo.jobs(include_ended=True), bo.events(), bo.why(job.id))
    )
    assert cluster.wait(cluster.client.resubmit(job.id)).owner == "ada"


def test_the_list_of_jobs_can_be_one_users(cluster, user):
    client, token = user("mia")
    hers, other = (
        cluster.wait(client.submit(command=["true"], workdir=cluster.work)),
        cluster.wait(cluster.submit("true")),
    )

    def listed(*flags, **env):
        return [
            job["id"] for job in json.loads(cluster.cli("jobs", "--all", "--json", *flags, env=env).stdout)
        ]

    assert listed("--user", "mia") == listed("--mine", PHALANX_TOKEN=token) == [hers.id]
    assert other.id in listed("--mine") and hers.id not in listed("--mine")


def test_a_user_cannot_pass_their_priority_by_any_route(cluster, user):
    (cy, _), keys = user("cy", max_priority=5), {"command": ["true"], "workdir": cluster.work}
    job = cy.wait(cy.submit(priority=5, **keys).id)
    for act in (
        lambda: cy.submit(priority=6, **keys),
        lambda: cy.update(job.id, priority=6),
        lambda: cy.resubmit(job.id, priority=6),
    ):
        with pytest.raises(phalanx.AccessError, match="at most 5"):
            act()
    with pytest.raises(phalanx.AccessError, match="at most 0"):
        user("di")[0].submit(priority=1, **keys)


def test_revoking_ends_a_call_that_is_under_way_but_not_the_job(cluster, user):
    ed, _ = user("ed")
    job = ed.submit(command=["sleep", "600"], workdir=cluster.work)
    watch = ed.watch(job.id, timeout_s=60)
    next(watch)
    assert cluster.client.revoke_tokens("ed") == 1
    with pytest.raises(phalanx.AccessError, match="revoked"):
        list(watch)
    assert cluster.wait(cluster.client.cancel(job.id)).state == "cancelled"


def test_no_token_is_stored_logged_or_given_to_a_job(cluster, user):
    flo, token = user("flo")
    job = flo.wait(
        flo.submit(
            command=["env"],
            workdir=cluster.work,
            env={
                "MY_COPY": f"Bearer {token}",
                "INVITED": invitation.write(Credentials("head:1", token)),
                "KEPT": "yes",
            },
        ).id
    )
    assert "KEPT=yes" in (seen := cluster.output(job))
    assert not [each for each in (token, invitation.PREFIX) if each in seen]
    assert subprocess.run(["grep", "-rlF", token, cluster.bed.directory], capture_output=True).stdout == b""


def test_the_audit_trail_has_changes_and_refusals_and_outlives_a_crash(start_cluster):
    cluster = start_cluster(nodes=2)
    token = cluster.cli("adduser", "gus", "--no-check").stdout.strip()
    for _ in range(3):
        assert cluster.cli("drain", "gpu01", env={"PHALANX_TOKEN": token}).returncode == 1
    cluster.client.drain("gpu01", reason="fans")
    os.kill(cluster.bed.pid("scheduler"), signal.SIGKILL)
    until(lambda: cluster.bed.pid("scheduler") is None)
    cluster.up()
    entries = json.loads(cluster.cli("audit", "--json", "--last", "3").stdout)
    assert [(each["call"], each["subject"], bool(each["refusal"])) for each in entries] == [
        ("AddToken", "user gus", False),
        ("DrainNodes", "", True),
        ("DrainNodes", "nodes gpu01, reason fans", False),
    ]
    assert cluster.cli("jobs", env={"PHALANX_TOKEN": token}).returncode == 0
    assert "no administrator" in cluster.cli("revoke", cluster.client.info().caller.name).stderr


def test_limits_on_jobs_rate_and_size(start_cluster):
    cluster = start_cluster(
        nodes=1, scheduler_settings=("limits.jobs_per_user=3", "limits.calls_per_second=1")
    )
    with phalanx.Client(cluster.client.address, cluster.client.add_token("hal"), retry_s=0) as hal:
        with pytest.raises(phalanx.InputError, match="may have 3"):
            hal.submit(command=["true"], workdir="/", array="1-4")
        with pytest.raises(phalanx.UnavailableError, match="too many calls"):
            for _ in range(1000):
                hal.jobs()
    with phalanx.Client(cluster.client.address, cluster.client.add_token("ivy"), retry_s=0) as ivy:
        with pytest.raises(phalanx.BatchError, match="refused 500 of 500 jobs"):
            ivy.submit_many([{"command": ["true"], "nodes": 2}] * 500)
        with pytest.raises(phalanx.UnavailableError, match="too many calls"):
            ivy.jobs()
    assert cluster.client.jobs() == []
    with (
        grpc.insecure_channel(cluster.client.address) as channel,
        pytest.raises(grpc.RpcError, match="larger than max"),
    ):
        token = authorization(read_credentials(cluster.bed.home).token)
        channel.unary_unary("/phalanx.v1.Scheduler/SubmitJob")(bytes(5 << 20), metadata=token)
