"""The `transcript` command. Database code is imported inside commands, so help is instant."""

import click

from transcript_admin.cli import (
    browse,
    calls,
    context,
    doctor,
    drafts,
    exchange,
    log,
    mcp,
    openclaw,
    plugins,
    removal,
    search,
    serve,
    upkeep,
    workers,
)
from transcript_admin.cli.plumbing import shared_options


@click.group(commands=[exchange.import_, exchange.export, browse.list_, browse.show])
@shared_options
def main() -> None:
    """Import and read agents' conversations."""


for command in (context.context, context.compact, doctor.doctor, plugins.plugins):
    main.add_command(command)
main.add_command(search.search)
main.add_command(serve.serve)
main.add_command(mcp.mcp)
main.add_command(openclaw.openclaw)
main.add_command(workers.worker)
main.add_command(workers.jobs)
for command in (log.tail, log.history, log.restore, log.fork, calls.calls, drafts.drafts):
    main.add_command(command)
for command in (upkeep.stats, upkeep.verify, upkeep.backup, upkeep.migrate, upkeep.vacuum):
    main.add_command(command)
for command in (removal.erase, removal.delete, removal.prune):
    main.add_command(command)
