"""A turn as it is handed to a backend, and what comes back."""

from dataclasses import dataclass
from typing import NamedTuple

from transcript.models import Role


class Record(NamedTuple):
    """What is about to become an entry, already serialised."""

    role: Role | None
    created_at: int
    pinned: bool
    size: int
    body: str


@dataclass(slots=True)
class NewTurn:
    """A turn on its way to the log, and the conditions under which it may enter."""

    session_key: str
    advancement_key: str
    records: list[Record]
    nonce: int
    metadata: str | None = None
    session_id: str | None = None
    after_key: str | None = None
    replaces: str | None = None
    aborted: bool = False
    token: int | None = None  # of the attempt whose draft this is

    @property
    def weight(self) -> int:
        return weight(self.records) + len(self.metadata or "")


def size_of(records: list[Record]) -> int:
    return sum([record.size for record in records])


def weight(records: list[Record]) -> int:
    """About the bytes of memory that they take."""
    return size_of(records) + 200 * len(records)


class Appended(NamedTuple):
    """Where a new turn left the head of its conversation."""

    conversation_id: int
    head_seq: int
    session_id: str
