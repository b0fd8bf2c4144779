"""The `transcript` command. `commands` has its parts, and the modules here what they share."""

import click

from transcript_admin.cli.commands import (
    api,
    browse,
    calls,
    context,
    doctor,
    drafts,
    exchange,
    log,
    openclaw,
    plugins,
    providers,
    removal,
    scan,
    search,
    serve,
    upkeep,
    workers,
)
from transcript_admin.cli.options import shared_options

_COMMANDS = [
    *(exchange.import_, exchange.export),
    *(browse.list_, browse.show, search.search, calls.calls, drafts.drafts),
    *(log.tail, log.history, log.restore, log.fork),
    *(context.context, context.compact, doctor.doctor, plugins.plugins),
    *(providers.repairs, providers.limits),
    *(workers.worker, workers.jobs),
    *(upkeep.stats, upkeep.verify, upkeep.backup, upkeep.migrate, upkeep.vacuum, upkeep.rekey),
    *(scan.scan, removal.erase, removal.delete, removal.prune),
    *(serve.serve, api.api, api.token, serve.mcp, openclaw.openclaw),
]


@click.group(commands=_COMMANDS)
@shared_options
def main() -> None:
    """Import, read and look after agents' conversations."""
