"""The gRPC API as a client in another language sees it: through the generated stub alone."""

import math
import tempfile

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from phalanx_common.credentials import read_credentials, read_credentials_file
from phalanx_proto.transport import CHANNEL_OPTIONS, authorization
from phalanx_proto.v1 import agents_pb2, agents_pb2_grpc
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.v1.scheduler_pb2_grpc import SchedulerStub
from phalanx_proto.v1.types_pb2 import JobSpec
from tests.support.live import until


class WithToken(
    grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor, grpc.StreamStreamClientInterceptor
):
    def __init__(self, token):
        self._metadata = authorization(token)

    def intercept_unary_unary(self, proceed, details, request):
        return proceed(details._replace(metadata=self._metadata, timeout=120), request)

    intercept_unary_stream = intercept_stream_stream = intercept_unary_unary


@pytest.fixture(scope="module")
def anonymous(cluster):
    with grpc.insecure_channel(cluster.client.address, CHANNEL_OPTIONS) as channel:
        yield channel


@pytest.fixture(scope="module")
def admin(cluster, anonymous):
    return grpc.intercept_channel(anonymous, WithToken(read_credentials(cluster.bed.home).token))


@pytest.fixture(scope="module")
def stub(admin):
    return SchedulerStub(admin)


def submission(request_id="", **fields):
    spec = JobSpec(**{"command": ["true"], "workdir": tempfile.gettempdir(), **fields})
    return pb.SubmitJobRequest(spec=spec, request_id=request_id)


def failure(method, request):
    with pytest.raises(grpc.RpcError) as caught:
        list(method(request))
    return caught.value


@pytest.mark.parametrize("service", ["", "phalanx.v1.Scheduler"])
def test_health_is_open_to_probes(anonymous, service):
    answer = health_pb2_grpc.HealthStub(anonymous).Check(health_pb2.HealthCheckRequest(service=service))

    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_describes_the_services(admin):
    database = ProtoReflectionDescriptorDatabase(admin)

    assert {"phalanx.v1.Scheduler", "grpc.health.v1.Health"} <= set(database.get_services())
    [service] = database.FindFileContainingSymbol("phalanx.v1.Scheduler").service
    assert [method.name for method in service.method] == [
        method.name for method in pb.DESCRIPTOR.services_by_name["Scheduler"].methods
    ]


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"command": []}, "command"),
        ({"command": ["a\0b"]}, "NUL"),
        ({"command": ["echo", "x" * 200_000]}, "128 KiB"),
        ({"workdir": ""}, "workdir"),
        ({"checkpoint_dir": "relative"}, "checkpoint_dir"),
        ({"nodes": 0}, "nodes"),
        ({"gpus_per_node": -1}, "gpus_per_node"),
        ({"gpus": 8, "gpus_per_node": 8}, "not both"),
        ({"gpus": 3, "nodes": 2}, "evenly"),
        ({"proc_per_gpu": True}, "per GPU"),
        ({"memory_per_node_bytes": -1}, "memory_per_node"),
        ({"time_limit_s": math.nan}, "time"),
        ({"grace_s": math.inf}, "grace"),
        ({"retries": -1}, "retries"),
        ({"umask": 0o1000}, "umask"),
        ({"env": {"A=B": "c"}}, "A=B"),
        ({"name": "two\nlines"}, "name"),
        ({"step_pattern": "("}, "step_pattern"),
        ({"save_signal": "KILL"}, "save_signal"),
    ],
)
def test_the_server_refuses_a_job_that_is_wrong_in_itself(stub, fields, word):
    error = failure(stub.SubmitJob, submission(**fields))

    assert error.code() == StatusCode.INVALID_ARGUMENT
    assert word in error.details()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"nodes": 5}, ["5 nodes", "4"]),
        ({"gpus_per_node": 9}, ["9 GPUs", "8 GPUs"]),
        ({"cpus_per_node": 97}, ["97 CPUs", "96 CPUs"]),
        ({"nodes": 3, "within": "rack"}, ["3 nodes", "rack", "2"]),
        ({"accelerator": "A100"}, ["A100", "H100"]),
        ({"nodelist": ["gpu09"]}, ["gpu09"]),
    ],
)
def test_the_server_refuses_a_job_that_could_never_fit_with_the_numbers(stub, fields, words):
    error = failure(stub.SubmitJob, submission(**fields))

    assert error.code() == StatusCode.FAILED_PRECONDITION
    assert all(word in error.details() for word in words), error.details()


