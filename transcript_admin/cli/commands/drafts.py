"""Turns that were admitted and have not ended."""

from typing import TYPE_CHECKING

import click

from transcript_admin.cli.errors import Exit, Failure, unconfirmed
from transcript_admin.cli.options import full_option, one_scope, prefix_option, shared_options
from transcript_admin.cli.output import listing, print_json, wants_json
from transcript_admin.cli.stores import changing, key_argument, with_store
from transcript_admin.text import counted, safe_line

if TYPE_CHECKING:
    from transcript import Draft, Store


@click.command()
@key_argument(required=False)
@prefix_option
@click.option("--after", default="", metavar="KEY", help="Continue a list from this key.")
@click.option("--limit", type=click.IntRange(1, 1000), default=100, help="Size of a page.")
@full_option
@click.option("--abort", is_flag=True, help="Commit the draft as it stands, marked aborted.")
@click.option("--discard", is_flag=True, help="Drop the draft for good.")
@click.option("--interrupt", is_flag=True, help="Even if it is running.")
@click.option("--yes", is_flag=True, help="Needed for --abort and --discard.")
@shared_options
def drafts(
    key: str | None,
    prefix: str,
    after: str,
    limit: int,
    full: bool,
    abort: bool,
    discard: bool,
    interrupt: bool,
    yes: bool,
) -> None:
    """List unfinished turns, or show, abort or discard one."""
    one_scope(key, prefix)
    if (abort or discard) and (key is None or abort == discard):
        raise Failure("Give a conversation's key, and --abort or --discard.", Exit.USAGE)
    if key is None:
        found = with_store(lambda store: store.drafts.list(prefix=prefix, after=after, limit=limit))
        _print_list(found, limit)
        return
    really = yes and (abort or discard)

    async def job(store: "Store") -> "Draft":
        draft = await store.drafts.get(key)
        if draft is None:
            raise Failure(f"{key!r} has no draft. See `transcript drafts`.", Exit.NOT_FOUND)
        if really:
            if draft.running and not interrupt:
                raise Failure("The turn is running. Wait, or add --interrupt.", Exit.CONFLICT)
            attempt = await store.drafts.resume(
                key, advancement_key=draft.advancement_key, interrupt=interrupt
            )
            if attempt.result is not None:
                raise Failure("The turn has just ended by itself.", Exit.CONFLICT)
            await (attempt.abort() if abort else attempt.discard())
        return draft

    draft = changing(job, really=really)
    what = safe_line(f"turn {draft.advancement_key} ({counted(len(draft.messages), 'message')})")
    if wants_json():
        ended = ("aborted" if abort else "discarded") if really else None
        print_json({**draft.to_json(), "ended": ended})
    elif really:
        click.echo(f"Aborted {what} into the log." if abort else f"Discarded {what}.")
    else:
        _print_draft(draft, full)
        if abort or discard:
            click.echo(f"\nWould abort {what} into the log." if abort else f"\nWould drop {what}.")
    if (abort or discard) and not yes:
        raise unconfirmed()


def _state(draft: "Draft") -> str:
    return "running" if draft.running else "waiting"


def _print_list(found: "list[Draft]", limit: int) -> None:
    headings = ["Last step (UTC)", "State", ">Messages", "Turn", "Key"]
    rows = [
        (f"{d.updated_at:%F %R}", _state(d), len(d.messages), d.advancement_key, d.session_key)
        for d in found
    ]
    more = "There may be more: give the last key to --after." if len(found) == limit else None
    listing([draft.to_json() for draft in found], headings, rows, empty="No drafts.", more=more)


def _print_draft(draft: "Draft", full: bool) -> None:
    from transcript_admin.cli.printer import Printer

    title = f"Turn {draft.advancement_key} of {draft.session_key}: {_state(draft)}"
    click.secho(safe_line(f"{title}, last step {draft.updated_at:%F %R} UTC"), bold=True)
    printer = Printer(full=full)
    for message in draft.messages:
        printer.message(message)
