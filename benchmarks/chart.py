"""The manual's chart: each ratio that has a target against a peer, drawn from a run's JSON."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

_BACKENDS = {"sqlite": ("SQLite", "#2b6cb0"), "postgres": ("PostgreSQL", "#dd8a2b")}
_TICKS = (0.5, 1, 2, 4, 8, 16, 32)


def charted(results: dict[str, Any]) -> dict[str, float]:
    """A line against a floor, or against another case of our own, says nothing of the peers."""
    contenders = tuple(results["durability"])
    return {
        line["name"]: line["ratio"]
        for line in results["lines"]
        if line["target"] and line["ratio"] and line["against"].endswith(contenders)
    }


def draw(run: Path, picture: Path) -> None:
    results = json.loads(run.read_text(encoding="utf-8"))
    ratios = {backend: charted(results[backend]) for backend in _BACKENDS if backend in results}
    names = list(dict.fromkeys(name for each in ratios.values() for name in each))
    plot = import_module("matplotlib.pyplot")  # by name, since only the bench extra has it
    figure, axes = plot.subplots(figsize=(8, 1 + 0.42 * len(names)), layout="constrained")
    for offset, (backend, found) in zip((-0.19, 0.19), ratios.items(), strict=False):
        label, colour = _BACKENDS[backend]
        places = [names.index(name) + offset for name in found]
        lengths = [ratio - 1 for ratio in found.values()]
        bars = axes.barh(places, lengths, 0.38, left=1, color=colour, label=label)
        axes.bar_label(
            bars,
            [f"{ratio:.{0 if ratio >= 10 else 1}f}x" for ratio in found.values()],
            padding=3,
            size=8,
        )
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_xticks([], minor=True)
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel("Speed against the fastest peer. Left of 1x, the peer wins.")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with plot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Usage: python -m benchmarks.chart RUN.json PICTURE.svg")
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
