"""Listing and reading conversations."""

from textwrap import indent
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from transcript_admin.cli.plumbing import (
    print_json,
    safe,
    safe_line,
    shared_options,
    wants_json,
    with_store,
)

if TYPE_CHECKING:
    from transcript import Store
    from transcript.models import Entry

_limit = click.option("--limit", type=click.IntRange(1, 1000), default=40, help="Size of a page.")
_cursor = click.option("--cursor", help="Continue from an earlier page.")


@click.command("list")
@click.option("--prefix", default="", help="Only keys that begin with this.")
@_limit
@_cursor
@shared_options
def list_(prefix: str, limit: int, cursor: str | None) -> None:
    """List conversations, newest first."""
    page = with_store(lambda store: store.conversations(prefix=prefix, cursor=cursor, limit=limit))
    if wants_json():
        print_json(page.to_json())
        return
    table = Table("Key", "Turns", "Messages", "Updated (UTC)", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for item in page.items:
        counts = f"{item.turns:,}", f"{item.messages:,}"
        table.add_row(Text(safe_line(item.session_key)), *counts, f"{item.updated_at:%F %R}")
    Console().print(table)
    if page.has_more:
        click.echo(f"More: --cursor {page.cursor}", err=True)


@click.command()
@click.argument("key")
@click.option("--all", "everything", is_flag=True, help="The whole conversation.")
@click.option("--full", is_flag=True, help="Fold nothing.")
@click.option("--notes", is_flag=True, help="Print notes too.")
@_limit
@_cursor
@shared_options
def show(
    key: str, everything: bool, full: bool, notes: bool, limit: int, cursor: str | None
) -> None:
    """Read a conversation's newest page."""

    async def job(store: "Store") -> None:
        if await store.conversation(key) is None:
            raise click.ClickException(f"No conversation {key!r}. See `transcript list`.")
        at, turn = cursor, None
        while True:
            page = await store.read(key, at, limit=limit, kinds="all", newest_first=not everything)
            page.entries.sort(key=lambda entry: entry.seq)
            if wants_json():
                print_json(page.to_json())
            else:
                for entry in page.entries:
                    if entry.kind == "message" and entry.advancement_key != turn:
                        turn = entry.advancement_key
                        title = f"turn {safe_line(turn or '')}  {entry.created_at:%F %R} UTC"
                        click.secho(f"\n== {title}", bold=True)
                    if notes or entry.kind != "note":
                        _print(entry, full)
            at = page.cursor
            if not (everything and page.has_more):
                break
        if page.has_more and not wants_json():
            click.echo(f"\nEarlier entries: --all, or --cursor {at}", err=True)

    with_store(job)


def _print(entry: "Entry", full: bool) -> None:
    from transcript_admin.reports.entries import passages

    marks = " [aborted]" * entry.aborted + " [retracted]" * entry.retracted
    click.secho(f"\n{entry.role or entry.kind} #{entry.seq}{marks}", fg="cyan")
    for label, text in passages(entry):
        shown = text
        if label and not full:
            shown = "\n".join(text[:400].split("\n")[:5])
            if shown != text:
                shown += f" ... ({len(text) - len(shown):,} more characters)"
        prefix = f"{safe_line(label)}: " if label else ""
        click.secho(indent(prefix + safe(shown), "  "), dim=bool(label))
