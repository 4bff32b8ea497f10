"""These are the `Scheduler` service's calls about nodes, the timeline, accounts and settings."""

import asyncio
import math
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from google.protobuf.timestamp_pb2 import Timestamp

from phalanx_common.errors import InputError
from phalanx_proto.convert import from_message, timestamp, to_message
from phalanx_proto.v1 import scheduler_pb2 as pb
from phalanx_proto.workload import Workload
from phalanx_scheduler.core import events
from phalanx_scheduler.core.cluster import Reply
from phalanx_scheduler.core.lifecycle import ledger
from phalanx_scheduler.core.outcome import RefusalCode
from phalanx_scheduler.core.records.fleet import Member
from phalanx_scheduler.core.state import State
from phalanx_scheduler.cost.learning import fingerprint
from phalanx_scheduler.model.checks import workload_problems
from phalanx_scheduler.model.formatting import no_such
from phalanx_scheduler.model.ledger import HOUR_S
from phalanx_scheduler.model.nodes import Window
from phalanx_scheduler.model.settings import Settings
from phalanx_scheduler.server import ledger_views, privacy, reloading, views
from phalanx_scheduler.server.access import audit
from phalanx_scheduler.server.committing import (
    Context,
    commit,
    note,
    nothing,
    page_size,
    refuse,
    refuse_for_store,
)
from phalanx_scheduler.server.driver import Driver
from phalanx_scheduler.server.reading import Reader
from phalanx_scheduler.server.storage_probes import PROBED_NODES_MAX, StorageProbes
from phalanx_scheduler.server.telemetry import Telemetry
from phalanx_scheduler.store import EventFilter, StoreError, backup
from phalanx_scheduler.store.sqlite import FILE_NAME


