"""Searching conversations."""

import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from transcript_admin.cli.plumbing import (
    print_json,
    safe_line,
    shared_options,
    wants_json,
    with_store,
)

if TYPE_CHECKING:
    from transcript import Hit, Store


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@click.command()
@click.argument("words", nargs=-1, required=True)
@click.option("--conversation", metavar="KEY", help="Only this conversation.")
@click.option("--prefix", help="Only keys that begin with this.")
@click.option("--any", "any_word", is_flag=True, help="Match any of the words, not all.")
@click.option(
    "--role",
    type=click.Choice(["system", "user", "assistant", "tool", "other"]),
    help="Only its messages.",
)
@click.option("--since", type=_moment, metavar="TIME", help="From this ISO date or time (UTC).")
@click.option("--until", type=_moment, metavar="TIME", help="Before this ISO date or time (UTC).")
@click.option("--current", is_flag=True, help="Leave out what precedes the last reset.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, help="The most hits to print.")
@shared_options
def search(
    words: tuple[str, ...],
    conversation: str | None,
    prefix: str | None,
    any_word: bool,
    **rest: Any,
) -> None:
    """Find messages, by default in every conversation.

    Put a phrase in double quotes: '"connection refused"'.
    """
    from transcript_admin.reports.search import pieces, summary

    if conversation is not None and prefix is not None:
        raise click.UsageError("Give --conversation or --prefix, not both.")

    async def job(store: "Store") -> list["Hit"]:
        if conversation is not None and await store.conversation(conversation) is None:
            raise click.ClickException(f"No conversation {conversation!r}. See `transcript list`.")
        return await store.search(
            " ".join(words),
            conversation=conversation,
            prefix=prefix,
            everywhere=conversation is None and prefix is None,
            match="any" if any_word else "all",
            **rest,
        )

    hits = with_store(job)
    if wants_json():
        print_json({"hits": [summary(hit) for hit in hits]})
        return
    for hit in hits:
        entry = hit.entry
        where = f"{safe_line(hit.session_key)}  {entry.role} #{entry.seq}"
        click.secho(f"{where}  {entry.created_at:%F %R} UTC", fg="cyan")
        styled = (
            click.style(safe_line(re.sub(r"\s+", " ", text)), bold=matched, underline=matched)
            for text, matched in pieces(hit)
        )
        click.echo(f"  {''.join(styled)}\n")
    if not hits:
        click.echo("No message matches.", err=True)
