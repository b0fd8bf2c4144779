"""Looking after the store as a whole."""

from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from transcript_admin.cli.errors import Exit, Failure, unconfirmed
from transcript_admin.cli.options import one_scope, period_options, prefix_option, shared_options
from transcript_admin.cli.output import entry_count, print_json, size, table, wants_json
from transcript_admin.cli.stores import changing, key_argument, with_store
from transcript_admin.text import counted, safe_line

if TYPE_CHECKING:
    from transcript import CallTotals, RekeyResult, Stats, Store, UsageReport, Verification


@click.command()
@key_argument(required=False)
@prefix_option
@period_options
@click.option(
    "--sort",
    type=click.Choice(["name", "calls", "tokens", "input", "output", "cached", "cost"]),
    help="Default: days in order, and the rest by tokens.",
)
@click.option(
    "--limit", type=click.IntRange(1, 10_000), default=10, help="The most conversations to list."
)
@click.option(
    "--days",
    type=click.IntRange(1),
    help="List only so many of the latest days. Default: 14, or all of a period.",
)
@shared_options
def stats(key: str | None, prefix: str, days: int | None, **choice: Any) -> None:
    """Show sizes, and tokens and cost by conversation, model and day.

    With --since or --until it shows that period's usage alone.
    """
    from transcript_admin.reports import stats as report
    from transcript_admin.reports.entries import require

    one_scope(key, prefix)
    period = choice["since"] or choice["until"]

    async def job(store: "Store") -> "tuple[Stats | None, UsageReport]":
        usage = await store.calls.usage(key, prefix=prefix, **choice)
        if key is not None and not usage.total.calls:
            await require(store, key)
        return None if period else await report.stats(store, key, prefix=prefix), usage

    sizes, usage = with_store(job)
    if wants_json():
        print_json((sizes.to_json() if sizes else {}) | usage.to_json())
        return
    if sizes:
        _print_sizes(key, sizes)
    if not usage.total.calls:
        click.echo(f"No model calls are recorded{' in that period' if period else ''}.")
        return
    latest = sorted(each.name or "" for each in usage.by_day)
    latest = latest[-(days or (len(latest) if period else 14)) :]
    if key is None:
        _print_usage("Conversation", usage.by_conversation, usage.callers, "--limit")
    _print_usage(
        "Day (UTC)", [d for d in usage.by_day if d.name in latest], len(usage.by_day), "--days"
    )
    _print_usage("Model", [*usage.by_model, replace(usage.total, name="Total")])
    note = "Sent is the host's count of tokens. The others are the provider's."
    click.echo("\n".join(map(safe_line, [*report.caveats(usage), note])))


def _print_sizes(key: str | None, found: "Stats") -> None:
    counts = [counted(found.turns, "turn"), counted(found.messages, "message")]
    whose = counted(found.conversations, "conversation") if key is None else safe_line(key)
    click.echo(f"{whose}: {', '.join(counts)}, {entry_count(found.entries)}.")
    if found.window_tokens is not None:
        click.echo(f"Its live session takes {counted(found.window_tokens, 'token')}.")
    parts = ", ".join(f"{name} {size(count)}" for name, count in found.sizes.items() if count)
    click.echo(f"Text: {size(sum(found.sizes.values()))}" + f" ({parts})" * bool(parts) + ".")
    click.echo(f"The whole store takes {size(found.database_size)} on disk.\n")
    if found.conversations > 1:
        table([">Size", "Largest"], [(size(each.size), each.session_key) for each in found.largest])
        click.echo()


def _print_usage(by: str, usage: "list[CallTotals]", of: int = 0, option: str = "") -> None:
    from transcript_admin.reports.stats import cost

    counts = ("Calls", "Failed", "Sent", "Input", "Output", "Cache read", "Cache write", "Cost")
    rows = [[each.name or "(not named)", *astuple(each)[1:8], cost(each)] for each in usage]
    table([by, *(f">{name}" for name in counts)], rows)
    click.echo(f"{of - len(usage):,} more: raise {option}.\n" if of > len(usage) else "")


