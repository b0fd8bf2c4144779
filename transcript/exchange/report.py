"""What an import did."""

import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from transcript.errors import Conflict, InvalidInput
from transcript.models import Json, Model

UNREADABLE = (InvalidInput, OSError, sqlite3.Error, RecursionError, UnicodeError)

_LISTED = 1000
_TOO_DEEP = "A record is nested hundreds of levels deep. Remove it, and import the file again."


@dataclass(slots=True)
class Imported(Model):
    """What one conversation of a file added, or why a file or a conversation was left out.

    `status` is "imported"; "skipped" for a file in a folder that is no transcript, or a part of a
    file that is left out on purpose; "conflict" if the key holds something else; or "refused".
    `problems` lists the first of `problem_count`.
    """

    path: str = ""
    format: str | None = None
    session_key: str | None = None
    status: Literal["imported", "skipped", "conflict", "refused"] = "imported"
    reason: str | None = None
    messages: int = 0
    turns: int = 0
    compactions: int = 0
    resets: int = 0
    notes: int = 0
    drafts: int = 0
    retracted: int = 0
    problem_count: int = 0
    problems: list[Json] = field(default_factory=list)


def count(result: Imported, added: Mapping[str, int]) -> None:
    for name, number in added.items():
        setattr(result, name, getattr(result, name) + number)


def fail(result: Imported, error: Exception) -> None:
    result.status = "conflict" if isinstance(error, Conflict) else "refused"
    result.reason = _TOO_DEEP if isinstance(error, RecursionError) else str(error)


def problem(result: Imported, line: int, reason: str) -> None:
    result.problem_count += 1
    if len(result.problems) < _LISTED:
        result.problems.append({"line": line, "reason": reason})
