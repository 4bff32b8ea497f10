"""This module asks agents whether they can see a file, for `phalanx doctor`."""

import asyncio
import secrets
from collections.abc import Iterable

from phalanx_proto.v1 import agents_pb2, types_pb2
from phalanx_scheduler.server.driver import Driver

PROBED_NODES_MAX = 1000
PROBE_ANSWER_S = 12.0


class StorageProbes:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._asked: dict[tuple[str, str], asyncio.Future[types_pb2.StorageAnswer]] = {}

    async def ask(self, nodes: Iterable[str], path: str, unix_user: str) -> list[types_pb2.StorageAnswer]:
        probe = agents_pb2.StorageProbe(request_id=secrets.token_hex(16), path=path, unix_user=unix_user)
        return await asyncio.gather(*(self._ask(node, probe) for node in dict.fromkeys(nodes)))

    def on_reply(self, node: str, reply: agents_pb2.StorageReply) -> None:
        if (asked := self._asked.get((node, reply.request_id))) and not asked.done():
            asked.set_result(
                types_pb2.StorageAnswer(
                    node=node, failure=reply.answer.failure[:300], digest=reply.answer.digest[:64]
                )
            )

    async def _ask(self, node: str, probe: agents_pb2.StorageProbe) -> types_pb2.StorageAnswer:
        member = self._driver.state.fleet.members.get(node)
        outbox = self._driver.outboxes.get(member.session.id) if member and member.session else None
        if outbox is None:
            return types_pb2.StorageAnswer(node=node, failure="it is not connected")
        asked = self._asked[node, probe.request_id] = asyncio.Future[types_pb2.StorageAnswer]()
        outbox.put_nowait(agents_pb2.SchedulerMessage(storage_probe=probe))
        try:
            return await asyncio.wait_for(asked, PROBE_ANSWER_S)
        except TimeoutError:
            return types_pb2.StorageAnswer(node=node, failure=f"it did not answer in {PROBE_ANSWER_S:g} s")
        finally:
            del self._asked[node, probe.request_id]
