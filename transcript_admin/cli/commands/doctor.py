"""Checking a deployment."""

from typing import TYPE_CHECKING

import click

from transcript_admin.cli.errors import Exit
from transcript_admin.cli.options import given_config, host_options
from transcript_admin.cli.output import print_json, wants_json
from transcript_admin.cli.stores import running_plugins
from transcript_admin.text import safe_line

if TYPE_CHECKING:
    from transcript_admin.reports.doctor import Diagnosis

_COLOURS = {"fault": "red", "warning": "yellow"}


@click.command()
@host_options
def doctor(**folders: str | None) -> None:
    """Check plugins, workers, their work and drafts. Exits with 6 on a fault."""
    from transcript_admin.reports.doctor import diagnose

    diagnosis = running_plugins(lambda store: diagnose(store, given_config(), **folders))
    if wants_json():
        print_json(diagnosis.to_json())
    else:
        _print(diagnosis)
    if not diagnosis.ok:
        raise SystemExit(Exit.PROBLEMS)


def _print(diagnosis: "Diagnosis") -> None:
    from engines.plugins.config import file_in_use

    if status := diagnosis.status:
        why = "the default" if status.source == "default" else "selected in the configuration"
        if status.reason:
            why = "in place of the selected one"
        memory = "none" if status.memory_error else status.memory or "none"
        click.echo(safe_line(f"Config: {file_in_use(given_config()) or 'none'}"))
        click.echo(safe_line(f"Engine: {status.active} ({why})"))
        click.echo(safe_line(f"Memory: {memory}"))
    for finding in diagnosis.findings:
        label = click.style(finding.level, fg=_COLOURS.get(finding.level))
        click.echo(f"{label} ({finding.topic}): {safe_line(finding.text)}")
        click.echo(f"  {safe_line(finding.advice)}")
    if diagnosis.ok:
        click.secho("No faults.", fg="green")
