"""Listing and reading conversations."""

from typing import TYPE_CHECKING

import click

from transcript_admin.cli.operating import key_argument, prefix_option
from transcript_admin.cli.plumbing import (
    print_json,
    safe_line,
    shared_options,
    wants_json,
    with_store,
)

if TYPE_CHECKING:
    from transcript import Store

_limit = click.option("--limit", type=click.IntRange(1, 1000), default=40, help="Size of a page.")
_cursor = click.option("--cursor", help="Continue from an earlier page.")


@click.command("list")
@prefix_option
@_limit
@_cursor
@shared_options
def list_(prefix: str, limit: int, cursor: str | None) -> None:
    """List conversations, newest first."""
    page = with_store(lambda store: store.conversations(prefix=prefix, cursor=cursor, limit=limit))
    if wants_json():
        print_json(page.to_json())
        return
    if not page.items:
        click.echo("No conversations.", err=True)
        return
    # The key goes last and is never folded, so that it can be copied or cut out.
    click.secho(f"{'Updated (UTC)':16}  {'Turns':>7}  {'Messages':>9}  Key", bold=True)
    for item in page.items:
        counts = f"{item.turns:7,}  {item.messages:9,}"
        click.echo(f"{item.updated_at:%F %R}  {counts}  {safe_line(item.session_key)}")
    if page.has_more:
        click.echo(f"More: --cursor {page.cursor}", err=True)


@click.command()
@key_argument()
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
    if everything and cursor:
        raise click.UsageError("--all starts at the beginning. Leave out --cursor.")

    async def job(store: "Store") -> None:
        from transcript_admin.cli.reading import Printer
        from transcript_admin.reports import entries

        conversation = await entries.require(store, key)
        printer = Printer(full=full)
        if not wants_json():
            printer.title(conversation)
        if everything:
            async for page in entries.pages(store, key, notes=notes):
                print_json(page.to_json()) if wants_json() else printer.entries(page.entries)
            return
        page = await entries.newest(store, key, cursor, limit, notes=notes)
        if wants_json():
            print_json(page.to_json())
            return
        printer.entries(page.entries)
        if page.has_more:
            click.secho(f"\nEarlier: --cursor {page.cursor}, or --all", dim=True, err=True)

    with_store(job)
