"""The three commands that remove anything: erase, delete and prune."""

import re
import sys
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from transcript_admin.cli.errors import Exit, Failure, unconfirmed
from transcript_admin.cli.options import (
    descendant_options,
    destructive,
    not_empty,
    prefix_option,
    shared_options,
)
from transcript_admin.cli.output import UNITS, entry_count, print_json, size, table, wants_json
from transcript_admin.cli.stores import changing, complete_key, key_argument, with_store
from transcript_admin.text import counted, safe_line

if TYPE_CHECKING:
    from transcript import EraseResult, Pruned, Unreached

_AGES = {"h": timedelta(hours=1), "d": timedelta(1), "w": timedelta(7), "y": timedelta(365)}
_ALWAYS_UNREACHED = ("copies", "postgresql")
_MOST_INPUT = 1 << 17  # bytes; more than any text that can be erased


# Stray words are taken in, since click's own complaint would quote them.
@click.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
@click.option("--conversation", metavar="KEY", shell_complete=complete_key, help="With its forks.")
@click.option("--prefix", callback=not_empty, help="Keys that begin with this, and their forks.")
@click.option("--everywhere", is_flag=True, help="Every conversation.")
@click.option("--text", help="Default: standard input, which stays out of the shell's history.")
@destructive
@shared_options
def erase(
    conversation: str | None,
    prefix: str | None,
    everywhere: bool,
    text: str | None,
    yes: bool,
    dry_run: bool,
) -> None:
    """Replace a secret with a marker, for good.

    The text is read from standard input, less any blank space at its ends, and is never printed.
    """
    if click.get_current_context().args:
        raise Failure(
            "An argument or option is unknown. Give the text on standard input; see --help.",
            Exit.USAGE,
        )
    if [conversation is not None, prefix is not None, everywhere].count(True) != 1:
        raise Failure("Give one of --conversation, --prefix and --everywhere.", Exit.USAGE)
    secret, really = _secret() if text is None else text, yes and not dry_run
    result = changing(
        lambda store: store.erase(
            text=secret,
            conversation=conversation,
            prefix=prefix,
            everywhere=everywhere,
            dry_run=not really,
        ),
        really=really,
    )
    if wants_json():
        print_json(result.to_json())
    else:
        _print_erasure(result)
    if result.records and not (yes or dry_run):
        raise unconfirmed()
    if really and may_remain(result.unreached):
        raise Failure("The text may remain in the store, as reported.", Exit.PROBLEMS)


def may_remain(unreached: "list[Unreached]") -> bool:
    return any(each.reason not in _ALWAYS_UNREACHED for each in unreached)


def _secret() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Text to erase (not shown)", hide_input=True, err=True)).strip()
    try:
        return sys.stdin.buffer.read(_MOST_INPUT).decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise Failure("Standard input is not text in UTF-8. Convert it.", Exit.USAGE) from None


def _print_erasure(result: "EraseResult") -> None:
    if result.records:
        verb = "Would erase" if result.dry_run else "Erased"
        click.echo(f"{verb} the text in {counted(len(result.conversations), 'conversation')}.")
        for key in result.conversations:
            stopped = "  (its running turn was stopped)" * (key in result.interrupted)
            click.echo(f"  {safe_line(key)}{stopped}")
        click.echo()
        table([">Found", "In"], [(count, what) for what, count in result.records.items()])
    else:
        click.echo("Found nothing to erase in that scope.")
    click.secho("\nOut of reach", bold=True)
    for each in result.unreached:
        click.echo(f"- {safe_line(each.advice)}")


