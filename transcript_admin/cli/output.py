"""What commands print: JSON, or figures and tables for a terminal."""

import json
from collections.abc import Iterable, Sequence

import click

from transcript_admin.text import safe_line

UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("json"))


def print_json(value: object) -> None:
    click.echo(json.dumps(value))


def answer(value: object, line: str) -> None:
    """What a command did: as JSON if that was asked for, or else in one line."""
    click.echo(json.dumps(value) if wants_json() else safe_line(line))


def listing(
    value: object,
    headings: Sequence[str],
    rows: Sequence[Sequence[object]],
    *,
    empty: str,
    more: str | None = None,
) -> None:
    """What a command found: as JSON, or as a table. `more` says how to get the next page."""
    if wants_json():
        print_json(value)
    elif not rows:
        click.echo(empty, err=True)
    else:
        table(headings, rows)
        if more:
            click.secho(more, dim=True, err=True)


def size(count: int) -> str:
    unit = next((name for name in reversed(UNITS) if count >= UNITS[name]), "B")
    return f"{count} B" if unit == "B" else f"{count / UNITS[unit]:.1f} {unit}"


def entry_count(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that begins with > aligns its column right. Nothing is folded or cut."""
    from rich.cells import cell_len

    lines = [[heading.removeprefix(">") for heading in headings]]
    lines += [[_cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = []
        for heading, width, cell in zip(headings, widths, line, strict=True):
            gap = " " * (width - cell_len(cell))
            cells.append(gap + cell if heading.startswith(">") else cell + gap)
        text = "  ".join(cells).rstrip()
        click.echo(text if number else click.style(text, bold=True))


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else safe_line(str(value))
