"""Model calls, and exactly what each one saw."""

from typing import TYPE_CHECKING

import click

from transcript_admin.cli.options import shared_options
from transcript_admin.cli.output import listing, print_json, wants_json
from transcript_admin.cli.stores import key_argument, with_store
from transcript_admin.text import counted, cut, safe_line

if TYPE_CHECKING:
    from transcript import ModelCall, ModelRequest, Store
    from transcript_admin.reports.omissions import Omissions


@click.command()
@key_argument()
@click.argument("number", type=click.IntRange(1), required=False)
@click.option("--limit", type=click.IntRange(1, 10_000), default=40, help="Size of a page.")
@click.option("--before", type=click.IntRange(1), metavar="NUMBER", help="Only earlier calls.")
@shared_options
def calls(key: str, number: int | None, limit: int, before: int | None) -> None:
    """List model calls or, with a number, show what one saw."""
    if number is not None:
        request, missing = with_store(lambda store: _seen(store, key, number))
        if wants_json():
            print_json({**request.to_json(), "omissions": missing.to_json()})
        else:
            _print_request(request, missing)
        return

    async def job(store: "Store") -> "list[ModelCall]":
        from transcript_admin.reports.entries import require

        found = await store.calls.list(key, before=before, limit=limit)
        if not found and await store.drafts.get(key) is None:
            await require(store, key)
        return found[::-1]

    found = with_store(job)
    counts = (">Sent", ">Budget", ">Input", ">Output")
    listing(
        [call.to_json() for call in found],
        [">Call", "Started (UTC)", "Turn", "Engine", "Model", *counts, "Outcome"],
        [_row(call) for call in found],
        empty="No model calls are recorded. Hosts record them; imports have none. "
        "`transcript context` shows what the next call would be sent.",
        more=f"Earlier: --before {found[0].number}" if found and found[0].number > 1 else None,
    )


async def _seen(store: "Store", key: str, number: int) -> "tuple[ModelRequest, Omissions]":
    from transcript_admin.reports.omissions import omissions

    request = await store.calls.request(key, number)
    return request, await omissions(store, key, request)


def _row(call: "ModelCall") -> list[object]:
    return [
        *(str(call.number), f"{call.started_at:%F %T}", call.advancement_key, call.engine),
        *(call.model, call.tokens, call.budget, call.input_tokens, call.output_tokens),
        cut(_outcome(call), 49),
    ]


def _outcome(call: "ModelCall") -> str:
    if call.ended_at is None:
        return "no end recorded"
    return call.error or f"ok in {(call.ended_at - call.started_at).total_seconds():.1f} s"


def _print_request(request: "ModelRequest", missing: "Omissions") -> None:
    from transcript import seq_of
    from transcript_admin.cli.printer import Printer

    call, printer = request.call, Printer(full=True)
    turn = f"Call {call.number} of turn {call.advancement_key}, {call.started_at:%F %T} UTC"
    click.secho(safe_line(turn), bold=True)
    sent = f"{counted(len(request.messages), 'message')}, {call.tokens:,} of {call.budget:,} tokens"
    click.echo(safe_line(f"Engine {call.engine}, model {call.model or 'not named'}: {sent}"))
    click.echo(safe_line(f"Outcome: {_outcome(call)}"))
    if call.repairs:
        click.echo(safe_line(f"Repairs: {', '.join(call.repairs)}"))
    click.secho("\nLeft out", bold=True)
    for gap in missing.gaps:
        span = f"s #{gap.first} to #{gap.last}" if gap.last > gap.first else f" #{gap.first}"
        click.echo(f"  Message{span} {gap.explained}.")
    for each in missing.cuts:
        click.echo(f"  Message #{each.seq} was sent {each.explained}.")
    if not (missing.gaps or missing.cuts):
        click.echo("  Nothing that the log held.")
    if request.passages:
        click.secho("\nRecalled", bold=True)
    for passage in request.passages:
        source = f"#{seq_of(passage.entry_id)} of {passage.session_key}"
        click.echo(safe_line(f"  {source}: {cut(passage.text, 80)}"))
    printer.preamble(request.system_prompt, request.tools)
    for message, seq in zip(request.messages, request.sources, strict=True):
        printer.message(message, "(not in the log)" if seq is None else f"#{seq}")
