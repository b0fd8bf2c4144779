"""Serving a store: to people in the web inspector, and to agents over MCP."""

from contextlib import suppress
from typing import TYPE_CHECKING

import click

from transcript_admin.cli.errors import port_in_use
from transcript_admin.cli.options import not_empty, shared_options
from transcript_admin.cli.output import print_json, wants_json
from transcript_admin.cli.stores import with_store

if TYPE_CHECKING:
    from transcript import Store


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8411, show_default=True, help="0 for any."
)
@shared_options
def serve(port: int) -> None:
    """Inspect the store in a browser: read-only, on this machine alone."""

    def announce(url: str) -> None:
        if wants_json():
            print_json({"url": url})
        else:
            click.echo("Open this link. Its token lasts until you press Ctrl-C.", err=True)
            click.echo(url)

    async def job(store: "Store") -> None:
        from transcript_admin import web

        with port_in_use(port):
            await web.serve(store, port, announce)

    with suppress(KeyboardInterrupt):
        with_store(job)


@click.command()
@click.option(
    "--prefix", default="", callback=not_empty, help="Serve only the keys that begin with this."
)
@shared_options
def mcp(prefix: str) -> None:
    """Serve list, read, search and expand over stdio, read-only."""

    async def job(store: "Store") -> None:
        from transcript_admin.mcp import server

        await server(store, prefix).run_stdio_async()

    with_store(job)
