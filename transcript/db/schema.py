"""The tables. Every key leads with the conversation, so they can be sharded by it.

Times are microseconds since 1970 and never decide the order of entries. Bodies are JSON text
that SQL never parses. There are no foreign keys, which would cost a lookup per row: a writer
holds the conversation's row, and `delete` clears every table whose key leads with it.
"""

from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Boolean,
    Column,
    ColumnClause,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    literal_column,
)

from transcript.db.encryption import Encrypted

VERSION_TABLE = "transcript_version"
REVISIONS = ("0001", "0002")  # every migration, oldest first, so that opening needs no Alembic
SCHEMA_REVISION = REVISIONS[-1]

metadata = MetaData()

# Keys sort by their bytes on both backends, which makes a prefix a range.
Key = Text().with_variant(Text(collation="C"), "postgresql")
Rowid = BigInteger().with_variant(Integer, "sqlite")  # as a table's key, it needs no index there

# A partial index serves only a query that spells its condition alike, with no parameter.
# These have no type, since SQLite would get a Boolean one as `(...) = 1`.
IS_EVENT: ColumnClause[bool] = literal_column("(kind <> 'message')")
IS_UNSWEPT: ColumnClause[bool] = literal_column("(unswept)")
IS_FAILING: ColumnClause[bool] = literal_column("(failures > 0)")
IS_UNPURGED: ColumnClause[bool] = literal_column("(unpurged)")
IS_QUEUED: ColumnClause[bool] = literal_column("(seq IS NULL)")
IS_STANDING: ColumnClause[bool] = literal_column("(pinned OR role = 'system')")


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _flag(name: str) -> Column[Any]:
    return Column(name, Boolean, nullable=False, server_default=false())