@click.command()
@key_argument(required=False)
@prefix_option
@click.option(
    "--rebuild",
    type=click.Choice(["index", "all"]),
    help="First rebuild the search index or, with all, every consumer's state too.",
)
@click.option("--yes", is_flag=True, help="Needed for --rebuild all.")
@shared_options
def verify(key: str | None, prefix: str, rebuild: str | None, yes: bool) -> None:
    """Check for damage. Exits with 6 if there is any."""
    one_scope(key, prefix)
    if rebuild == "all" and not yes:
        click.echo(
            "This would drop every consumer's state and give it each turn again. "
            "Engines would call their models for new summaries.",
            err=True,
        )
        raise unconfirmed()

    async def job(store: "Store") -> "tuple[int | None, Verification]":
        count = rebuild and await store.rebuild(key, prefix=prefix, state=rebuild == "all")
        return count or None, await store.verify(key, prefix=prefix)

    rebuilt, found = changing(job, really=rebuild is not None)
    if wants_json():
        print_json({**found.to_json(), "rebuilt": rebuilt or 0})
    else:
        if rebuilt:
            click.echo(f"Rebuilt the derived data of {counted(rebuilt, 'conversation')}.")
        if found.problems:
            rows = [(each.check, each.session_key, each.text) for each in found.problems]
            table(["Check", "Conversation", "Problem"], rows)
        checked = f"{counted(found.conversations, 'conversation')} ({entry_count(found.entries)})"
        click.echo(f"Checked {checked}." + " No problems." * (not found.problems))
    if checks := {each.check for each in found.problems}:
        remedy = "Restore a backup, or export the conversations that are whole."
        if checks <= {"index", "state"}:
            remedy = f"Mend it with --rebuild {'all' if 'state' in checks else 'index'}."
        raise Failure(f"Found {counted(len(found.problems), 'problem')}. {remedy}", Exit.PROBLEMS)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@shared_options
def backup(file: Path) -> None:
    """Copy the store to a new file, while it is in use.

    The copy of an SQLite store is a store. That of PostgreSQL is an archive for pg_restore.
    """

    async def job(store: "Store") -> tuple[int, str]:
        return await store.backup(file), store.database

    written, backend = with_store(job)
    if wants_json():
        print_json({"file": str(file), "size": written, "backend": backend})
    else:
        use = "Open it with --db." if backend == "sqlite" else "Restore it with pg_restore."
        click.echo(f"Wrote {safe_line(str(file))} ({size(written)}). {use}")


@click.command()
@shared_options
def migrate() -> None:
    """Create the store, or bring its schema up to date."""
    from transcript import SCHEMA_REVISION

    async def where(store: "Store") -> str:
        return store.location

    try:
        location, changed = with_store(where), False
    except Failure:  # any reason but the schema's recurs
        location, changed = with_store(where, writes=True), True
    if wants_json():
        print_json({"schema": SCHEMA_REVISION, "changed": changed})
    else:
        when = "now" if changed else "already"
        click.echo(f"{safe_line(location)} {when} has the current schema, {SCHEMA_REVISION}.")


@click.command()
@click.option("--full", is_flag=True, help="On PostgreSQL, rewrite the tables. Everyone waits.")
@shared_options
def vacuum(full: bool) -> None:
    """Free the space of what was removed.

    On SQLite this rewrites the file, and writers wait.
    """

    async def job(store: "Store") -> tuple[int, bool, int]:
        before = await store.size()
        return before, await store.vacuum(full=full), await store.size()

    before, complete, after = changing(job)
    if wants_json():
        print_json({"size_before": before, "size_after": after, "complete": complete})
    else:
        click.echo(f"The store took {size(before)}, and now takes {size(after)}.")
    if not complete:
        raise Failure("A reader keeps the old pages. Close it, and vacuum again.", Exit.PROBLEMS)


@click.command()
@shared_options
def rekey() -> None:
    """Encrypt the store, or change its key, while it is in use.

    List the keys, newest first, in TRANSCRIPT_ENCRYPTION_KEYS or in the file that
    TRANSCRIPT_ENCRYPTION_KEYS_FILE names. If this is interrupted, run it again.
    """

    async def job(store: "Store") -> "tuple[RekeyResult, str]":
        return await store.rekey(), store.database

    done, backend = changing(job)
    if wants_json():
        print_json(done.to_json())
    else:
        click.echo(
            f"Rewrote {counted(done.values, 'value')}. The store needs only key {done.key_id}."
        )
        if done.retired:
            click.echo(f"Keep {', '.join(done.retired)} for as long as you keep earlier backups.")
        if backend == "postgresql":
            click.echo(
                "PostgreSQL keeps old row versions and sampled statistics until `transcript vacuum "
                "--full`, and its WAL, archives and replicas until they are recycled."
            )
    if not done.complete:
        raise Failure(
            "A reader keeps the old pages. Close it, and run `transcript vacuum`.", Exit.PROBLEMS
        )
