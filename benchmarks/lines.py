"""A line of the report: our figure, what it is set against, and whether that meets the target."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.contenders import Ours

RATE = "turns/s"  # the one unit in which more is better


@dataclass(frozen=True)
class Line:
    """The target bounds the ratio or, where there is none, our own figure."""

    name: str
    unit: str
    ours: float
    target: float | None = None
    at_least: bool = False
    against: str | None = None
    ratio: float | None = None
    others: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def met(self) -> bool | None:
        """None if there is no target, or no peer ran that it could be judged by."""
        figure = self.ratio if self.at_least or self.against else self.ours
        if self.target is None or figure is None:
            return None
        return figure >= self.target if self.at_least else figure <= self.target


def versus(
    name: str,
    unit: str,
    figures: Mapping[str, float],
    target: float | None,
    notes: tuple[str, ...] = (),
) -> Line:
    """We must be `target` times as fast as the fastest peer."""
    ours = figures[Ours.name]
    peers = {peer: figure for peer, figure in figures.items() if peer != Ours.name}
    best = (max if unit == RATE else min)(peers, key=peers.__getitem__, default=None)
    ratio = None
    if best is not None:
        ratio = ours / peers[best] if unit == RATE else peers[best] / ours
    return Line(name, unit, ours, target, True, best, ratio, peers, notes)


def share(name: str, rate: float, whole: float, baseline: str, target: float) -> Line:
    """The hard case must keep `target` of the easy one's rate."""
    ratio = rate / whole if whole else 0
    return Line(name, RATE, rate, target, True, baseline, ratio, {baseline: whole})


def growth(name: str, large: float, small: float, baseline: str, target: float | None) -> Line:
    """The large case may take `target` times as long as the small one."""
    return Line(name, "ms", large, target, False, baseline, large / small, {baseline: small})