@click.command()
@key_argument(required=False)
@click.option("--prefix", callback=not_empty, help="Every conversation whose key begins with this.")
@descendant_options
@destructive
@shared_options
def delete(
    key: str | None, prefix: str | None, forks: bool, subagents: bool, yes: bool, dry_run: bool
) -> None:
    """Remove a conversation, or all under a prefix, for good."""
    if (key is None) == (prefix is None):
        raise Failure("Give either a key or --prefix.", Exit.USAGE)
    really = yes and not dry_run
    result = changing(
        lambda store: store.delete(
            key, prefix=prefix, forks=forks, subagents=subagents, dry_run=not really
        ),
        really=really,
    )
    if not any((result.deleted, result.pruned, result.surviving_forks, result.surviving_subagents)):
        missing = f"under {prefix!r}" if prefix else repr(key)
        raise Failure(f"There is no conversation {missing}. See `transcript list`.", Exit.NOT_FOUND)
    if wants_json():
        print_json(result.to_json())
    else:
        what = f"{counted(len(result.deleted), 'conversation')} ({entry_count(result.entries)})"
        _print_keys(f"{'Deleted' if really else 'Would delete'} {what}:", result.deleted)
        verb = "Took" if really else "Would take"
        _print_keys(f"{verb} these off the record of pruning:", result.pruned)
        for kind, fate, keys in (
            ("forks", "keep their copies", result.surviving_forks),
            ("subagents", "stay", result.surviving_subagents),
        ):
            hint = "" if really and key else f" (--{kind} takes them too)"
            _print_keys(f"These {kind} {fate}{hint}:", keys)
        if prefix:
            tokens = with_store(lambda store: store.tokens.list())
            ids = [token.id for token in tokens if token.prefix.startswith(prefix)]
            _print_keys("These tokens still work (`transcript token revoke ID` ends one):", ids)
    if not (yes or dry_run):
        raise unconfirmed()


def _print_keys(title: str, keys: list[str]) -> None:
    if keys:
        click.echo("\n  ".join([title, *map(safe_line, keys)]))


def _age(text: str) -> timedelta:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,4})([hdwy])", text)):
        raise Failure(f"{text!r} is not an age. Write 12h, 90d, 8w or 1y.", Exit.USAGE)
    return int(found[1]) * _AGES[found[2]]


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([kmgt]?b)", text.lower())):
        raise Failure(f"{text!r} is not a size. Write 500MB or 1.5GB.", Exit.USAGE)
    return round(float(found[1]) * {name.lower(): n for name, n in UNITS.items()}[found[2]])


@click.command()
@click.option("--older-than", metavar="AGE", help="Idle for this long: 12h, 90d, 8w or 1y.")
@click.option("--max-size", metavar="SIZE", help="The oldest, until this much text is left: 2GB.")
@prefix_option
@click.option("--record", is_flag=True, help="List what was pruned, newest first, instead.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=100, help="Of the record.")
@destructive
@shared_options
def prune(
    older_than: str | None,
    max_size: str | None,
    prefix: str,
    record: bool,
    limit: int,
    yes: bool,
    dry_run: bool,
) -> None:
    """Delete idle conversations, by age or by size."""
    if record == (older_than is not None or max_size is not None):
        raise Failure("Give --older-than, --max-size or both; or else --record.", Exit.USAGE)
    if record:
        _print_record(with_store(lambda store: store.pruned(prefix=prefix, limit=limit)))
        return
    age = None if older_than is None else _age(older_than)
    most, really = None if max_size is None else _size(max_size), yes and not dry_run
    result = changing(
        lambda store: store.prune(
            older_than=age, max_bytes=most, prefix=prefix, dry_run=not really
        ),
        really=really,
    )
    if wants_json():
        print_json(result.to_json())
    else:
        if result.pruned:
            table(_PRUNED, map(_pruned, result.pruned))
            whole = size(sum(each.size for each in result.pruned))
            verb = "Pruned" if really else "Would prune"
            click.echo(f"\n{verb} {counted(len(result.pruned), 'conversation')} ({whole}).")
        else:
            click.echo("Nothing to prune.")
        _print_keys("Spared, since they are in use:", result.spared)
    if result.pruned and not (yes or dry_run):
        raise unconfirmed()


_PRUNED = ("Last written (UTC)", ">Entries", ">Size", "Key")


def _pruned(each: "Pruned") -> tuple[object, ...]:
    return f"{each.updated_at:%F %R}", each.entries, size(each.size), each.session_key


def _print_record(record: "list[Pruned]") -> None:
    if wants_json():
        print_json([each.to_json() for each in record])
    elif record:
        rows = [(f"{each.pruned_at:%F %R}", each.rule, *_pruned(each)) for each in record]
        table(["Pruned (UTC)", "Rule", *_PRUNED], rows)
    else:
        click.echo("Nothing has been pruned.", err=True)
