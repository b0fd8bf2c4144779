"""Listing and reading conversations."""

from typing import TYPE_CHECKING

import click

from transcript_admin.cli.options import full_option, notes_option, prefix_option, shared_options
from transcript_admin.cli.output import listing, print_json, wants_json
from transcript_admin.cli.stores import key_argument, with_store
from transcript_admin.text import cut

if TYPE_CHECKING:
    from transcript import Listing, Store

_SUBJECT = 60  # characters, in the table
_limit = click.option("--limit", type=click.IntRange(1, 1000), default=40, help="Size of a page.")
_cursor = click.option("--cursor", help="Continue from an earlier page.")


@click.command("list")
@prefix_option
@_limit
@_cursor
@shared_options
def list_(prefix: str, limit: int, cursor: str | None) -> None:
    """List conversations, newest first."""

    async def job(store: "Store") -> tuple["Listing", list[str]]:
        from transcript_admin.reports.subjects import subjects

        page = await store.conversations(prefix=prefix, cursor=cursor, limit=limit)
        return page, await subjects(store, page.items)

    page, about = with_store(job)
    value, rows = page.to_json(), []
    for each, item, subject in zip(page.items, value["items"], about, strict=True):
        item["subject"] = subject
        short = cut(subject, _SUBJECT)
        rows.append(
            (f"{each.updated_at:%F %R}", each.turns, each.messages, each.session_key, short)
        )
    headings = ["Updated (UTC)", ">Turns", ">Messages", "Key", "Subject"]
    more = f"More: --cursor {page.cursor}" if page.has_more else None
    listing(value, headings, rows, empty="No conversations.", more=more)


@click.command()
@key_argument()
@click.option("--all", "everything", is_flag=True, help="The whole conversation.")
@full_option
@notes_option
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
        from transcript_admin.cli.printer import Printer
        from transcript_admin.reports import entries

        conversation = await entries.require(store, key)
        printer = Printer(full=full)
        if not wants_json():
            printer.title(conversation)
        if everything:
            async for page in entries.pages(store, key, notes=notes):
                if wants_json():
                    print_json(page.to_json())
                else:
                    printer.entries(page.entries)
            return
        page = await entries.newest(store, key, cursor, limit, notes=notes)
        if wants_json():
            print_json(page.to_json())
            return
        printer.entries(page.entries)
        if page.has_more:
            click.secho(f"\nEarlier: --cursor {page.cursor}, or --all", dim=True, err=True)

    with_store(job)
