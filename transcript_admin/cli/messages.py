"""Printing messages that are not entries: a draft's, a request's, an old revision's."""

import click

from transcript.messages import role_of
from transcript.models import Entry, Message, to_datetime
from transcript_admin.cli.reading import Printer
from transcript_admin.reports.entries import passages


class MessagePrinter(Printer):
    def message(self, message: Message, note: str = "") -> None:
        role = role_of(message)
        entry = Entry("", 0, "message", role, message, 1, to_datetime(0), None, False, False, False)
        click.secho(f"\n{role} {note}".rstrip(), fg="cyan", bold=True)
        for label, text in passages(entry):
            for line in self._aside(label, text) if label else self._said(text):
                click.echo(line)
