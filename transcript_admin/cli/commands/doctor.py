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


@click.command()
@host_options
def doctor(**folders: str | None) -> None:
    """Check plugins, consumers and drafts. Exits with 6 on a fault."""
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
        label = click.style(finding.level, fg="red" if finding.level == "fault" else "yellow")
        click.echo(f"{label} ({finding.topic}): {safe_line(finding.text)}")
    if diagnosis.ok:
        click.secho("No faults.", fg="green")
