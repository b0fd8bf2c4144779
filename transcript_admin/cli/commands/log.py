"""Working on one conversation's log: following it, its revisions, and forking it."""

from contextlib import suppress
from typing import TYPE_CHECKING

import click

from transcript_admin.cli.options import full_option, notes_option, shared_options
from transcript_admin.cli.output import answer, print_json, wants_json
from transcript_admin.cli.stores import changing, key_argument, with_store
from transcript_admin.text import counted, safe_line

if TYPE_CHECKING:
    from transcript import Entry, Revision, RewriteResult, Store


@click.command()
@key_argument()
@click.option("-n", "--limit", type=click.IntRange(1, 1000), default=10, help="Entries at first.")
@click.option("-f", "--follow", is_flag=True, help="Print new entries too, until Ctrl-C.")
@full_option
@notes_option
@shared_options
def tail(key: str, limit: int, follow: bool, full: bool, notes: bool) -> None:
    """Print the newest entries, and with -f follow them.

    With --json, each entry is one line.
    """
    from transcript_admin.cli.printer import Printer
    from transcript_admin.reports import entries

    printer = Printer(full=full)

    def show(found: "list[Entry]") -> None:
        for entry in found:
            if notes or entry.kind != "note":
                if wants_json():
                    print_json(entry.to_json())
                else:
                    printer.entries([entry])

    async def job(store: "Store") -> None:
        if not follow:
            await entries.require(store, key)
        found = (await entries.newest(store, key, None, limit, notes=notes)).entries
        show(found)
        if follow:
            if not found:
                click.echo(f"Waiting for {safe_line(key)} to be written to.", err=True)
            cursor = store.cursor_at(key, found[-1].id) if found else None
            async for page in store.follow(key, cursor, kinds="all"):
                show(page.entries)

    with suppress(KeyboardInterrupt):
        with_store(job)


async def _entry(store: "Store", key: str, name: str) -> "Entry":
    """By its id, or by the number that `show` prints."""
    number = name.removeprefix("#")
    return await store.entry(key, int(number) if number.isdecimal() and len(name) < 20 else name)


@click.command()
@key_argument()
@click.argument("entry")
@full_option
@shared_options
def history(key: str, entry: str, full: bool) -> None:
    """Show every revision of an entry, given its number or id."""
    from transcript_admin.cli.printer import Printer

    async def job(store: "Store") -> "tuple[Entry, list[Revision]]":
        found = await _entry(store, key, entry)
        return found, await store.revisions(key, found.id)

    found, revisions = with_store(job)
    printer = Printer(full=full)
    if wants_json():
        print_json([revision.to_json() for revision in revisions])
    elif found.kind != "message":
        printer.entries([found])
    else:
        for each in revisions:
            when = f"replaced {each.replaced_at:%F %R} UTC" if each.replaced_at else "current"
            printer.message(each.message, f"#{found.seq}, revision {each.revision} ({when})")


@click.command()
@key_argument()
@click.argument("entry")
@click.option(
    "--revision",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="As `history` numbers them.",
)
@shared_options
def restore(key: str, entry: str, revision: int) -> None:
    """Bring back an old revision of an entry.

    The current one is kept as a revision too, so this can be undone.
    """

    async def job(store: "Store") -> "tuple[Entry, RewriteResult]":
        found = await _entry(store, key, entry)
        return found, await store.restore(
            key, found.id, revision=revision, expected_revision=found.revision
        )

    found, result = changing(job)
    undo = f"To undo: --revision {found.revision}."
    restored = f"Restored revision {revision} of entry {found.seq}. {undo}"
    unchanged = f"Entry {found.seq} is as it was at revision {revision} already."
    answer(result.to_json(), restored if result.changed else unchanged)


@click.command()
@key_argument()
@click.argument("new_key")
@click.option("--through", metavar="TURN", help="The key of the last turn to copy. Default: all.")
@shared_options
def fork(key: str, new_key: str, through: str | None) -> None:
    """Copy a conversation to a new key."""
    made = changing(lambda store: store.fork(key, new_key, through_key=through))
    copied = f"{counted(made.messages, 'message')} in {counted(made.turns, 'turn')}"
    answer(made.to_json(), f"Forked {key} to {new_key}: {copied}.")
