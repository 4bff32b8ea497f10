"""The scheduler's settings. `docs/running.md` has the same list for administrators."""

from dataclasses import dataclass, fields

DAY_S = 86_400.0


@dataclass(frozen=True, slots=True)
class Settings:
    # Liveness.
    beat_s: float = 1.0
    beats_per_second: int = 1000  # From the whole fleet. Beats slow down to stay under it.
    suspect_after_beats: int = 3
    patience_min_beats: int = 4
    patience_min_s: float = 5.0
    patience_max_s: float = 30.0
    probe_s: float = 0.5
    reconnect_grace_s: float = 60.0
    brake_nodes: int = 2
    brake_share: float = 0.5
    brake_s: float = 60.0

    # Stopping and restarting.
    kill_wait_s: float = 5.0
    cleanup_s: float = 30.0
    backoff_min_s: float = 1.0
    backoff_max_s: float = 60.0
    node_restarts: int = 20
    cluster_restarts: int = 100

    # What the checkpoint interval assumes until it has measurements. Llama 3's 2,048 nodes were
    # interrupted 419 times in 54 days, which is once in 264 days for a node.
    node_mtbf_s: float = 264 * DAY_S
    assumed_save_s: float = 10.0
    checkpoint_interval_max_s: float = 3600.0

    # History.
    history_s: float = 90 * DAY_S
    history_jobs: int = 1_000_000

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) <= 0:
                raise ValueError(f"{field.name.removesuffix('_s')} must be more than zero")
        if self.patience_min_s > self.patience_max_s:
            raise ValueError("patience_min must not be more than patience_max")
        if self.suspect_after_beats > self.patience_min_beats:
            raise ValueError("suspect_after_beats must not be more than patience_min_beats")
