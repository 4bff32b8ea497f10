"""Whose fault each signal is, and what to do about it. The rules are data: see `rules.yaml`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from phalanx.inputs import settings
from phalanx_agent.health.signals import Signal

BUILT_IN = Path(__file__).with_name("rules.yaml")
RANGE_MAX = 1000

_PATTERN = re.compile(
    r"s?xid:(\*|\d+(-\d+)?)(:(fatal|nonfatal|none|reboot))?"
    r"|overheating|power-brake|row-remap-failed|ecc-uncorrected"
)


class Action(StrEnum):
    """From the mildest."""

    NONE = "none"
    RESTART_JOB = "restart-job"
    RESET_DEVICE = "reset-device"
    REBOOT_NODE = "reboot-node"
    REPAIR = "repair"

    @property
    def severity(self) -> int:
        return list(Action).index(self)


class Blame(StrEnum):
    JOB = "job"
    NODE = "node"
    NONE = "none"  # It follows from something else, or is routine.


@dataclass(frozen=True, slots=True)
class Rule:
    signals: tuple[str, ...]
    blame: Blame
    action: Action
    meaning: str = ""

    def __post_init__(self) -> None:
        self.names()

    def names(self) -> list[str]:
        """With ranges, such as `xid:96-105`, spelt out."""
        names = []
        for pattern in (each.lower() for each in self.signals):
            if not _PATTERN.fullmatch(pattern):
                raise ValueError(f"{pattern[:40]!r} is no signal; write such as xid:79 or overheating")
            span = re.search(r"(?<=:)(\d{1,9})-(\d{1,9})(?=:|$)", pattern)
            if not span:
                names.append(pattern)
                continue
            numbers = range(int(span[1]), int(span[2]) + 1)
            if not 0 < len(numbers) <= RANGE_MAX:
                raise ValueError(f"the range in {pattern!r} must rise, by less than {RANGE_MAX}")
            names += (f"{pattern[: span.start()]}{number}{pattern[span.end() :]}" for number in numbers)
        return names


@dataclass(frozen=True, slots=True)
class Limits:
    gpu_celsius: float | None = None
    memory_celsius: float | None = None


@dataclass(frozen=True, slots=True)
class RulesFile:
    rules: tuple[Rule, ...] = ()
    limits: Limits = Limits()


@dataclass(frozen=True, slots=True)
class Finding:
    """A storm of signals from one device, as one event."""

    device: str
    code: int | str
    blame: Blame
    action: Action
    meaning: str
    uuid: str
    codes: tuple[int | str, ...]  # All that were seen, in order.
    count: int
    line: int
    evidence: str


class Rules:
    def __init__(self, site_file: Path | None = None) -> None:
        """A site's rules are asked first, and the built-in ones cover whatever they leave."""
        files = [settings.load(RulesFile, path, []) for path in (site_file, BUILT_IN) if path]
        self._tables = [{name: rule for rule in file.rules for name in rule.names()} for file in files]
        self._limits = [file.limits for file in files]

    def limit(self, name: str) -> float:
        return float(next(value for limits in self._limits if (value := getattr(limits, name)) is not None))

    def rule_for(self, name: str) -> Rule:
        family, *rest = name.split(":")
        narrowest_first = [name]
        if len(rest) == 2:
            narrowest_first += [f"{family}:{rest[0]}", f"{family}:*:{rest[1]}"]
        narrowest_first.append(f"{family}:*")
        return next(table[each] for table in self._tables for each in narrowest_first if each in table)

    def judge(self, signals: Iterable[Signal]) -> list[Finding]:
        """One finding for each device and blame, named for the first signal that asks for the most."""
        storms: dict[tuple[str, Blame], list[tuple[Signal, Rule]]] = {}
        rules: dict[str, Rule] = {}
        for signal in signals:
            rule = rules.get(signal.name) or rules.setdefault(signal.name, self.rule_for(signal.name))
            storms.setdefault((signal.device, rule.blame), []).append((signal, rule))
        for device, blame in list(storms):
            # A knock-on belongs to the fault that caused it, where there is one.
            cause = storms.get((device, Blame.NODE)) or storms.get((device, Blame.JOB))
            if blame is Blame.NONE and cause:
                cause += storms.pop((device, blame))
        return sorted(map(_finding, storms.values()), key=lambda found: (-found.action.severity, found.line))


def _finding(storm: list[tuple[Signal, Rule]]) -> Finding:
    worst, rule = max(storm, key=lambda pair: pair[1].action.severity)
    in_order = sorted((signal for signal, _ in storm), key=lambda signal: signal.line)
    return Finding(
        device=worst.device,
        code=worst.code,
        blame=rule.blame,
        action=rule.action,
        meaning=rule.meaning,
        uuid=next((signal.uuid for signal in in_order if signal.uuid), ""),
        codes=tuple(dict.fromkeys(signal.code for signal in in_order)),
        count=len(storm),
        line=worst.line,
        evidence=worst.evidence,
    )
