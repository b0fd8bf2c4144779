"""One line for each operation, input and backend, with the worst gap first."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.scenarios.stalls import LIMIT
from benchmarks.survey.inputs import FACTOR, Input
from benchmarks.survey.site import Operation
from benchmarks.survey.timing import Timing

_SLACK = 2  # times what was expected
_NOISE = 2  # milliseconds
_SHOWN = ("operation", "input", "backend", "small_warm_ms", "cold_ms", "warm_ms", "floor_ms")
_SHOWN_AFTER = ("gap", "growth", "stall_ms", "peak_mb", "flags")


@dataclass(frozen=True)
class Finding:
    operation: Operation
    input: Input
    backend: str
    small: Timing
    large: Timing
    floor: Timing  # at the large size

    @property
    def gap(self) -> float:
        return self.large.best / self.floor.best

    @property
    def stall(self) -> float:
        """A command has its process to itself, so it holds nobody up."""
        return 0 if self.operation.name.startswith("transcript ") else self.large.stall

    @property
    def flags(self) -> list[str]:
        """Growth counts only if it shows both cold and warm, which noise seldom does."""
        constant = self.input.history and not self.operation.whole
        allowed = _SLACK * (1 if constant else FACTOR)
        pairs = (self.small.cold, self.large.cold), (self.small.best, self.large.best)
        grew = all(large > small * allowed + _NOISE for small, large in pairs)
        raised = {"grows" if constant else "superlinear": grew, "stalls": self.stall > LIMIT}
        return [flag for flag, up in raised.items() if up]

    def cells(self) -> dict[str, str]:
        return {
            "operation": self.operation.name,
            "input": self.input.name,
            "size": f"{self.input.size * FACTOR} {self.input.unit}",
            "backend": self.backend,
            "small_cold_ms": _figure(self.small.cold),
            "small_warm_ms": _figure(self.small.warm),
            "cold_ms": _figure(self.large.cold),
            "warm_ms": _figure(self.large.warm),
            "floor": self.operation.floor.name,
            "floor_cold_ms": _figure(self.floor.cold),
            "floor_ms": _figure(self.floor.best),
            "gap": _figure(self.gap),
            "growth": _figure(self.large.best / self.small.best),
            "stall_ms": f"{self.stall:.0f}",
            "peak_mb": "" if self.large.memory is None else f"{max(0, self.large.memory):.0f}",
            "flags": " ".join(self.flags),
        }


def worst_first(findings: Iterable[Finding]) -> list[dict[str, str]]:
    return [each.cells() for each in sorted(findings, key=lambda each: -each.gap)]


def table(rows: list[dict[str, str]]) -> str:
    names = (*_SHOWN, *_SHOWN_AFTER)
    lines = [names, *([row[name] for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def write_csv(rows: list[dict[str, str]], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 10 else f"{value:.2g}"
