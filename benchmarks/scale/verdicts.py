"""A measured figure, with its target if it has one."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def is_met(self) -> bool:
        is_over = self.at_most is not None and not self.value <= self.at_most
        return not is_over and (self.at_least is None or self.value >= self.at_least)

    def __str__(self) -> str:
        line = f"{self.name:58}{_rounded(self.value):>9} {self.unit:8}"
        for words, bound in (("at most", self.at_most), ("at least", self.at_least)):
            if bound is not None:
                return f"{line}{words} {_rounded(bound)}: {'met' if self.is_met else 'MISSED'}"
        return line.rstrip()


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
