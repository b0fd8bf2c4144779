"""The `transcript` command. Database code is imported inside commands, so help is instant."""

import click

from transcript_admin.cli import browse, exchange
from transcript_admin.cli.plumbing import shared_options


@click.group(commands=[exchange.import_, browse.list_, browse.show])
@shared_options
def main() -> None:
    """Import and read agents' conversations."""
