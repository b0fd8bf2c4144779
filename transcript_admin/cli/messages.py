"""Printing messages that are not entries: a draft's, a request's, an old revision's."""

import click

from transcript.messages import role_of
from transcript.models import Message
from transcript_admin.cli.reading import Printer
from transcript_admin.reports.entries import message_passages


class MessagePrinter(Printer):
    def message(self, message: Message, note: str = "") -> None:
        click.secho(f"\n{role_of(message)} {note}".rstrip(), fg="cyan", bold=True)
        for label, text in message_passages(message):
            for line in self._aside(label, text) if label else self._said(text):
                click.echo(line)
