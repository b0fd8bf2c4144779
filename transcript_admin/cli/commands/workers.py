"""Running background work, and seeing how it stands."""

import asyncio
import logging
import signal
from typing import TYPE_CHECKING, Any

import click

from transcript_admin.cli.errors import Exit, Failure
from transcript_admin.cli.functions import function, summariser_of, summary_options
from transcript_admin.cli.options import (
    given_config,
    host_options,
    one_scope,
    prefix_option,
    shared_options,
)
from transcript_admin.cli.output import answer, listing
from transcript_admin.cli.stores import changing, key_argument, with_store
from transcript_admin.text import counted, safe_line

if TYPE_CHECKING:
    from transcript import Consumer, Store


@click.command()
@click.option("--once", is_flag=True, help="Do what is due now, then exit.")
@click.option(
    "--concurrency",
    type=click.IntRange(1, 1000),
    default=4,
    show_default=True,
    help="The most runs at once.",
)
@click.option("--engine", help="The engine to serve. Default: the configured one.")
@click.option("--job", "jobs", multiple=True, metavar="MODULE:FUNCTION", help="A job to run.")
@click.option("--feed", "feeds", multiple=True, metavar="MODULE:FUNCTION", help="A feed to run.")
@summary_options
@click.option(
    "--context-window",
    type=click.IntRange(1),
    default=128_000,
    show_default=True,
    help="For conversations that no host has served yet.",
)
@prefix_option
@host_options
def worker(
    once: bool,
    jobs: tuple[str, ...],
    feeds: tuple[str, ...],
    **options: Any,
) -> None:
    """Index, deliver turns, maintain and run jobs and feeds, until SIGTERM or Ctrl-C."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    options["jobs"] = [function(name) for name in jobs]
    options["feeds"] = [function(name) for name in feeds]
    options["summariser"] = summariser_of(options)

    async def work(store: "Store") -> tuple[int, int]:
        from engines import Worker

        async with Worker(store, config=given_config(), **options) as running:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, running.stop)
            if not once:
                click.echo(f"Working on {safe_line(store.location)}.", err=True)
            await (running.run_once() if once else running.run())
            return running.done, running.failed

    done, failed = with_store(work, writes=True)
    line = f"{counted(done, 'run')} of an engine, a job or a feed done, {failed:,} failed."
    answer({"done": done, "failed": failed}, line)
    if once and failed:
        raise Failure("Some work failed. `transcript jobs` has the errors.", Exit.PROBLEMS)


@click.command()
@key_argument(required=False)
@click.option("--name", help="Only this consumer, such as engine:lossless or job:shrink.")
@click.option("--retry", is_flag=True, help="Make the failing and parked ones due now.")
@click.option("--forget", is_flag=True, help="Remove --name everywhere, with its state.")
@click.option("--yes", is_flag=True, help="Really forget.")
@click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    default=100,
    show_default=True,
    help="The most to list.",
)
@prefix_option
@shared_options
def jobs(
    key: str | None, name: str | None, retry: bool, forget: bool, yes: bool, limit: int, prefix: str
) -> None:
    """List due, running and parked work, in one conversation or in all."""
    one_scope(key, prefix)
    if forget and (name is None or key or prefix or retry):
        raise click.UsageError("--forget takes --name, and applies to every conversation.")
    if forget and not yes:
        raise Failure(f"This would remove {name}'s positions and state. Add --yes.", Exit.USAGE)

    def chosen(found: "list[Consumer]") -> "list[Consumer]":
        return [c for c in found if key in (None, c.session_key) and name in (None, c.name)]

    async def change(store: "Store") -> int:
        if forget:
            return await store.work.forget(name or "")
        failing = chosen(await store.consumers.failing(prefix=key or prefix, limit=100_000))
        return sum([await store.consumers.retry(c.session_key, c.name) for c in failing])

    if retry or forget:
        count, verb = changing(change), "forgotten" if forget else "retried"
        answer({verb: count}, f"{count:,} {verb}.")
        return
    reach = 100_000 if key or name else limit
    listed = with_store(lambda store: store.work.list(prefix=key or prefix, limit=reach))
    found = chosen(listed)[:limit]
    listing(
        [{**c.to_json(), "state": c.state, "lag": c.lag} for c in found],
        ["State", ">Lag", "Name", "Key", ">Failures", "Error"],
        [(c.state, c.lag, c.name, c.session_key, c.failures, c.error) for c in found],
        empty="No work is due.",
    )