def test_other_mistakes_get_their_own_codes(cluster, stub):
    ended, unknown = cluster.wait(cluster.submit("true")).id, 999_999

    for method, request, code in (
        (stub.SubmitJob, pb.SubmitJobRequest(), StatusCode.INVALID_ARGUMENT),
        (stub.SubmitJob, submission("x" * 129), StatusCode.INVALID_ARGUMENT),
        (stub.ListJobs, pb.ListJobsRequest(page_token="next"), StatusCode.INVALID_ARGUMENT),
        (stub.ListNodes, pb.ListNodesRequest(page_size=-1), StatusCode.INVALID_ARGUMENT),
        (stub.GetJob, pb.GetJobRequest(id=unknown), StatusCode.NOT_FOUND),
        (stub.GetJob, pb.GetJobRequest(id=-(2**63)), StatusCode.NOT_FOUND),
        (stub.WatchJob, pb.WatchJobRequest(id=unknown), StatusCode.NOT_FOUND),
        (stub.CancelJob, pb.CancelJobRequest(id=unknown), StatusCode.NOT_FOUND),
        (stub.StreamLogs, pb.StreamLogsRequest(id=ended, attempt=2), StatusCode.NOT_FOUND),
        (stub.StreamLogs, pb.StreamLogsRequest(id=ended, attempt=1, rank=-1), StatusCode.NOT_FOUND),
        (stub.DrainNodes, pb.DrainNodesRequest(nodes=["gpu09"]), StatusCode.NOT_FOUND),
        (stub.RequestCheckpoint, pb.RequestCheckpointRequest(id=ended), StatusCode.FAILED_PRECONDITION),
    ):
        assert failure(method, request).code() == code, request
    assert stub.CancelJob(pb.CancelJobRequest(id=ended)).state == pb.JOB_STATE_SUCCEEDED


def test_a_request_id_makes_one_job_however_often_and_late_it_is_sent(cluster, stub):
    request = submission("once", command=["sleep", "600"])

    [job_id] = {call.result().id for call in [stub.SubmitJob.future(request) for _ in range(10)]}
    assert failure(stub.SubmitJob, submission("once")).code() == StatusCode.ALREADY_EXISTS
    cluster.wait(cluster.client.cancel(job_id))

    again = stub.SubmitJob(request)
    assert (again.id, again.state) == (job_id, pb.JOB_STATE_CANCELLED)
    assert failure(stub.SubmitJob, submission("once")).code() == StatusCode.ALREADY_EXISTS


def test_jobs_without_a_request_id_are_all_new(cluster, stub):
    jobs = [cluster.wait(stub.SubmitJob(submission())) for _ in range(2)]

    assert jobs[0].id < jobs[1].id


def pages(method, request):
    found = [method(request)]
    while token := found[-1].next_page_token:
        request.page_token = token
        found.append(method(request))
    return found


def test_lists_come_in_pages(cluster, stub):
    live = [stub.SubmitJob(submission(command=["sleep", "600"], gpus=32)).id for _ in range(5)]

    current = pages(stub.ListJobs, pb.ListJobsRequest(page_size=2))
    everything = pages(stub.ListJobs, pb.ListJobsRequest(page_size=2, include_ended=True))
    nodes = pages(stub.ListNodes, pb.ListNodesRequest(page_size=2))

    for job_id in reversed(live):
        cluster.wait(cluster.client.cancel(job_id))
    assert [[job.id for job in page.jobs] for page in current] == [live[:2], live[2:4], live[4:]]
    assert [job.id for page in everything for job in page.jobs] == list(range(1, live[-1] + 1))
    assert [[node.name for node in page.nodes] for page in nodes] == [["gpu01", "gpu02"], ["gpu03", "gpu04"]]


def test_a_watch_follows_a_job_from_the_queue_to_its_end(stub):
    blocker, job = (stub.SubmitJob(submission(command=["sleep", "600"], gpus=32)) for _ in range(2))
    watch = stub.WatchJob(pb.WatchJobRequest(id=job.id))

    assert next(watch).state == pb.JOB_STATE_QUEUED
    stub.CancelJob(pb.CancelJobRequest(id=blocker.id))
    until(lambda: next(watch).state == pb.JOB_STATE_RUNNING)
    stub.CancelJob(pb.CancelJobRequest(id=job.id))

    last = list(watch)[-1]
    assert (last.state, last.exit_code) == (pb.JOB_STATE_CANCELLED, 130)
    assert list(stub.WatchJob(pb.WatchJobRequest(id=job.id))) == [last]


def test_a_job_has_an_owner_and_never_shows_its_environment(cluster, stub):
    job = cluster.wait(stub.SubmitJob(submission(env={"API_KEY": "hush-hush"})))

    assert job.owner
    assert b"hush-hush" not in stub.GetJob(pb.GetJobRequest(id=job.id)).SerializeToString()


def test_a_report_that_could_not_be_stored_is_refused(cluster):
    status = agents_pb2.TaskStatus(id={"job_id": 1, "attempt": 1}, result_age_s=float("inf"))
    hello = agents_pb2.Hello(node="faulty", inventory={"cpus": 1}, report={"tasks": [status]})
    credentials = read_credentials_file(cluster.bed.directory / "gpu01" / "credentials.json")
    with (
        grpc.insecure_channel(credentials.address) as channel,
        pytest.raises(grpc.RpcError, match="whole Hello"),
    ):
        messages = iter([agents_pb2.AgentMessage(hello=hello)])
        next(agents_pb2_grpc.AgentsStub(channel).Attach(messages, metadata=authorization(credentials.token)))
