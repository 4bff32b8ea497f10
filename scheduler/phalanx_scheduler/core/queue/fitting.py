"""This module finds where a job could start now, and whether it should rather wait for a better pool.

Every start goes through `choose_now`, and so honours reservations, quotas and budgets of power. `fits_now`
finds the best placement in each pool, and the job's goal then picks among the pools.

A wait that is only a guess counts for at least as long as the job has waited already, so a job that wants to
end soon gives up on a pool that keeps it waiting.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from phalanx_proto.protocol import Cause
from phalanx_scheduler.core.lifecycle import maintenance, power, team_reservations
from phalanx_scheduler.core.queue import (
    backfill,
    confinement,
    move_plans,
    node_filters,
    pricing,
    quotas,
    reserving,
)
from phalanx_scheduler.core.queue.pricing import TOLERANCE, Goal
from phalanx_scheduler.core.queue.quotas import QuotaStatus
from phalanx_scheduler.core.records.attempts import GUESS_MIN_S
from phalanx_scheduler.core.records.reservations import (
    PlacementLater,
    PlacementNow,
    Purpose,
    Reservation,
    Reservations,
)
from phalanx_scheduler.core.site import staging
from phalanx_scheduler.core.state import State
from phalanx_scheduler.model.attempts import Quote
from phalanx_scheduler.model.jobs import Job
from phalanx_scheduler.model.settings import Placing
from phalanx_scheduler.placement.candidates import Candidates
from phalanx_scheduler.placement.compact import Search
from phalanx_scheduler.placement.pool_options import PoolOption
from phalanx_scheduler.placement.proposals import Proposal

T = TypeVar("T")


def choose_now(
    state: State, job: Job, reservations: Reservations, old: Reservation | None = None
) -> PlacementNow | PlacementLater | None:
    """Choose where the job starts now, or a better pool to wait for. Return None if no pool has room.

    Borrowed quota may be taken back, so it is used only if nothing else is free.
    """
    if not (fits := fits_now(state, job, reservations)):
        return None
    if len(state.pool_options.of(job.submission)) == 1:
        return _with_earlier_choice(state, job, fits[0].placement)
    goal, safe = (
        pricing.goal(state, job),
        [each.placement for each in fits if each.quota_status is not QuotaStatus.BORROWED],
    )
    placement = pick_best(goal, safe or [each.placement for each in fits], lambda each: each.quote)
    assert placement is not None
    others = [
        placement.runner_up,
        *(each.placement.quote for each in fits if each.placement is not placement),
    ]

    with_room, later_placements = {each.placement.option.kind for each in fits}, []
    is_bound = bool(job.status.freed or job.status.moves_to)
    for option, quota_status in quotas.allowed(state, job, reservations).items():
        if option.kind in with_room or is_bound or (safe and quota_status is QuotaStatus.BORROWED):
            continue
        could_win = goal.prefers(pricing.Pricer(state, job, option, []).after(0), placement.quote)
        if (could_win or job.submission.needs) and (
            found := _plan_wait(state, job, option, reservations, old)
        ):
            later_placements.append(found._replace(quote=_with_bucket_wait(state, job, found)))
    awaited = pick_best(goal, later_placements, lambda each: each.quote)
    if awaited and goal.prefers(awaited.quote, placement.quote):
        return awaited._replace(passed_over=placement.quote)
    others += [each.quote for each in later_placements]
    return _with_earlier_choice(
        state, job, placement._replace(runner_up=pick_best(goal, filter(None, others), lambda each: each))
    )


def only_option(state: State, job: Job) -> PoolOption | None:
    """Return the job's only pool option if it needs no data or new nodes, as then no price matters."""
    options = state.pool_options.of(job.submission)
    if len(options) != 1 or job.spec.data or (options[0].pool and options[0].pool.growth):
        return None
    return options[0]


