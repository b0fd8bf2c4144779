"""Serving a store to agents over MCP."""

import click

from transcript_admin.cli.plumbing import Exit, Failure, shared_options, with_store


@click.command()
@click.option("--prefix", default="", help="Serve only the keys that begin with this.")
@shared_options
def mcp(prefix: str) -> None:
    """Serve list, read, search and expand over stdio, read-only."""
    try:
        from transcript_admin.mcp import server
    except ModuleNotFoundError as error:
        raise Failure(
            'This needs the mcp extra. In a clone: pip install ".[mcp]"', Exit.USAGE
        ) from error
    with_store(lambda store: server(store, prefix).run_stdio_async())
