"""Searching conversations."""

import re
from typing import TYPE_CHECKING, Any

import click

from transcript_admin.cli.options import one_scope, period_options, prefix_option, shared_options
from transcript_admin.cli.output import print_json, wants_json
from transcript_admin.cli.stores import complete_key, with_store
from transcript_admin.text import safe_line

if TYPE_CHECKING:
    from transcript import Hit, Store


@click.command()
@click.argument("words", nargs=-1, required=True)
@click.option(
    "--conversation", metavar="KEY", shell_complete=complete_key, help="Only this conversation."
)
@prefix_option
@click.option("--any", "any_word", is_flag=True, help="Match any of the words, not all.")
@click.option(
    "--role",
    type=click.Choice(["system", "user", "assistant", "tool", "other"]),
    help="Only its messages.",
)
@period_options
@click.option("--current", is_flag=True, help="Leave out what precedes the last reset.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, help="The most hits to print.")
@shared_options
def search(
    words: tuple[str, ...],
    conversation: str | None,
    prefix: str,
    any_word: bool,
    **rest: Any,
) -> None:
    """Find messages, by default in every conversation.

    Put a phrase in double quotes: '"connection refused"'.
    """
    from transcript_admin.reports.entries import require
    from transcript_admin.reports.search import pieces, summary

    one_scope(conversation, prefix)

    async def job(store: "Store") -> list["Hit"]:
        if conversation is not None:
            await require(store, conversation)
        return await store.search(
            " ".join(words),
            conversation=conversation,
            prefix=prefix or None,
            everywhere=conversation is None and not prefix,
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