def choose_later(
    state: State, job: Job, reservations: Reservations, old: Reservation | None = None
) -> PlacementLater | None:
    """Choose what a job that has room nowhere should wait for."""
    options = sorted(
        quotas.allowed(state, job, reservations), key=lambda option: not old or option.shape != old.shape
    )
    found = (_plan_wait(state, job, option, reservations, old) for option in options)
    later_placements = [
        each for each in found if each and (each.reservation or staging.missing(state, job, each.option))
    ]

    def with_switching_cost(later_placement: PlacementLater) -> Quote:
        """Halve the wait for the reserved pool, since a change throws away the room built up."""
        is_old = old and later_placement.option.shape == old.shape
        return (
            replace(later_placement.quote, wait_s=later_placement.quote.wait_s / 2)
            if is_old
            else later_placement.quote
        )

    return pick_best(pricing.goal(state, job), later_placements, with_switching_cost)


def pick_best(goal: Goal, choices: Iterable[T], quote_of: Callable[[T], Quote]) -> T | None:
    """Return the first of the choices, unless a later one is clearly better."""
    chosen = None
    for option in choices:
        if chosen is None or goal.prefers(quote_of(option), quote_of(chosen)):
            chosen = option
    return chosen


def _plan_wait(
    state: State, job: Job, option: PoolOption, reservations: Reservations, old: Reservation | None
) -> PlacementLater | None:
    """Work out how long the job would wait for one pool, and what it would reserve there."""
    reservation = reserving.reserve(state, job, option, reservations, old)
    lacks_data = bool(staging.missing(state, job, option))
    is_stuck = reservation is not None and reservation.at <= state.now and not lacks_data
    if (booting := reserving.plan_scale_up(state, job, option, reservations)) and (
        reservation is None or reservation.guessed_nodes or is_stuck or booting.at < reservation.at
    ):
        reservation, is_stuck = booting, False
    if reservation:
        at, is_rough = reservation.at, bool(reservation.guessed_nodes) or is_stuck
    else:
        shapes = ((each.shape, each.at) for each in reservations.in_order if each.shape)
        ahead = [at for shape, at in shapes if (shape.pool, shape.accelerator) == option.kind]
        if not ahead or Candidates(state.fleet.usable, option.shape).total < option.shape.nodes:
            return None
        at, is_rough = max(ahead) + state.shares.usual_run_s(job.account), True
    wait_s = at - state.now
    if is_rough:
        wait_s = max(wait_s, GUESS_MIN_S, state.now - job.waits_since)
    nodes = list(reservation.nodes) if reservation else []
    return PlacementLater(
        option, pricing.Pricer(state, job, option, nodes).after(wait_s), None if lacks_data else reservation
    )


def _with_bucket_wait(state: State, job: Job, later_placement: PlacementLater) -> Quote:
    """Add to a quote the wait of the jobs behind this one.

    Counting their turns too keeps a slower pool from standing idle.
    """
    bucket, shape, quote = state.queue.bucket_for(job), later_placement.option.shape, later_placement.quote
    behind = bucket.size - 1 if bucket and job.id in state.jobs else 0
    rounds = behind * shape.nodes // max(1, Candidates(state.fleet.known, shape).total)
    return replace(quote, wait_s=quote.wait_s + rounds * quote.run_s)


def _with_earlier_choice(state: State, job: Job, placement: PlacementNow) -> PlacementNow:
    """Add to the placement the quotes of what the job chose to wait for, and of what it passed over."""
    awaited, quote = job.status.awaited, placement.quote
    if quote.length_known:
        placement = placement._replace(warning=pricing.warning(state, job, quote))
    if awaited is None or (awaited.pool, awaited.accelerator) != (quote.pool, quote.accelerator):
        return placement
    quote = replace(
        quote, wait_s=awaited.wait_s, staging_s=awaited.staging_s, egress_cost=awaited.egress_cost
    )
    return placement._replace(quote=quote, runner_up=job.status.passed_over or placement.runner_up)


PROPOSALS_MAX = 32
NODES_WEIGHED_MAX = 24_000  # This bounds the nodes of all the proposals for one gang together.


class Fit(NamedTuple):
    placement: PlacementNow
    quota_status: QuotaStatus
    preferences_dropped: int  # The job had to give up this many of its preferences to avoid nodes.


