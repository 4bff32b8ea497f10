"""The agent's settings. `docs/running.md` has the same list for administrators."""

from dataclasses import dataclass, fields


@dataclass(frozen=True, slots=True)
class Settings:
    rank_log_bytes: int = 64 << 20
    kept_logs_size_bytes: int = 10 << 30
    kept_logs_age_s: float = 14 * 86_400.0
    fence_poll_s: float = 0.5
    telemetry_s: float = 2.0
    cgroups: bool = True

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is not bool and getattr(self, field.name) <= 0:
                raise ValueError(f"{field.name.rpartition('_')[0]} must be more than zero")
