"""What a site has and what it pays: the catalogue with its additions, and its groups of nodes."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from phalanx_proto.workload import Workload
from phalanx_scheduler.cost.hardware import Accelerator, System
from phalanx_scheduler.cost.money import Electricity, Price

# Words in a product's name that do not tell one entry from another.
_FILLER = re.compile(
    r"nvidia|tesla|amd|instinct|google|cloud|aws|amazon|microsoft|azure|[dh]gx|sxm\d?|oam|hbm\de?|gpu"
)


@dataclass(frozen=True, slots=True)
class Pool:
    """Nodes that are alike."""

    name: str
    system: System
    nodes: int | None = None  # None is as many as are wanted.
    price: Price = field(default_factory=Price)


@dataclass(frozen=True)
class Site:
    accelerators: tuple[Accelerator, ...] = ()
    pools: tuple[Pool, ...] = ()
    electricity: Electricity = field(default_factory=Electricity)

    def find(self, name: str) -> Accelerator | None:
        """By any of its usual spellings. A name goes before an alias."""
        return self._by_spelling.get(spelling(name))

    def system_of(self, accelerator: Accelerator) -> System:
        pools = (pool.system for pool in self.pools if pool.system.accelerator == accelerator)
        return next(pools, None) or System.usual(accelerator)

    def with_own_names(self, work: Workload) -> Workload:
        """With its measured speeds under the catalogue's names."""
        speeds = {
            (found.name if (found := self.find(name)) else name): s for name, s in work.step_times_s.items()
        }
        return replace(work, step_times_s=speeds)

    @cached_property
    def _by_spelling(self) -> dict[str, Accelerator]:
        chips = self.accelerators[::-1]  # So that the first to have a spelling keeps it.
        aliased = {spelling(alias): chip for chip in chips for alias in chip.aliases}
        return aliased | {spelling(chip.name): chip for chip in chips}


def spelling(name: str) -> str:
    words = re.sub(r"per\W*gpu", "", name.lower().replace("gib", "gb"))
    return re.sub(r"[^a-z0-9]", "", _FILLER.sub("", words))
