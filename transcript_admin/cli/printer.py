"""A conversation as text: coloured and wrapped in a terminal, plain in a pipe."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

import click
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from transcript import Conversation, Entry, Json, Message
from transcript.messages import role_of, tool_name
from transcript_admin.reports.entries import Fragment, fragments, heading, message_fragments
from transcript_admin.text import counted, safe, safe_line

_COLOURS = {"user": "green", "assistant": "cyan", "tool": "blue", "system": "yellow"}
_ASIDE_LINES = 4  # of thinking, a call or a result, before it is folded
_SAID_LINES, _SAID_CHARACTERS = 60, 6000
_WIDEST = 120


class Printer:
    def __init__(self, *, full: bool = False) -> None:
        self._full = full
        self._wraps = sys.stdout.isatty()
        self._width = max(min(shutil.get_terminal_size().columns, _WIDEST), 20)
        self._console = Console()
        self._turn: str | None = None

    def title(self, conversation: Conversation) -> None:
        totals = (
            f"{counted(conversation.messages, 'message')} in {counted(conversation.turns, 'turn')}"
        )
        click.secho(safe_line(conversation.session_key), bold=True, nl=False)
        click.secho(f"  {totals}, since {conversation.created_at:%F}", dim=True)

    def entries(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.kind == "message" and entry.advancement_key != self._turn:
                self._turn = entry.advancement_key
                rule = f"── {entry.created_at:%F %R} UTC · turn {safe_line(self._turn or '')} "
                click.secho("\n" + rule.ljust(self._width, "─"), dim=True)
            colour = _COLOURS.get(entry.role or "", "magenta")
            lines = [
                click.style(heading(entry), fg=colour, bold=True),
                *self._body(fragments(entry)),
            ]
            click.echo("\n" * (entry.role != "tool") + "\n".join(lines))

    def preamble(self, system_prompt: str | None, tools: Sequence[Json]) -> None:
        """What a request holds before its messages."""
        if tools:
            click.echo(f"\nTools: {safe_line(', '.join(map(tool_name, tools)))}")
        if system_prompt:
            self.message({"role": "system", "content": system_prompt}, "prompt")

    def message(self, message: Message, note: str = "") -> None:
        """One that is not an entry: a draft's, a request's or an old revision's."""
        title = click.style(f"{role_of(message)} {note}".rstrip(), fg="cyan", bold=True)
        click.echo("\n".join(["", title, *self._body(message_fragments(message))]))

    def _body(self, found: Iterable[Fragment]) -> Iterator[str]:
        for each in found:
            yield from self._said(each.text) if each.kind == "said" else self._aside(each)

    def _said(self, text: str) -> list[str]:
        text = text.strip("\n")
        shown = text if self._full else "\n".join(text[:_SAID_CHARACTERS].split("\n")[:_SAID_LINES])
        lines = [f"  {line}".rstrip() for line in self._wrapped(shown, 2)]
        if shown != text:
            more = counted(len(text) - len(shown), "more character")
            lines.append(click.style(f"  … {more} (--full)", dim=True))
        return lines

    def _aside(self, fragment: Fragment) -> list[str]:
        text = fragment.text.strip("\n")
        if self._full:
            lines = self._wrapped(text, 4)
        else:
            room = (self._width if self._wraps else _WIDEST) - 4
            filled = [line for line in text.split("\n") if line.strip()]
            first = filled[:_ASIDE_LINES]
            lines = [
                _clipped(safe(line[: 2 * room].rstrip()).expandtabs(4), room) for line in first
            ]
            if more := len(filled) - len(first):
                lines.append(f"… {counted(more, 'more line')}")
        body = [click.style(f"  │ {line}".rstrip(), dim=True) for line in lines if text]
        if fragment.kind == "result":  # the heading says so already
            return body or [click.style("  (empty)", dim=True)]
        colour = {"error": "red", "call": "yellow"}.get(fragment.kind)
        return [click.style(f"  {safe_line(fragment.label)}", fg=colour, italic=not colour), *body]

    def _wrapped(self, text: str, indent: int) -> list[str]:
        if not self._wraps:
            return safe(text).split("\n")
        lines = Text(safe(text)).wrap(self._console, self._width - indent, tab_size=4)
        return [line.plain for line in lines]


def _clipped(line: str, room: int) -> str:
    return line if cell_len(line) <= room else set_cell_size(line, room - 1) + "…"
