"""A job has one pool option for each pool and accelerator that could ever hold it.

What a pool cannot do, or the job's data forbids, rules it out. What the cost model only predicts, such as too
little memory, is a warning, which rules a pool out only if another has none, since the model may be wrong.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from phalanx_proto.workload import Workload
from phalanx_scheduler.cost import planner, splits
from phalanx_scheduler.cost.hardware import GIB
from phalanx_scheduler.cost.learning import fingerprint
from phalanx_scheduler.cost.site import Pool, Site
from phalanx_scheduler.model.jobs import JobSpec, Shape, Submission
from phalanx_scheduler.placement import replacement
from phalanx_scheduler.placement.candidates import Candidates
from phalanx_scheduler.placement.capacity import Capacity
from phalanx_scheduler.placement.compact import Search
from phalanx_scheduler.placement.devices import TPU_PARTS, is_tpu_host
from phalanx_scheduler.placement.fabrics import fabric_for
from phalanx_scheduler.placement.fabrics.tree import Tree
from phalanx_scheduler.placement.proposals import Fabric, Network, Pattern, Proposal, Request
from phalanx_scheduler.placement.step_model import StepModel

KEPT_MAX = 4096


@dataclass(frozen=True, slots=True, eq=False)
class PoolOption:
    """A pool option is one job on one pool: its shape there, the fabric, and the model of its step."""

    shape: Shape  # The shape has its pool and its accelerator filled in.
    pool: Pool | None
    fabric: Fabric
    step_model: StepModel | None = None
    warning: str = ""
    workload: str = ""  # The cost model's corrections are kept under this fingerprint.

    @property
    def name(self) -> str:
        return self.shape.pool or self.shape.accelerator or "the nodes of no pool"

    @property
    def kind(self) -> tuple[str | None, str]:
        return self.shape.pool, self.shape.accelerator

    @property
    def takes_any_nodes(self) -> bool:
        """Return whether any nodes of the pool will do, if there are enough."""
        return not self.fabric.rigid and self.shape.segment == 1

    def propose(
        self,
        candidates: Candidates,
        network: Network,
        prefer: tuple[str, ...] = (),
        *,
        first_fit: bool = False,
    ) -> Iterator[Proposal]:
        if candidates.total >= self.shape.nodes:
            pattern = self.step_model.pattern if self.step_model else Pattern()
            yield from self.fabric.propose(Request(candidates, network, pattern, prefer, first_fit))

    def patch(
        self, candidates: Candidates, network: Network, earlier: list[str], prefer: tuple[str, ...]
    ) -> Proposal | None:
        """Propose a gang's earlier placement again. A rigid fabric sees to that in its own proposals."""
        if not isinstance(self.fabric, Tree):
            return None
        pattern = self.step_model.pattern if self.step_model else Pattern()
        nodes = replacement.patched(earlier, candidates, network.layout.chains, prefer)
        return self.fabric.weigh(nodes, Request(candidates, network, pattern)) if nodes else None

    def first(
        self, candidates: Candidates, network: Network, prefer: tuple[str, ...] = ()
    ) -> Proposal | None:
        return next(self.propose(candidates, network, prefer), None)


@dataclass(slots=True)
class Feasibility:
    options: list[PoolOption] = field(default_factory=list)
    # This says why each other pool is ruled out, by its name. Pools that are only too small are left out.
    ruled_out: dict[str, str] = field(default_factory=dict)


class _Requirements(NamedTuple):
    """This is all that an option may depend on, besides the shape. `_key` must cover every field."""

    workload: Workload | None
    data: tuple[str, ...]
    names_pool: bool
    names_segment: bool


def _key(job: Submission, shape: Shape) -> tuple[object, ...]:
    """Return the cache key. `needs` is stored, so it is trusted only for the workload, data and total."""
    return shape, job.needs, bool(job.spec.pool), bool(job.spec.segment)


