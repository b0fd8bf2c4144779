"""What hosts have learned from providers' refusals, and how to make them forget it."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from transcript_admin.cli.options import shared_options
from transcript_admin.cli.output import listing
from transcript_admin.cli.stores import changing, key_argument

if TYPE_CHECKING:
    from engines import StandingRepair
    from transcript import Store


@click.command()
@key_argument()
@click.option("--clear", is_flag=True, help="Remove them, so that the history is sent whole again.")
@shared_options
def repairs(key: str, clear: bool) -> None:
    """List what a conversation's requests lack because a provider refused it."""

    async def job(store: "Store") -> "list[StandingRepair]":
        from engines.host.pruning_state import clear_repairs, standing_repairs
        from transcript_admin.reports.entries import require

        if await store.drafts.get(key) is None:
            await require(store, key)
        return await (clear_repairs if clear else standing_repairs)(store, key)

    found = changing(job, really=clear)
    listing(
        [each.to_json() for each in found],
        ["Cleared" if clear else "Repair", "Model", "Dialect", ">From", ">Through"],
        [[each.kind, each.model, each.dialect, each.first, each.last] for each in found],
        empty="No provider has needed a repair of this conversation.",
    )


@click.command()
@click.option("--forget", metavar="MODEL", help="Have hosts learn this model's limits afresh.")
@shared_options
def limits(forget: str | None) -> None:
    """List the windows and token ratios that hosts have learned of each model."""

    async def job(store: "Store") -> list[dict[str, Any]]:
        from engines.host import limits

        if forget is not None:
            await limits.forget(store, forget)
        known = await limits.learned(store)
        return [{"model": model, **asdict(known[model])} for model in sorted(known)]

    found = changing(job, really=forget is not None)
    listing(
        found,
        ["Model", ">Window", ">Tokens, over ours"],
        [[each["model"], each["window"], f"{each['scale']:.2f}"] for each in found],
        empty="Nothing has been learned. Hosts learn a model's limits from its errors and usage.",
    )
