"""Seeing a conversation as the model would, and compacting it."""

from textwrap import indent
from typing import TYPE_CHECKING, Any

import click

from transcript_admin.cli.errors import Exit, Failure
from transcript_admin.cli.options import given_config, host_options
from transcript_admin.cli.output import print_json, wants_json
from transcript_admin.cli.stores import key_argument, running_plugins, with_store
from transcript_admin.text import counted, safe, safe_line

if TYPE_CHECKING:
    from engines.context.request import Context
    from engines.host.compaction import CompactOutcome
    from engines.host.host import Host
    from transcript import Store

_engine = click.option("--engine", metavar="ID", help="Default: the selected one.")
_context_window = click.option(
    "--context-window",
    type=click.IntRange(1),
    default=128_000,
    show_default=True,
    metavar="TOKENS",
    help="The model's size.",
)


@click.command()
@key_argument()
@_engine
@_context_window
@click.option("--token-budget", type=click.IntRange(1), metavar="TOKENS", help="For the request.")
@click.option("--prompt", help="As if this were the next input. It is not stored.")
@click.option("--dialect", help="Default: that of the conversation's messages.")
@host_options
def context(key: str, prompt: str | None, engine: str | None, **options: Any) -> None:
    """Show what the model would see. Nothing is written."""
    from transcript_admin.reports.entries import require

    async def job(store: "Store") -> "Context":
        await require(store, key)
        async with _host(store, engine, strict=engine is not None, **options) as host:
            return await host.assemble(key, prompt=prompt)

    assembled = running_plugins(job)
    if wants_json():
        print_json(assembled.to_json())
    else:
        _print(assembled)


@click.command()
@key_argument()
@click.option("--instructions", help="What the summary should keep.")
@_engine
@_context_window
@click.option(
    "--share",
    type=click.FloatRange(0, 1, min_open=True),
    help="Summarise only this fraction, oldest first.",
)
@host_options
def compact(
    key: str, instructions: str | None, share: float | None, engine: str | None, **options: Any
) -> None:
    """Summarise a conversation's older messages. They stay in its log."""
    from transcript_admin.reports.entries import require

    async def job(store: "Store") -> "CompactOutcome":
        # Strict: an operator would rather hear of a broken engine than get another's summary.
        async with _host(store, engine, strict=True, memory="none", **options) as host:
            return await host.compact(key, force=True, instructions=instructions, share=share)

    with_store(lambda store: require(store, key))  # opening to write would create a mistyped store
    outcome = running_plugins(job, writes=True)
    if wants_json():
        print_json(outcome.to_json())
    elif outcome.compacted:
        before, after = outcome.tokens_before, outcome.tokens_after
        sizes = "" if before is None or after is None else f" from {before:,} to {after:,} tokens"
        click.echo(f"Compacted {safe_line(key)}{sizes}.")
        if outcome.summary:
            click.echo(f"\n{indent(safe(outcome.summary), '  ')}")
    else:
        reason = safe_line(outcome.reason or "the engine gave no reason").rstrip(".")
        click.echo(f"Not compacted: {reason}.", err=not outcome.ok)
    if not outcome.ok:
        raise SystemExit(Exit.FAILED)


def _host(store: "Store", engine: str | None, **options: Any) -> "Host":
    from engines.host.host import Host
    from engines.plugins.choice import Plugins
    from engines.plugins.config import load_config

    config = load_config(given_config())
    if engine is not None and (reason := Plugins(config).why_off("engine", engine)):
        raise Failure(f"{reason}. Enable it, or leave out --engine.")
    return Host(store, engine, config=config, **options)


def _print(assembled: "Context") -> None:
    from transcript_admin.cli.printer import Printer

    click.secho(
        f"Engine {safe_line(assembled.engine)}: {counted(len(assembled.messages), 'message')}, "
        f"{assembled.estimated_tokens:,} of {assembled.token_budget:,} tokens; "
        f"{counted(assembled.left_out, 'message')} of the window left out.",
        bold=True,
    )
    if assembled.fallback_reason:
        click.secho(f"Not the selected engine: {safe_line(assembled.fallback_reason)}", fg="yellow")
    printer = Printer(full=True)
    printer.preamble(assembled.system_prompt, assembled.tools)
    for message in assembled.messages:
        printer.message(message)