def fits_now(state: State, job: Job, reservations: Reservations) -> list[Fit]:
    """Return the best placement in each pool that has room. Among equal prices, the first is to be taken."""
    free = state.fleet.free
    options = [
        option
        for option in state.pool_options.of(job.submission)
        if free.fit_index(option.shape).counts[free.root] >= option.shape.nodes
        and not staging.missing(state, job, option)
    ]
    if not options:
        return []
    fitter = _Fitter(state, job, reservations)
    found = list(filter(None, map(fitter.largest, options)))
    return sorted(found, key=fitter.sort_key) if len(found) > 1 else found


def _is_own(reservation: Reservation, job: Job) -> bool:
    """Return whether the reservation is the job's. The jobs of one move share theirs."""
    return reservation.job_id == job.id or (
        reservation.purpose is Purpose.MOVING and bool(job.status.moves_to)
    )


class _Fitter:
    """A fitter searches the free nodes for one job."""

    def __init__(self, state: State, job: Job, reservations: Reservations) -> None:
        self._state, self._job, self._reservations = state, job, reservations
        self._gone_at = backfill.gone_at(state, job)
        self._windows, self._later_windows = maintenance.in_the_way(state, job)
        self._network = state.network
        if reservations.has_ports:
            ports = {port: each.job_id for each in self._closed() for port in each.ports}
            self._network = state.network.with_ports(ports)
        self._shut_out = node_filters.closed_to_retry(state, job).union(
            node_filters.closed_to_cpu_job(state, job, reservations),
            confinement.lacking_runtime(state, job),
            confinement.taken_by_other_accounts(state, job),
            team_reservations.closed_nodes(state, job),
        )
        self._ready = (*job.status.spares, *filter(None, [state.companions.warm_idle.get(job.id)]))
        self._kept = (*job.status.keep, *self._ready)

    def _closed(self) -> list[Reservation]:
        return list(filter(self._is_closed, self._reservations.in_order))

    def _is_closed(self, reservation: Reservation) -> bool:
        is_own = _is_own(reservation, self._job)
        return not is_own and backfill.is_closed(self._state, reservation, self._job, self._gone_at)

    def largest(self, least: PoolOption) -> Fit | None:
        """Return the largest placement in one pool. Only an elastic job has more than one size."""
        state, job, reservations = self._state, self._job, self._reservations
        if (status := quotas.status(state, job, least.shape, reservations)) is None:
            return None
        nodes_with_room = state.fleet.free.fit_index(least.shape).nodes
        kept = (
            {node: reservations.by_node[node] for node in reservations.by_node.keys() & nodes_with_room}
            if reservations.by_node
            else {}
        )
        closed = set(filter(self._is_closed, set(kept.values())))
        barred = frozenset([node for node in kept if kept[node] in closed])
        barred = barred.union(
            self._shut_out & nodes_with_room, *[each.nodes & nodes_with_room for each in self._windows]
        )
        if job.status.moves_to:
            barred |= nodes_with_room.difference(job.status.moves_to)
        if len(nodes_with_room) - len(barred) < least.shape.nodes:
            return None
        has_budgets = bool(power.limits(state))
        search_key = (
            least,
            barred,
            power.device_watts(job, least),
            (has_budgets or reservations.has_ports) and self._gone_at,
            job.spec.preemptible,
            (has_budgets or reservations.has_ports)
            and reservations.of(job.id)
            and job.id,  # The job's own reservation is open to it.
        )
        if search_key in reservations.no_room:
            return None
        reserved = [node for node in kept if not _is_own(kept[node], job)]
        # Budgets of power seldom bind, and seeing that they do not is cheaper than working out the caps.
        is_capped = has_budgets and job.spec.min_nodes
        found = None if is_capped else self._sized(least, status, barred, reserved, {})
        if has_budgets and (
            job.spec.min_nodes or (found and not power.allows(state, job, found.placement, reservations))
        ):
            found = self._sized(
                least, status, barred, reserved, power.caps_on_free(state, job, least, self._closed())
            )
        if not (found or job.spec.min_nodes):
            reservations.no_room.add(search_key)
        return found

    def _sized(
        self,
        least: PoolOption,
        least_status: QuotaStatus,
        barred: frozenset[str],
        reserved: list[str],
        caps: dict[str, int],
    ) -> Fit | None:
        state, job = self._state, self._job
        for nodes in self._sizes(least, barred, caps):
            quota_status: QuotaStatus | None = least_status
            if nodes != least.shape.nodes:
                shape = replace(least.shape, nodes=nodes)
                quota_status = quotas.status(state, job, shape, self._reservations)
            # A job that preempted others to reclaim its quota must not then borrow, or they would preempt it
            # in turn.
            if quota_status is None or (
                quota_status is QuotaStatus.BORROWED and job.status.freed and nodes > least.shape.nodes
            ):
                continue
            option = state.pool_options.resized(job.submission, least, nodes)
            if option and (found := self._place_with_preferences(option, barred, reserved, caps)):
                return Fit(found[0], quota_status, found[1])
        return None

    def sort_key(self, fit: Fit) -> tuple[int, ...]:
        free, nodes = self._state.fleet.free, fit.placement.proposal.nodes
        return (
            fit.preferences_dropped,
            set(self._kept).isdisjoint(nodes),
            fit.quota_status is not QuotaStatus.OWN,
            -len(nodes) if self._job.spec.min_nodes else 0,
            len({free.chains[node][-1] for node in nodes}),
            sum(free.chains[node][-1].nodes[node].free.gpus for node in nodes),
        )

    def _sizes(self, least: PoolOption, barred: frozenset[str], caps: dict[str, int]) -> range:
        state, job, shape = self._state, self._job, least.shape
        most, step = job.most_nodes if job.spec.min_nodes else shape.nodes, job.spec.node_multiple or 1
        if most > shape.nodes:
            most = min(
                most, Search(Candidates(state.fleet.free, shape, without=barred, caps=caps)).most_nodes()
            )
            if job.status.claim_until and not job.status.freed and (last := state.history.last.get(job.id)):
                # A recovering job has a claim only to as many nodes as it had.
                claimed = len(last.tasks)
                if last.cause is Cause.RESIZED:
                    claimed += len(job.status.spares)
                most = min(most, claimed)
        return range(max(shape.nodes, most - most % step), shape.nodes - 1, -step)

    def _place_with_preferences(
        self, option: PoolOption, barred: frozenset[str], reserved: list[str], caps: dict[str, int]
    ) -> tuple[PlacementNow, int] | None:
        """Place the job away from nodes that are reserved, in doubt, or short of CPUs or memory.

        The preferences are dropped one by one until the job fits. Return the placement and how many were.
        """
        state, job, fleet = self._state, self._job, self._state.fleet
        distrusted: set[str] = set()
        if not state.settings.health.observe_only:
            distrusted = (
                fleet.avoided_by_all | fleet.avoided_by_gangs
                if option.shape.nodes > 1
                else fleet.avoided_by_all
            )
        unwanted = set(reserved).union(*[each.nodes for each in self._later_windows])
        avoided, tried = [job.status.avoid, distrusted, self._short_nodes(option), unwanted], None
        if state.settings.policy.reservations and (own := team_reservations.own_nodes(state, job)):
            # The team's own nodes go first, since nobody else can use them.
            avoided.append(fleet.free.fit_index(option.shape).nodes - own)
        for preferences_dropped in range(len(avoided) + 1):
            without = barred.union(*avoided[: len(avoided) - preferences_dropped])
            if len(without) != tried:
                tried, candidates = (
                    len(without),
                    Candidates(fleet.free, option.shape, without=without, caps=caps),
                )
                first_fit = state.settings.placing is Placing.FIRST_FIT
                proposals = option.propose(candidates, self._network, self._kept, first_fit=first_fit)
                if placement := self._best(option, proposals):
                    return self._patched_unless_worse(placement, candidates), preferences_dropped
        return None

    def _patched_unless_worse(self, fresh: PlacementNow, candidates: Candidates) -> PlacementNow:
        """A recovering gang only replaces what it has lost, unless a move would pay for itself."""
        state, job, option = self._state, self._job, fresh.option
        last = state.history.last.get(job.id)
        is_recovering = job.status.claim_until and not job.status.moves_to
        if not (last and is_recovering and state.settings.placing is Placing.PRICED):
            return fresh
        proposal = option.patch(candidates, self._network, list(last.tasks), self._ready)
        if proposal is None or proposal.nodes == fresh.proposal.nodes:
            return fresh
        quote = pricing.Pricer(state, job, option, proposal.nodes).of(proposal)
        # A move gives up the warm start, and the snapshots may be slow to follow or may not.
        move_s = job.status.cold_startup_s if job.status.warm_after else 0.0
        move_s += max(0.0, (last.snapshot_at or 0.0) - (last.checkpoint_at or last.placed_at))
        slower_s = quote.network_s - fresh.quote.network_s
        switches = [move_plans.switches_used(state, each.nodes) for each in (proposal, fresh.proposal)]
        if not option.step_model and switches[0] > switches[1]:  # It may run for as long again as it has.
            slower_s = state.settings.queue.scatter_slowdown * min(
                job.status.run_s, job.time_left_s or math.inf
            )
        if slower_s > move_s + TOLERANCE * quote.run_s:
            return fresh._replace(runner_up=quote)
        return self._with_lenders(PlacementNow(option, proposal, quote))

    def _short_nodes(self, option: PoolOption) -> set[str]:
        """Return the nodes on which the job would get less than its default share."""
        shape, by_resources = option.shape, self._state.fleet.free.by_resources
        if not shape.gpus_per_node:
            return set()
        return set[str]().union(
            *[
                nodes
                for resources, nodes in by_resources.items()
                if resources.fits(shape) and resources.shortchanges(shape)
            ]
        )

    def _best(self, option: PoolOption, proposals: Iterator[Proposal]) -> PlacementNow | None:
        """Pick the best proposal. With no workload to go by it is the first, which leaves the most room."""
        if (first := next(proposals, None)) is None:
            return None
        pricer = pricing.Pricer(self._state, self._job, option, first.nodes)
        best, runner_up = PlacementNow(option, first, pricer.of(first)), None
        if not (option.step_model and self._state.settings.placing is Placing.PRICED):
            return self._with_lenders(best)
        goal, more = (
            pricing.goal(self._state, self._job),
            min(PROPOSALS_MAX, max(4, NODES_WEIGHED_MAX // option.shape.nodes)),
        )
        for proposal in itertools.islice(proposals, more):
            quote = pricer.of(proposal)
            if goal.prefers(quote, best.quote):
                best, runner_up = PlacementNow(option, proposal, quote), best.quote
            elif runner_up is None or goal.prefers(quote, runner_up):
                runner_up = quote
            if best.quote.network_s <= TOLERANCE * best.quote.run_s:
                break
        return self._with_lenders(best._replace(runner_up=runner_up))

    def _with_lenders(self, placement: PlacementNow) -> PlacementNow:
        """Record which blocked jobs the placement goes ahead of, and whether by backfill or by borrowing."""
        state, job, nodes = self._state, self._job, placement.proposal.nodes
        if not (self._reservations.in_order or job.status.claim_until):
            return placement
        lenders = {
            each.job_id: each
            for each in filter(None, map(self._reservations.by_node.get, nodes))
            if not _is_own(each, job)
        }
        ends_at = backfill.ends_at(state, job)
        guest_of = [lender for lender, each in lenders.items() if ends_at > backfill.needed_at(state, each)]
        backfilled = len(guest_of) < len(lenders)
        head = self._reservations.queue_heads.get(placement.option.kind, job.id)
        if head != job.id and head not in lenders and backfill.may_borrow_nodes(state, job):
            guest_of.append(head)
        # A restart keeps the old promises.
        if job.status.claim_until and (last := state.history.last.get(job.id)):
            promised = last.guest_of if job.spec.preemptible else ()  # The job may have been updated since.
            guest_of += [
                lender for lender in promised if lender in state.queue.jobs and lender not in guest_of
            ]
            backfilled |= last.backfilled
        if not (backfilled or guest_of):
            return placement
        return placement._replace(backfilled=backfilled, guest_of=tuple(guest_of))
