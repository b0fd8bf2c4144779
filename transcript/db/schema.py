"""The tables. Every key leads with the conversation, so they can be sharded by it.

Times are microseconds since 1970 and never decide the order of entries. Bodies are JSON text
that SQL never parses. There are no foreign keys, which would cost a lookup per row: a writer
holds the conversation's row, and `delete` clears every table that has a `conversation_id`.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    literal_column,
)

VERSION_TABLE = "transcript_version"
REVISIONS = ("0001",)  # every migration, oldest first, so that opening needs no Alembic

metadata = MetaData()

# Keys sort by their bytes on both backends, which makes a prefix a range.
Key = Text().with_variant(Text(collation="C"), "postgresql")

# A partial index serves only a query that spells its condition alike, with no parameter.
IS_EVENT = literal_column("(kind <> 'message')", Boolean)
IS_CHANGED = literal_column("(changed)", Boolean)
IS_STANDING = literal_column("(pinned OR role = 'system')", Boolean)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _part_of_key(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


conversations = Table(
    "transcript_conversations",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    _required("session_key", Key),
    _required("nonce", BigInteger),  # of the imaginary entry 0, which begins the first session
    _required("head_seq", BigInteger),
    _required("head_nonce", BigInteger),
    _required("session_id", Text),  # the id of the entry that began the live session
    _required("reset_seq", BigInteger),
    _required("last_key", Key),  # of the newest turn not retracted, or empty
    _required("messages", BigInteger),
    _required("turns", BigInteger),
    _required("updated_at", BigInteger),  # the time of the head entry
    _required("changed", Boolean),  # set by every append; workers find their work through it
    _required("created_at", BigInteger),
    Column("parent_id", BigInteger),  # the nearest ancestor that still exists
    Column("forked_from", Key),
    Column("forked_at_seq", BigInteger),
    Column("metadata", Text),
    Index("transcript_conversations_by_key", "session_key", unique=True),
    Index("transcript_conversations_by_time", "updated_at", "id"),
    sqlite_autoincrement=True,
)

entries = Table(
    "transcript_entries",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("seq"),
    _required("nonce", BigInteger),  # random; with `seq`, the entry's id
    _required("kind", Text),
    Column("role", Text),
    Column("advancement_key", Key),
    _required("created_at", BigInteger),
    _required("revision", Integer),
    _required("aborted", Boolean),
    _required("retracted", Boolean),
    _required("pinned", Boolean),
    _required("size", Integer),
    _required("body", Text),
)

turns = Table(
    "transcript_turns",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("advancement_key", Key),
    _required("first_seq", BigInteger),
    _required("last_seq", BigInteger),
    Column("metadata", Text),
    sqlite_with_rowid=False,
)

revisions = Table(
    "transcript_revisions",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("seq"),
    _part_of_key("revision", Integer),
    _required("replaced_at", BigInteger),
    _required("body", Text),
)

drafts = Table(
    "transcript_drafts",
    metadata,
    _part_of_key("conversation_id"),
    _required("advancement_key", Key),
    _required("token", BigInteger),  # of the newest attempt
    _required("lease_until", BigInteger),
    _required("length", Integer),
    Column("after_key", Key),
    Column("replaces", Key),
    Column("metadata", Text),
    sqlite_with_rowid=False,
)

draft_messages = Table(
    "transcript_draft_messages",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("position", Integer),
    _required("role", Text),
    _required("created_at", BigInteger),
    _required("pinned", Boolean),
    _required("size", Integer),
    _required("body", Text),
)


def _partial(name: str, *columns: Any, where: Any, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


_partial(
    "transcript_conversations_by_parent",
    conversations.c.parent_id,
    where=conversations.c.parent_id.is_not(None),
)
_partial("transcript_conversations_changed", conversations.c.id, where=IS_CHANGED)
_partial("transcript_events", *entries.c["conversation_id", "kind", "seq"], where=IS_EVENT)
_partial(
    "transcript_events_by_key",
    *entries.c["conversation_id", "kind", "advancement_key"],
    where=IS_EVENT,
    unique=True,
)
_partial("transcript_standing", *entries.c["conversation_id", "pinned", "seq"], where=IS_STANDING)
