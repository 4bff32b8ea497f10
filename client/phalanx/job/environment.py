"""What a rank learns from its environment variables."""

from binascii import crc32
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .fence import Holder


class Environment(NamedTuple):
    rank: int
    world_size: int
    launch: str  # Equal on ranks that were started together. A later launch usually differs, but may not.
    directory: Path
    holder: Holder | None  # None outside Phalanx, as are the rest.
    reports: str | None
    notices: str | None
    save_address: tuple[str, int] | None
    owner: str
    save_key: str = ""  # Only the job's own processes know this.
    series: str = ""  # An adapter keeps the saves of each training run in this folder below the directory.

    @property
    def saves(self) -> Path:
        return self.directory / self.series

    @classmethod
    def parse(cls, variables: Mapping[str, str]) -> "Environment":
        if "SLURM_STEP_ID" in variables and "PHALANX_STEP_ADDRESS" in variables:
            names = {
                "RANK": "SLURM_PROCID",
                "WORLD_SIZE": "SLURM_NTASKS",
                "MASTER_ADDR": "PHALANX_STEP_ADDRESS",
            }
            variables = {
                **{ours: variables[its] for ours, its in names.items() if its in variables},
                **variables,
            }
        rank, world_size = _integer(variables, "RANK", 0), _integer(variables, "WORLD_SIZE", 1)
        if not 0 <= rank < world_size:
            raise ValueError(f"RANK is {rank}, which does not fit a WORLD_SIZE of {world_size}.")
        holder = None
        if job_id := _integer(variables, "PHALANX_JOB_ID", 0):
            attempt = _integer(variables, "PHALANX_ATTEMPT", 1)
            holder = Holder(variables.get("PHALANX_CLUSTER_ID", ""), job_id, attempt)
        save_port = _integer(variables, "PHALANX_SAVE_PORT", 0)
        return cls(
            rank=rank,
            world_size=world_size,
            launch=_launch(variables, world_size),
            directory=Path(variables.get("PHALANX_CHECKPOINT_DIR") or "phalanx-checkpoints").absolute(),
            holder=holder,
            reports=variables.get("PHALANX_REPORTS"),
            notices=variables.get("PHALANX_NOTICES"),
            save_address=(variables.get("MASTER_ADDR", "127.0.0.1"), save_port) if save_port else None,
            owner=variables.get("PHALANX_OWNER", ""),
            save_key=variables.get("PHALANX_SAVE_KEY", ""),
        )


def _launch(variables: Mapping[str, str], world_size: int) -> str:
    names = ["WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]
    # Each node's torchrun counts its own restarts, so on several nodes the counts can differ.
    if _integer(variables, "LOCAL_WORLD_SIZE", 0) == world_size:
        names.append("TORCHELASTIC_RESTART_COUNT")
    return f"{crc32(ascii([variables.get(name) for name in names]).encode()):08x}"


def _integer(variables: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(variables.get(name) or default)
    except ValueError:
        raise ValueError(f"{name} must be a whole number, not {variables[name]!r}.") from None