def _part_of_key(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


conversations = Table(
    "transcript_conversations",
    metadata,
    Column("id", Rowid, primary_key=True),
    _required("session_key", Key),
    _required("nonce", BigInteger),  # of the imaginary entry 0, which begins the first session
    _required("head_seq", BigInteger),
    _required("head_nonce", BigInteger),
    _required("session_id", Text),  # the id of the entry that began the live session
    _required("reset_seq", BigInteger),
    _required("last_key", Key),  # of the newest turn not retracted, or empty
    _required("messages", BigInteger),
    _required("turns", BigInteger),
    _required("updated_at", BigInteger),  # the time of the head entry, unless imported
    _required("unswept", Boolean),  # set by every append; workers find their work through it
    _required("created_at", BigInteger),
    Column("parent_id", BigInteger),  # the nearest ancestor that still exists
    Column("forked_from", Key),
    Column("forked_at_seq", BigInteger),
    Column("metadata", Encrypted),
    Index("transcript_conversations_by_key", "session_key", unique=True),
    # With `created_at`, a listing passes over those begun too late without reading their rows.
    Index("transcript_conversations_by_time", "updated_at", "id", "created_at"),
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
    _required("body", Encrypted),
)

turns = Table(
    "transcript_turns",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("advancement_key", Key),
    _required("first_seq", BigInteger),
    _required("last_seq", BigInteger),
    Column("metadata", Encrypted),
    _flag("erased"),  # so a retry cannot match
    _flag("unrun"),  # it was aborted, and its last calls are known not to have run
    sqlite_with_rowid=False,
)

revisions = Table(
    "transcript_revisions",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("seq"),
    _part_of_key("revision", Integer),
    _required("replaced_at", BigInteger),
    _required("body", Encrypted),
)

drafts = Table(
    "transcript_drafts",
    metadata,
    _part_of_key("conversation_id"),
    _required("advancement_key", Key),
    _required("token", BigInteger),  # of the newest attempt
    _required("lease_until", BigInteger),
    _required("duration", BigInteger),  # of the lease
    _required("length", Integer),
    Column("after_key", Key),
    Column("replaces", Key),
    Column("metadata", Encrypted),
    _flag("erased"),  # so a retry cannot match
    _flag("unrun"),  # its pending calls are known not to have run
    _flag("closed"),  # to steering, by a final reply
    _flag("stopped"),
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
    _required("body", Encrypted),
)

partials = Table(
    "transcript_partials",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("position", Integer),
    _required("nonce", BigInteger),  # the same for all the pieces of one call
    _required("body", Encrypted),
)

queue = Table(  # see `log.queue`
    "transcript_queue",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("advancement_key", Key),
    _required("number", BigInteger),  # in order of arrival
    Column("token", BigInteger),
    Column("lease_until", BigInteger),
    Column("duration", BigInteger),
    Column("position", Integer),
    Column("seq", BigInteger),
    _flag("erased"),
    Column("body", Encrypted),
)

consumers = Table(
    "transcript_consumers",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("name", Key),
    _required("position", BigInteger),
    _required("reached", BigInteger),  # the furthest position ever, which a rewind leaves
    _required("token", BigInteger),
    _required("lease_until", BigInteger),
    _required("failures", Integer),  # in a row
    _required("parked", Boolean),
    Column("due_at", BigInteger),  # when a worker should next look, or never
    Column("error", Encrypted),
    Column("duration", BigInteger, nullable=False, server_default="0"),  # of the lease or backoff
    Column("delivered", BigInteger, nullable=False, server_default="0"),  # `reached`, never reset
    Column("skipped", Text),  # the turns that were hidden when it passed, by their first `seq`
    Column("deleted_key", Key),  # of a conversation whose deletion this feed has yet to hear
    sqlite_with_rowid=False,
)

subscriptions = Table(
    "transcript_subscriptions",
    metadata,
    _part_of_key("name", Key),
    _part_of_key("prefix", Key),
)

state = Table(
    "transcript_state",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("owner", Key),
    _part_of_key("name", Key),
    Column("from_seq", BigInteger),  # with `through_seq`, the entries that it was made from
    Column("through_seq", BigInteger),
    _required("replay", Boolean),  # whether delivering those again is what rebuilds it
    _required("body", Encrypted),
)

calls = Table(
    "transcript_calls",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("number"),
    _required("nonce", BigInteger),
    _required("advancement_key", Key),
    _required("session_id", Text),
    _required("engine", Text),
    _required("tokens", BigInteger),
    _required("budget", BigInteger),
    _required("started_at", BigInteger),
    Column("ended_at", BigInteger),
    Column("model", Text),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("cache_read_tokens", BigInteger),
    Column("cache_write_tokens", BigInteger),
    Column("error", Encrypted),
    _required("request", Encrypted),
    Column("repairs", Text),  # the names of what was done to the history, between spaces
    Column("origin", Encrypted),  # the host's digests of the reply and of what it was made from
    Column("cache_write_1h_tokens", BigInteger),
    # With the conversation, a period's usage passes over others' calls without reading their rows.
    Index("transcript_calls_by_time", "started_at", "conversation_id"),
)

texts = Table(
    "transcript_texts",
    metadata,
    _part_of_key("conversation_id"),
    _part_of_key("digest", Text),
    _required("body", Encrypted),
)

subagents = Table(
    "transcript_subagents",
    metadata,
    _part_of_key("conversation_id"),
    _required("parent_key", Key),
    _required("mode", Text),
    Column("engine", Text),  # the one that is to hear of its end, or any
    Column("reason", Text),  # why it ended
    Column("due_at", BigInteger),  # when it expires or, once ended, when to tell the engine again
    Column("ancestor_key", Key),  # once its parent is deleted, the conversation that spawned that
    sqlite_with_rowid=False,
)

notices = Table(
    "transcript_notices",
    metadata,
    _part_of_key("kind", Text),
    _part_of_key("name", Text),
    _required("posted_at", BigInteger),
    _required("lease_until", BigInteger),
    _required("body", Encrypted),
)

removals = Table(  # conversations that are gone. Only a pruned one stays here once it is purged.
    "transcript_removals",
    metadata,
    _part_of_key("id"),
    _required("session_key", Key),
    _required("entries", BigInteger),
    _required("size", BigInteger),
    _required("updated_at", BigInteger),
    _required("removed_at", BigInteger),
    Column("rule", Text),  # by which it was pruned
    _required("unpurged", Boolean),  # whether rows of it may remain
)

deletions = Table(  # those made under a key; see `maintenance.deletion`
    "transcript_deletions",
    metadata,
    _part_of_key("digest", Key),
    _required("entries", BigInteger),
    sqlite_with_rowid=False,
)

tokens = Table(
    "transcript_tokens",
    metadata,
    _part_of_key("digest", Key),
    _required("id", Key),
    _required("name", Text),
    _required("prefix", Key),
    _required("read_only", Boolean),
    _required("created_at", BigInteger),
    sqlite_with_rowid=False,
)

keys = Table(  # see `db.keys`
    "transcript_keys",
    metadata,
    _part_of_key("id", Key),
    _required("state", Text),
    # The conversation up to which a rekey has made the index and the digests anew.
    Column("hashed_through", BigInteger, nullable=False, server_default="0"),
    sqlite_with_rowid=False,
)

# What the search index knows of each message. See `search_index`.
documents = Table(
    "transcript_documents",
    metadata,
    _part_of_key("posting", Rowid),  # 30 bits of conversation, 27 of `seq` and 6 of length
    _required("codes", LargeBinary().with_variant(ARRAY(Integer), "postgresql")),
)
# On SQLite this name is an FTS5 table, which only the migration can describe.
Index("transcript_search", documents.c.codes, postgresql_using="gin").ddl_if(dialect="postgresql")

totals = Table(  # of a conversation's documents, for ranking
    "transcript_totals",
    metadata,
    _part_of_key("conversation_id"),
    _required("documents", BigInteger),
    _required("length", BigInteger),
    sqlite_with_rowid=False,
)


def _partial(name: str, *columns: Any, where: Any, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, sqlite_where=where, postgresql_where=where)


_partial(
    "transcript_conversations_by_parent",
    conversations.c.parent_id,
    where=conversations.c.parent_id.is_not(None),
)
_partial(
    "transcript_conversations_by_origin",
    conversations.c.forked_from,
    where=conversations.c.forked_from.is_not(None),
)
_partial("transcript_conversations_unswept", conversations.c.id, where=IS_UNSWEPT)
_partial("transcript_events", *entries.c["conversation_id", "kind", "seq"], where=IS_EVENT)
_partial(
    "transcript_events_by_key",
    *entries.c["conversation_id", "kind", "advancement_key"],
    where=IS_EVENT,
    unique=True,
)
_partial("transcript_standing", *entries.c["conversation_id", "pinned", "seq"], where=IS_STANDING)
_partial(
    "transcript_consumers_due",
    *consumers.c["name", "due_at"],
    where=consumers.c.due_at.is_not(None),
)
_partial(
    "transcript_consumers_deleted",
    *consumers.c["deleted_key", "name"],
    where=consumers.c.deleted_key.is_not(None),
)
_partial("transcript_queued", *queue.c["conversation_id", "number"], where=IS_QUEUED)
_partial("transcript_consumers_failing", consumers.c.conversation_id, where=IS_FAILING)
_partial(
    "transcript_state_by_source",
    *state.c["conversation_id", "through_seq"],
    where=state.c.through_seq.is_not(None),
)
_partial("transcript_subagents_due", subagents.c.due_at, where=subagents.c.due_at.is_not(None))
Index("transcript_subagents_by_parent", subagents.c.parent_key)
_partial(
    "transcript_subagents_by_ancestor",
    subagents.c.ancestor_key,
    where=subagents.c.ancestor_key.is_not(None),
)
_partial("transcript_removals_unpurged", removals.c.id, where=IS_UNPURGED)

TABLES = (*metadata.tables, VERSION_TABLE)  # the names of all that are ours