def placement_key(spec: JobSpec) -> str:
    """Return a digest of what affects the job's placement besides its shape, or "" if nothing does.

    The amounts of a deadline and a budget are left out, since they change no option and are seldom equal.
    """
    has_goals = spec.deadline_s is not None, spec.budget is not None
    # The shape does not tell a segment of 1 from none.
    is_ungrouped = spec.workload is not None and spec.segment == 1
    requirements = (
        spec.workload,
        spec.data,
        spec.objective,
        *has_goals,
        _total_to_spread(spec),
        is_ungrouped,
    )
    return hashlib.sha256(repr(requirements).encode()).hexdigest()[:16] if any(requirements) else ""


class PoolOptions:
    """This caches each job's options until the known nodes change. A new cluster file needs a new one."""

    def __init__(self, site: Site, known: Capacity) -> None:
        self._site, self._known, self._version = site, known, known.version
        self._order = {pool.name: place for place, pool in enumerate(site.pools)}
        self._feasibilities: dict[tuple[object, ...], Feasibility] = {}
        self._made: dict[tuple[object, ...], PoolOption | str] = {}
        self._step_models: dict[tuple[object, ...], StepModel | None] = {}
        self._fabrics: dict[tuple[object, ...], Fabric] = {}
        self._last_job: Submission | None = None
        self._last_options: list[PoolOption] = []

    def of(self, job: Submission) -> list[PoolOption]:
        # One decision asks several times about one job, and a shape is slow to hash.
        if job is not self._last_job or self._version != self._known.version:
            self._last_job, self._last_options = job, self.feasibility(job).options
        return self._last_options

    def feasibility(self, job: Submission) -> Feasibility:
        if self._version != self._known.version or max(len(self._made), len(self._feasibilities)) > KEPT_MAX:
            self._version, self._feasibilities, self._made = self._known.version, {}, {}
            self._last_job = None
        if (found := self._feasibilities.get(key := _key(job, job.shape))) is None:
            found = self._feasibilities[key] = Feasibility()
            for shape in self._typed(job):
                if isinstance(option := self._option(job, shape), PoolOption):
                    found.options.append(option)
                elif option:
                    found.ruled_out[shape.pool or shape.accelerator or "the nodes of no pool"] = option
            found.options = [option for option in found.options if not option.warning] or found.options
        return found

    def resized(self, job: Submission, option: PoolOption, nodes: int) -> PoolOption | None:
        if nodes == option.shape.nodes:
            return option
        found = self._option(job, replace(option.shape, nodes=nodes, segment=job.shape.segment))
        return found if isinstance(found, PoolOption) else None

    def _typed(self, job: Submission) -> Iterator[Shape]:
        shape, total = job.shape, _total_to_spread(job.spec)
        largest: dict[tuple[str, str], int] = {}
        for resources in self._known.by_resources:
            if shape.pool in (None, resources.pool) and shape.accelerator in ("", resources.accelerator):
                kind = resources.pool, resources.accelerator if shape.gpus_per_node else shape.accelerator
                largest[kind] = max(largest.get(kind, 0), resources.total.gpus)
        for pool, accelerator in sorted(largest, key=lambda kind: (self._order.get(kind[0], -1), kind)):
            typed, most = replace(shape, pool=pool, accelerator=accelerator), largest[pool, accelerator]
            if total and most:
                each = next(each for each in range(min(most, total), 0, -1) if total % each == 0)
                typed = replace(typed, nodes=total // each, gpus_per_node=each)
            if typed.gpus_per_node <= most:
                yield typed

    def _option(self, job: Submission, shape: Shape) -> PoolOption | str:
        """Return the option, or why there is none. The reason is empty if the pool is too small."""
        if (key := _key(job, shape)) not in self._made:
            spec = job.spec
            requirements = _Requirements(spec.workload, spec.data, bool(spec.pool), bool(spec.segment))
            self._made[key] = self._make(requirements, shape)
        return self._made[key]

    def _make(self, requirements: _Requirements, shape: Shape) -> PoolOption | str:
        if shape.pool in shape.closed_pools:
            return "its time limit is longer than the site allows there"
        pool = self._site.pool(shape.pool or "", shape.accelerator)
        key = shape.pool, shape.accelerator, bool(shape.gpus_per_node)
        fabric = self._fabrics.get(key) or self._fabrics.setdefault(key, fabric_for(pool, shape))
        option = PoolOption(replace(shape, segment=min(shape.segment, shape.nodes)), pool, fabric)
        if Candidates(self._known, shape).total < shape.nodes:
            is_odd = is_tpu_host(shape.accelerator, shape.gpus_per_node) and shape.gpus_per_node not in (
                0,
                *TPU_PARTS,
                8,
            )
            return "a task takes a whole TPU host, or 1, 2 or 4 of its chips" if is_odd else ""
        if (
            problem := fabric.problem(shape)
            or _data_problem(self._site, requirements.data, pool)
            or _size_problem(option)
        ):
            return problem
        if not self._could_hold(option):
            return "" if option.takes_any_nodes else "its nodes are not wired so as to hold that"
        if pool and pool.growth and not (shape.gpus_per_node or requirements.names_pool):
            return replace(option, warning="keeps accelerators on that it does not use")
        return self._with_workload(requirements, option)

    def _could_hold(self, option: PoolOption) -> bool:
        known = Candidates(self._known, option.shape)
        if option.fabric.rigid:
            return option.first(known, Network(self._known)) is not None
        return Search(known, grain=option.shape.segment).most_nodes() >= option.shape.nodes

    def _with_workload(self, requirements: _Requirements, option: PoolOption) -> PoolOption:
        shape, pool = option.shape, option.pool
        if not (requirements.workload and pool and shape.gpus_per_node):
            return option
        work, chip, ideal = (
            self._site.with_own_names(requirements.workload),
            pool.system.accelerator,
            option.fabric.ideal(shape),
        )
        count = shape.nodes * shape.gpus_per_node
        if reason := planner.unsuitable(work, chip):
            return replace(option, warning=f"has no prediction on {chip.name}: {reason}")
        if (
            key := (repr(work), option.kind, shape.nodes, shape.gpus_per_node, ideal)
        ) not in self._step_models:
            if len(self._step_models) >= KEPT_MAX:
                self._step_models.clear()
            self._step_models[key] = StepModel.best(work, pool.system, shape, ideal)
        if (step_model := self._step_models[key]) is None:
            return replace(
                option,
                warning=f"has no prediction on {count:,} x {chip.name}: {splits.why_none(work, count)}",
            )
        option = replace(option, step_model=step_model, workload=fingerprint(work))
        if step_model.group_nodes > 1 and shape.segment % step_model.group_nodes:
            grouped = replace(option, shape=replace(shape, segment=step_model.group_nodes))
            if (
                not requirements.names_segment
                and step_model.group_nodes <= ideal.domain_nodes
                and self._could_hold(grouped)
            ):
                option = grouped
            elif shape.segment < shape.nodes or step_model.group_nodes > ideal.domain_nodes:
                option = replace(
                    option, warning="has tensor or expert groups that reach beyond one scale-up domain"
                )
        if (memory_gb := step_model.memory_bytes / GIB) > chip.memory_gb:
            warning = (
                f"is predicted to need {memory_gb:,.0f} GiB of each {chip.name}, which has {chip.memory_gb:g}"
            )
            return replace(option, warning=warning)
        return option


def _total_to_spread(spec: JobSpec) -> int | None:
    """Return the job's total of GPUs, if the job can run with that total spread differently."""
    adapts = spec.workload or spec.proc_per_gpu or spec.slice
    return spec.total_gpus if adapts and not spec.nodes else None


def _data_problem(site: Site, datasets: tuple[str, ...], pool: Pool | None) -> str | None:
    here = pool.site if pool else ""
    for name in datasets:
        if (data := site.datasets.get(name)) is None:
            return f"the cluster file has no data set {name}"
        if here in data.at:
            continue
        if not data.may_leave:
            return f"{name} may not leave {', '.join(data.at)}"
        if not (here and site.stage_command):
            return f"{name} is at {', '.join(data.at)}, and no staging command can bring it there"
    return None


def _size_problem(option: PoolOption) -> str | None:
    shape, growth = option.shape, option.pool.growth if option.pool else None
    if shape.nodes % shape.segment:
        return f"{shape.nodes:,} nodes are no multiple of the segment of {shape.segment:,}"
    if growth and growth.most is not None and shape.nodes > growth.most:
        return f"it may grow to only {growth.most:,} nodes"
    return None
