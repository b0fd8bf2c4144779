"""The `transcript` command. Database code is imported inside commands, so help is instant."""

import click

from transcript_admin.cli import browse, context, doctor, exchange, plugins, search, workers
from transcript_admin.cli.plumbing import shared_options


@click.group(commands=[exchange.import_, exchange.export, browse.list_, browse.show])
@shared_options
def main() -> None:
    """Import and read agents' conversations."""


for command in (context.context, context.compact, doctor.doctor, plugins.plugins):
    main.add_command(command)
main.add_command(search.search)
main.add_command(workers.worker)
main.add_command(workers.jobs)
