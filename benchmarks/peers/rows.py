"""What is compared with what, and the targets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.peers import hyperqueue, phalanx, slurm
from benchmarks.peers.recovery import Fault, freeze_node, kill_node, kill_rank
from benchmarks.peers.work import CLIENTS, GANG, WAITING_JOBS
from benchmarks.support import plain_trainer

PEERS = SLURM, HYPERQUEUE = "Slurm", "HyperQueue"
# Patience grows with the work at stake only up to 30 s, so ten minutes of it fare the same as this.
UNSAVED_S = 35


@dataclass(frozen=True, slots=True)
class Rival:
    peer: str  # Empty for a yardstick that needs no peer.
    label: str
    measure: Callable[[], float]
    target: float | None = None  # For our figure over its: the most for a time, and the least for a rate.


@dataclass(frozen=True, slots=True)
class Row:
    name: str  # By which it is chosen. Rows may share one.
    title: str
    measure: Callable[[], float]
    rivals: tuple[Rival, ...]
    is_rate: bool = False


def rows(unsaved_s: int) -> list[Row]:
    return [*_starts(), *_rates(), *_recoveries(unsaved_s), *_listings()]


def _starts() -> list[Row]:
    alone = (
        Rival(SLURM, "`srun`", partial(slurm.srun_s, 1), 1 / 2),
        Rival(SLURM, "`sbatch`", partial(slurm.sbatch_s, 1), 1 / 20),
        Rival(HYPERQUEUE, HYPERQUEUE, hyperqueue.start_s),
    )
    gang = (
        Rival(SLURM, "`srun`", partial(slurm.srun_s, GANG), 1),
        Rival(SLURM, "`sbatch`", partial(slurm.sbatch_s, GANG)),
    )
    return [
        Row("start", "Submit to start", partial(phalanx.start_s, 1), alone),
        Row("gang", "The same, for a gang of four nodes", partial(phalanx.start_s, GANG), gang),
    ]


def _rates() -> list[Row]:
    def trivial(title: str, as_array: bool) -> Row:
        rivals = (
            Rival(SLURM, SLURM, partial(slurm.jobs_per_s, as_array), 5),
            Rival(HYPERQUEUE, HYPERQUEUE, partial(hyperqueue.jobs_per_s, as_array), 1),
        )
        return Row("throughput", title, partial(phalanx.jobs_per_s, as_array), rivals, is_rate=True)

    singly = (
        Rival("", "The goal", lambda: 2000, 1),
        Rival(SLURM, "`sbatch`, not durable", lambda: slurm.long_queue()[0]),
    )
    batched = (Rival("", "The goal", lambda: 10_000, 1),)
    return [
        trivial("Trivial jobs completed, submitted one by one", as_array=False),
        trivial("The same, as one array", as_array=True),
        Row("submit", f"Durable submissions, {CLIENTS} clients", phalanx.submissions_per_s, singly, True),
        Row(
            "submit",
            f"The same, from {CLIENTS} threads of one client",
            partial(phalanx.submissions_per_s, 1),
            singly[:1],
            True,
        ),
        Row("batch", "The same, in batches from one client", lambda: phalanx.long_queue()[0], batched, True),
    ]


def _recoveries(unsaved_s: int) -> list[Row]:
    def row(name: str, title: str, fault: Fault, target: float | None, *others: Rival, **how: object) -> Row:
        requeue = Rival(SLURM, "Slurm's requeue", partial(slurm.recovery_s, fault), target)
        return Row(name, title, partial(phalanx.recovery_s, fault, **how), (requeue, *others))

    loop = Rival(SLURM, "A shell loop round `srun`", partial(slurm.recovery_s, kill_rank, slurm.LOOP))
    own_files = (plain_trainer.__file__,)
    return [
        row("rank", "Recovery from a killed rank", kill_rank, 1 / 20, loop),
        row("killed", "Recovery from a killed node", kill_node, 0.4),
        row("killed", "The same, tuned", kill_node, 1 / 8, settings=phalanx.TUNED),
        row("killed", "Untuned, for a script with its own files", kill_node, None, program=own_files),
        row("frozen", "Recovery from a frozen node", freeze_node, 0.4),
        row("frozen", "The same, tuned", freeze_node, 1 / 8, settings=phalanx.TUNED),
        row("unsaved", f"A killed node, with {unsaved_s} s unsaved", kill_node, None, unsaved_s=unsaved_s),
        row("unsaved", f"A frozen node, with {unsaved_s} s unsaved", freeze_node, None, unsaved_s=unsaved_s),
    ]


def _listings() -> list[Row]:
    squeue = (Rival(SLURM, "`squeue`", lambda: slurm.long_queue()[1], 1),)
    command, imports, empty = (partial(lambda n: phalanx.command_s()[n], n) for n in range(3))
    floor = Rival("", "Importing grpc and Typer", imports, 1.3)
    parser = Rival("", "An empty Typer command, with grpc and protobuf", empty)
    return [
        Row("list", f"Listing {WAITING_JOBS:,} waiting jobs", lambda: phalanx.long_queue()[1], squeue),
        Row("command", "`phalanx jobs`, as a whole process", command, (floor, parser)),
    ]
