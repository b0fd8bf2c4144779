"""What a reader makes of a file, whatever its format."""

from typing import Literal, NamedTuple

from transcript.models import Json


class Step(NamedTuple):
    """One source record. Its key comes from its id or position, never from its text."""

    kind: Literal["message", "compaction", "reset", "note"]
    key: str
    line: int
    at: int | None
    value: Json
    summary: str = ""
    first_kept: str | None = None  # the key of an earlier step
    is_cut: bool = False  # a later compaction names this step as its first kept one


class Problem(NamedTuple):
    line: int
    reason: str
