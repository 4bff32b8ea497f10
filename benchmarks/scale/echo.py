"""Timing a beat's way through the scheduler: its stream, the driver's queue, the core, and back.

A beat gets no answer as a rule. But an agent that owns to no orders is sent them all again, each time.
"""

import contextlib
import itertools
import queue
import time
from collections.abc import Callable, Iterator

import grpc

from benchmarks.scale import estate
from phalanx_proto.convert import to_message
from phalanx_proto.protocol import Report
from phalanx_proto.transport import Route, authorization
from phalanx_proto.v1 import agents_pb2 as pb
from phalanx_proto.v1 import agents_pb2_grpc

BEAT_S = 600.0  # It beats only when it is asked to.


@contextlib.contextmanager
def attached(made: estate.Estate, address: str, number: int) -> Iterator[Callable[[], float]]:
    """As that node's agent. Gives a function that sends a beat, and says how many seconds the answer took."""
    outbox, versions = queue.SimpleQueue[pb.AgentMessage | None](), itertools.count(1)

    def beat() -> float:
        began = time.monotonic()
        outbox.put(pb.AgentMessage(report=pb.Report(version=next(versions), whole=True, beat_s=BEAT_S)))
        next(answers)
        return time.monotonic() - began

    hello = estate.hello(number, Report(0, True, (), 0, BEAT_S))
    with Route((address,)).channel(address, grpc) as channel:
        stub = agents_pb2_grpc.AgentsStub(channel)
        answers = stub.Attach(iter(outbox.get, None), metadata=authorization(made.token(hello.node)))
        try:
            outbox.put(pb.AgentMessage(hello=to_message(pb.Hello, hello)))
            next(answers)
            outbox.put(pb.AgentMessage(report=pb.Report(version=next(versions), whole=True, beat_s=BEAT_S)))
            yield beat
        finally:
            outbox.put(None)