class ClusterCalls:
    def __init__(
        self,
        driver: Driver,
        probes: StorageProbes,
        telemetry: Telemetry,
        directory: Path,
        read_settings: Callable[[], Settings],
    ) -> None:
        self._driver = driver
        self._probes = probes
        self._telemetry = telemetry
        self._directory = directory
        self._read_settings = read_settings

    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        size = await page_size(request.page_size, context)
        async with self._driver.settled() as state:
            members = state.fleet.members
            names = sorted(name for name in members if name > request.page_token)
            return pb.ListNodesResponse(
                nodes=[
                    views.node_summary(state, members[name], self._telemetry.readings(name), audit.caller())
                    for name in names[:size]
                ],
                next_page_token=names[size - 1] if len(names) > size else "",
            )

    async def GetNode(self, request: pb.GetNodeRequest, context: Context) -> pb.Node:
        async with self._driver.settled() as state:
            member = await _member(state, request.name, context)
            return views.node_in_full(state, member, self._telemetry.readings(member.name), audit.caller())

    async def DrainNodes(self, request: pb.DrainNodesRequest, context: Context) -> pb.DrainNodesResponse:
        await commit(self._driver, context, from_message(events.DrainRequested, request), nothing)
        return pb.DrainNodesResponse()

    async def UndrainNodes(
        self, request: pb.UndrainNodesRequest, context: Context
    ) -> pb.UndrainNodesResponse:
        await commit(self._driver, context, events.UndrainRequested(tuple(request.nodes)), nothing)
        return pb.UndrainNodesResponse()

    async def RetestNodes(self, request: pb.RetestNodesRequest, context: Context) -> pb.RetestNodesResponse:
        await commit(self._driver, context, events.RetestRequested(tuple(request.nodes)), nothing)
        return pb.RetestNodesResponse()

    async def ProbeStorage(
        self, request: pb.ProbeStorageRequest, context: Context
    ) -> pb.ProbeStorageResponse:
        if (
            len(request.nodes) > PROBED_NODES_MAX
            or not request.path.startswith("/")
            or len(request.path) > 3000
        ):
            await refuse(
                context, RefusalCode.INVALID, f"give at most {PROBED_NODES_MAX:,} nodes, and an absolute path"
            )
        caller = audit.caller()
        unix_user = request.unix_user or caller.unix_user or caller.name
        note(self._driver, context, f"{request.path}, as {unix_user}")
        return pb.ProbeStorageResponse(answers=await self._probes.ask(request.nodes, request.path, unix_user))

    async def ListEvents(self, request: pb.ListEventsRequest, context: Context) -> pb.ListEventsResponse:
        size = await page_size(request.page_size, context)
        wanted = EventFilter(
            after_id=request.after_id,
            before_id=request.before_id if request.HasField("before_id") else None,
            newest=request.newest,
            since=_unix_s(request.since) if request.HasField("since") else None,
            job_id=request.job_id if request.HasField("job_id") else None,
            node=request.node,
            kind=request.kind,
        )
        async with self._driver.settled() as state:
            found = await self._driver.on_disk(self._driver.store.events, wanted, size + 1)
            if wanted.node and not found:  # A node that was removed still has its history.
                await _member(state, wanted.node, context)
            page = dict(sorted(found[:size]))
            notes = await self._driver.on_disk(
                privacy.redact_events, self._driver.store, list(page.values()), audit.caller()
            )
        response = pb.ListEventsResponse(more=len(found) > size)
        for event_id, each in zip(page, notes, strict=True):
            response.events.append(to_message(pb.Event, each))
            response.events[-1].id = event_id
        return response

    async def ListCorrections(
        self, request: pb.ListCorrectionsRequest, context: Context
    ) -> pb.ListCorrectionsResponse:
        work = from_message(Workload, request.workload)
        if problem := next(workload_problems(work), None):
            await refuse(context, RefusalCode.INVALID, problem)
        async with self._driver.settled() as state:
            wanted = fingerprint(state.site.with_own_names(work))
            found = (each for each in state.corrections.values() if each.workload == wanted)
            return pb.ListCorrectionsResponse(corrections=[to_message(pb.Correction, each) for each in found])

    async def Backup(self, request: pb.BackupRequest, context: Context) -> AsyncIterator[pb.BackupResponse]:
        note(self._driver, context)
        try:
            with tempfile.TemporaryDirectory(prefix="backup-", dir=self._directory) as scratch:
                copy = Path(scratch, FILE_NAME)
                await asyncio.to_thread(backup.copy, self._driver.store, copy, self._driver.clock.now())
                with copy.open("rb") as file:
                    while data := await asyncio.to_thread(file.read, 1 << 20):
                        yield pb.BackupResponse(data=data)
        except (StoreError, OSError) as error:
            await refuse_for_store(context, StoreError(str(error)))

    async def GetReport(self, request: pb.GetReportRequest, context: Context) -> pb.GetReportResponse:
        if strange := set(request.by) - set(ledger_views.GROUPINGS):
            await refuse(
                context,
                RefusalCode.INVALID,
                f"a report cannot be by {min(strange)[:40]!r}; "
                f"choose from {', '.join(ledger_views.GROUPINGS)}",
            )
        first = math.floor(_unix_s(request.since) / HOUR_S)
        last = math.ceil(_unix_s(request.until) / HOUR_S) if request.HasField("until") else 2**40
        async with self._driver.settled() as state:
            booked = await self._driver.on_disk(self._driver.store.ledger, first, last - 1)
            return ledger_views.report(
                [*booked, *ledger.running(state, first * HOUR_S, last * HOUR_S)], request.by
            )

    async def ListTeams(self, request: pb.ListTeamsRequest, context: Context) -> pb.ListTeamsResponse:
        return await ledger_views.teams(Reader(self._driver))

    async def AddWindow(self, request: pb.AddWindowRequest, context: Context) -> pb.Window:
        event = events.WindowAdded(
            tuple(request.nodes), _unix_s(request.start), _unix_s(request.end), request.reason
        )
        return await commit(self._driver, context, event, _window)

    async def RemoveWindow(
        self, request: pb.RemoveWindowRequest, context: Context
    ) -> pb.RemoveWindowResponse:
        await commit(self._driver, context, events.WindowRemoved(request.id), nothing)
        return pb.RemoveWindowResponse()

    async def ListWindows(self, request: pb.ListWindowsRequest, context: Context) -> pb.ListWindowsResponse:
        async with self._driver.settled() as state:
            return pb.ListWindowsResponse(
                windows=map(_window, sorted(state.windows.values(), key=lambda each: each.start))
            )

    async def ReloadSettings(
        self, request: pb.ReloadSettingsRequest, context: Context
    ) -> pb.ReloadSettingsResponse:
        try:
            changed = await reloading.reload(self._driver, self._read_settings)
        except InputError as error:
            note(self._driver, context, refusal=str(error))
            await refuse(context, RefusalCode.INVALID, f"{error}; nothing was changed")
        except StoreError as error:
            await refuse_for_store(context, error)
        note(self._driver, context, ", ".join(changed))
        return pb.ReloadSettingsResponse(
            changed=changed, after_restart=[each for each in changed if each in reloading.AFTER_RESTART]
        )


def _window(window: Reply) -> pb.Window:
    assert isinstance(window, Window)
    return pb.Window(
        id=window.id,
        nodes=sorted(window.nodes),
        start=timestamp(window.start),
        end=timestamp(window.end),
        reason=window.reason,
    )


def _unix_s(stamp: Timestamp) -> float:
    return stamp.seconds + stamp.nanos / 1e9


async def _member(state: State, name: str, context: Context) -> Member:
    if name not in state.fleet.members:
        await refuse(context, RefusalCode.UNKNOWN, no_such("node", name, state.fleet.members))
    return state.fleet.members[name]
