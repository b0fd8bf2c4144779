"""What a reader makes of a file, whatever its format."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from msgspec import Struct

from transcript.messages import role_of
from transcript.messages.parts import string
from transcript.models import Json, to_micros

ROOT = -1
LATEST = 10**17  # microseconds; well inside the years that a `datetime` holds

# Other records have a "role" too, such as a team's members.
_SAID = ("content", "parts", "text", "tool_calls", "function_call", "refusal", "command", "summary")

Kind = Literal[
    "message", "note", "compaction", "reset", "retraction",
    "hide", "rewrite", "switch", "abort", "title",
]  # fmt: skip


class Step(Struct, gc=False):
    """One thing for the log. A longer file yields the same steps and then more.

    Its `id` is the source's own, or "#" and a position, and never comes from its text. `start`
    names a message by how many message steps came before it:

    - the first that a `compaction` keeps, or that a `retraction` hides with all that follow;
    - the one that is to `hide` alone, or to `rewrite` as `value`;
    - the one that a `message` of a tree follows, or ROOT. Such steps may come in any order that
      has parents first, and a `switch` then names the end of the live branch.

    An `abort` ends the turn so far as aborted. The `summary` of a `title` is the title.
    """

    kind: Kind
    id: str
    line: int
    at: int | None
    value: Json
    summary: str = ""
    start: int | None = None
    joins: bool = False  # a user's message that opens no turn
    injected: bool = False  # a user's message that the program wrote
    optional: bool = False  # nothing is lost, or reported, if the log cannot take it as it is


class Problem(NamedTuple):
    line: int
    reason: str


Steps = Iterable[Step | Problem]


class Source(NamedTuple):
    """One conversation of a file. `origin` tells it from others that might take its key."""

    session_key: str
    origin: str
    steps: Steps
    parent_key: str | None = None  # of a subagent
    metadata: Json | None = None
    apart: "Source | None" = None  # of a file's only source: written instead, if the store has it


class LeftOut(NamedTuple):
    """A part of a file that is not imported, on purpose."""

    session_key: str
    reason: str


def titled(title: object, line: int) -> list[Step]:
    return [Step("title", "title", line, None, {}, text)] if (text := string(title).strip()) else []


def unknown(line: int, kind: object) -> Problem:
    return Problem(line, f"unknown or incomplete record {kind!r:.60}; kept as a note")


def holds_message(record: Json) -> bool:
    """Programs keep adding records of their own, and only one with a message in it is a loss."""
    return any(type(each) is dict and is_message(each) for each in (record, *record.values()))


def is_message(value: Json) -> bool:
    if isinstance(value.get("role"), str):
        return not value.keys().isdisjoint(_SAID)
    return role_of(value) != "other"


def time_of(value: object) -> int | None:
    """Microseconds, from ISO text (UTC unless it says) or from epoch seconds or milliseconds."""
    if isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value)
        except ValueError:
            return None
        at = to_micros(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
        return at if 0 <= at < LATEST else None
    if isinstance(value, int | float) and 1e8 < value < 1e14:
        return round(value * (1e6 if value < 1e11 else 1e3))
    return None
