"""The results, as tables or as JSON."""

import json
import os
import platform
import sqlite3
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from importlib.metadata import version

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.durability import Durability
from benchmarks.lines import Line

_VERDICTS = {True: "met", False: "MISSED", None: ""}


@dataclass(frozen=True)
class Results:
    database: str  # and its version
    durability: dict[str, Durability]
    lines: list[Line]


def header(distributions: Iterable[str], *, quick: bool) -> dict[str, str]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return {
        "Machine": f"{os.cpu_count()} cores, {memory:.0f} GiB, {platform.platform()}",
        "Load at the start": f"{os.getloadavg()[0]:.2f}",
        "Python": f"{platform.python_version()}, with SQLite {sqlite3.sqlite_version}",
        "Versions": ", ".join(f"{name} {version(name)}" for name in sorted(set(distributions))),
        "Sizes": "quick: too small to judge the targets by" if quick else "full",
    }


def as_json(about: dict[str, str], backends: dict[str, Results]) -> str:
    def plain(results: Results) -> dict[str, object]:
        return {
            "database": results.database,
            "durability": {name: each._asdict() for name, each in results.durability.items()},
            "lines": [asdict(line) | {"met": line.met} for line in results.lines],
        }

    return json.dumps({"about": about} | {k: plain(v) for k, v in backends.items()}, indent=2)


def show(about: dict[str, str], backends: dict[str, Results]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=120)
    for name, value in about.items():
        console.print(f"{name}: {value}")
    for results in backends.values():
        console.print(f"\n{results.database}", style="bold")
        for setting, synced in sorted(set(results.durability.values())):
            names = [name for name, each in results.durability.items() if each.setting == setting]
            flag = "" if synced else "  NOT FULLY SYNCED, so not compared"
            console.print(f"{setting}: {', '.join(names)}{flag}")
        table = Table("", "Ours", "Against", "", "Ratio", "Target", "", box=box.SIMPLE_HEAD)
        for index in (1, 3, 4, 5):
            table.columns[index].justify = "right"
        for line in results.lines:
            table.add_row(*cells(line), style="red" if line.met is False else None)
        console.print(table)
        for line in results.lines:
            for note in line.notes:
                console.print(f"{line.name}: {note}")


def cells(line: Line) -> list[str]:
    target = ""
    if line.target is not None:
        unit = "x" if line.at_least or line.against else f" {line.unit}".rstrip()
        target = f"{'>=' if line.at_least else '<='} {line.target:g}{unit}"
    return [
        line.name,
        _figure(line.ours, line.unit),
        line.against or "",
        _figure(line.others[line.against], line.unit) if line.against else "",
        "" if line.ratio is None else f"{line.ratio:.2f}x",
        target,
        _VERDICTS[line.met],
    ]


def _figure(value: float, unit: str) -> str:
    return f"{f'{value:,.0f}' if value >= 100 else f'{value:.3g}'} {unit}".rstrip()
