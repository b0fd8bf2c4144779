"""What an import did."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from transcript.errors import Conflict
from transcript.models import Json, Model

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
    status: str = "imported"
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

    def add(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            setattr(self, name, getattr(self, name) + count)

    def fail(self, error: Exception) -> None:
        self.status = "conflict" if isinstance(error, Conflict) else "refused"
        self.reason = _TOO_DEEP if isinstance(error, RecursionError) else str(error)

    def report(self, line: int, reason: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _LISTED:
            self.problems.append({"line": line, "reason": reason})
