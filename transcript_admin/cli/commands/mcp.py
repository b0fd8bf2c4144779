"""Serving a store to agents over MCP."""

from typing import TYPE_CHECKING

import click

from transcript_admin.cli.options import not_empty, shared_options
from transcript_admin.cli.stores import with_store

if TYPE_CHECKING:
    from transcript import Store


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
