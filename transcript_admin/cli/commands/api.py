"""The HTTP service, and the tokens that open it."""

import logging
import os
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import click

from transcript_admin.cli.errors import Exit, Failure, port_in_use
from transcript_admin.cli.functions import summariser_of, summary_options
from transcript_admin.cli.options import given_config, host_options, not_empty, shared_options
from transcript_admin.cli.output import answer, listing
from transcript_admin.cli.stores import changing, with_store

if TYPE_CHECKING:
    from transcript import Store


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8412, show_default=True, help="0 for any."
)
@click.option(
    "--host",
    "address",
    default="127.0.0.1",
    show_default=True,
    callback=not_empty,
    help="The address to listen on.",
)
@click.option(
    "--upstream",
    metavar="URL",
    callback=not_empty,
    help="The base URL of a server of Responses. Its key is TRANSCRIPT_UPSTREAM_KEY.",
)
@click.option("--engine", help="The engine to assemble with. Default: the configured one.")
@click.option(
    "--context-window",
    type=click.IntRange(1),
    default=128_000,
    show_default=True,
    help="Of the models. A smaller one is learned from a refusal.",
)
@summary_options
@host_options
def api(port: int, address: str, upstream: str | None, **options: Any) -> None:
    """Serve the store over HTTP, to those who hold a token, until SIGTERM or Ctrl-C."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    summariser = summariser_of(options)

    async def job(store: "Store") -> None:
        from engines import Host
        from transcript_admin.api import Upstream, application, serve

        async with AsyncExitStack() as stack:
            key = os.environ.get("TRANSCRIPT_UPSTREAM_KEY")
            models = await stack.enter_async_context(Upstream(upstream, key)) if upstream else None
            host = Host(store, config=given_config(), summariser=summariser, **options)
            await host.__aenter__()
            stack.push_async_callback(host.close, wait=False)  # its background work stays due
            if not await store.tokens.list():
                click.echo("There is no token yet. Run `transcript token create`.", err=True)
            with port_in_use(port):
                await serve(
                    application(host, models), address, port, lambda url: answer({"url": url}, url)
                )

    with_store(job, writes=True)


@click.group()
def token() -> None:
    """Create, list and revoke the tokens of `transcript api`."""


@token.command()
@click.option("--prefix", callback=not_empty, help="It reaches only keys that begin with this.")
@click.option("--everywhere", is_flag=True, help="It reaches the whole store.")
@click.option("--read-only", is_flag=True, help="It may change nothing.")
@click.option("--name", default="", help="To tell it from others in the list.")
@shared_options
def create(prefix: str | None, everywhere: bool, read_only: bool, name: str) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    if bool(prefix) == everywhere:
        raise Failure("Give --prefix, such as user-7/, or --everywhere.", Exit.USAGE)
    secret = with_store(
        lambda store: store.tokens.create(prefix=prefix or "", read_only=read_only, name=name),
        writes=True,
    )
    answer({"token": secret}, secret)


@token.command("list")
@shared_options
def list_() -> None:
    """List the tokens. A token begins with tsk_ and its id."""
    found = with_store(lambda store: store.tokens.list())
    rows = [
        (
            *(each.id, each.prefix or "(everywhere)", "read" if each.read_only else "read, write"),
            *(f"{each.created_at.astimezone():%Y-%m-%d %H:%M}", each.name or None),
        )
        for each in found
    ]
    headings = ["Id", "Prefix", "May", "Created", "Name"]
    listing([each.to_json() for each in found], headings, rows, empty="There is no token.")


@token.command()
@click.argument("id")
@shared_options
def revoke(id: str) -> None:
    """Refuse a token from now on, on every replica."""
    id = id.removeprefix("tsk_").partition("_")[0]
    changing(lambda store: store.tokens.revoke(id))
    answer({"revoked": id}, f"Token {id} is revoked.")
