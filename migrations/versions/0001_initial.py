"""The initial schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def part_of_key(name: str, kind: Any = sa.BigInteger) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def index(name: str, table: str, *columns: str, where: str = "", unique: bool = False) -> None:
    condition = sa.text(where) if where else None
    op.create_index(
        f"transcript_{name}",
        f"transcript_{table}",
        columns,
        unique=unique,
        sqlite_where=condition,
        postgresql_where=condition,
    )


def upgrade() -> None:
    op.create_table(
        "transcript_conversations",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        required("session_key", KEY),
        required("nonce", sa.BigInteger),
        required("head_seq", sa.BigInteger),
        required("head_nonce", sa.BigInteger),
        required("session_id", sa.Text),
        required("reset_seq", sa.BigInteger),
        required("last_key", KEY),
        required("messages", sa.BigInteger),
        required("turns", sa.BigInteger),
        required("updated_at", sa.BigInteger),
        required("changed", sa.Boolean),
        required("created_at", sa.BigInteger),
        sa.Column("parent_id", sa.BigInteger),
        sa.Column("forked_from", KEY),
        sa.Column("forked_at_seq", sa.BigInteger),
        sa.Column("metadata", sa.Text),
        sqlite_autoincrement=True,
    )
    index("conversations_by_key", "conversations", "session_key", unique=True)
    index("conversations_by_time", "conversations", "updated_at", "id", "created_at")
    index("conversations_by_parent", "conversations", "parent_id", where="parent_id IS NOT NULL")
    index("conversations_changed", "conversations", "id", where="(changed)")

    op.create_table(
        "transcript_entries",
        part_of_key("conversation_id"),
        part_of_key("seq"),
        required("nonce", sa.BigInteger),
        required("kind", sa.Text),
        sa.Column("role", sa.Text),
        sa.Column("advancement_key", KEY),
        required("created_at", sa.BigInteger),
        required("revision", sa.Integer),
        required("aborted", sa.Boolean),
        required("retracted", sa.Boolean),
        required("pinned", sa.Boolean),
        required("size", sa.Integer),
        required("body", sa.Text),
    )
    event = "(kind <> 'message')"
    index("events", "entries", "conversation_id", "kind", "seq", where=event)
    by_key = "conversation_id", "kind", "advancement_key"
    index("events_by_key", "entries", *by_key, where=event, unique=True)
    standing = "(pinned OR role = 'system')"
    index("standing", "entries", "conversation_id", "pinned", "seq", where=standing)

    op.create_table(
        "transcript_turns",
        part_of_key("conversation_id"),
        part_of_key("advancement_key", KEY),
        required("first_seq", sa.BigInteger),
        required("last_seq", sa.BigInteger),
        sa.Column("metadata", sa.Text),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "transcript_revisions",
        part_of_key("conversation_id"),
        part_of_key("seq"),
        part_of_key("revision", sa.Integer),
        required("replaced_at", sa.BigInteger),
        required("body", sa.Text),
    )
    op.create_table(
        "transcript_drafts",
        part_of_key("conversation_id"),
        required("advancement_key", KEY),
        required("token", sa.BigInteger),
        required("lease_until", sa.BigInteger),
        required("duration", sa.BigInteger),
        required("length", sa.Integer),
        sa.Column("after_key", KEY),
        sa.Column("replaces", KEY),
        sa.Column("metadata", sa.Text),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "transcript_draft_messages",
        part_of_key("conversation_id"),
        part_of_key("position", sa.Integer),
        required("role", sa.Text),
        required("created_at", sa.BigInteger),
        required("pinned", sa.Boolean),
        required("size", sa.Integer),
        required("body", sa.Text),
    )

    op.create_table(
        "transcript_consumers",
        part_of_key("conversation_id"),
        part_of_key("name", KEY),
        required("position", sa.BigInteger),
        required("reached", sa.BigInteger),
        required("token", sa.BigInteger),
        required("lease_until", sa.BigInteger),
        required("failures", sa.Integer),
        required("parked", sa.Boolean),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("error", sa.Text),
        sa.Column("duration", sa.BigInteger, nullable=False, server_default="0"),
        sqlite_with_rowid=False,
    )

    op.create_table(
        "transcript_subscriptions", part_of_key("name", KEY), part_of_key("prefix", KEY)
    )

    op.create_table(
        "transcript_state",
        part_of_key("conversation_id"),
        part_of_key("owner", KEY),
        part_of_key("name", KEY),
        sa.Column("from_seq", sa.BigInteger),
        sa.Column("through_seq", sa.BigInteger),
        required("replay", sa.Boolean),
        required("body", sa.Text),
    )

    op.create_table(
        "transcript_calls",
        part_of_key("conversation_id"),
        part_of_key("number"),
        required("nonce", sa.BigInteger),
        required("advancement_key", KEY),
        required("session_id", sa.Text),
        required("engine", sa.Text),
        required("tokens", sa.BigInteger),
        required("budget", sa.BigInteger),
        required("started_at", sa.BigInteger),
        sa.Column("ended_at", sa.BigInteger),
        sa.Column("model", sa.Text),
        sa.Column("input_tokens", sa.BigInteger),
        sa.Column("output_tokens", sa.BigInteger),
        sa.Column("cache_read_tokens", sa.BigInteger),
        sa.Column("cache_write_tokens", sa.BigInteger),
        sa.Column("error", sa.Text),
        required("request", sa.Text),
    )

    op.create_table(
        "transcript_texts",
        part_of_key("conversation_id"),
        part_of_key("digest", sa.Text),
        required("body", sa.Text),
    )

    op.create_table(
        "transcript_subagents",
        part_of_key("conversation_id"),
        required("parent_key", KEY),
        required("mode", sa.Text),
        sa.Column("engine", sa.Text),
        sa.Column("reason", sa.Text),
        sa.Column("due_at", sa.BigInteger),
        sqlite_with_rowid=False,
    )

    op.create_table(
        "transcript_notices",
        part_of_key("kind", sa.Text),
        part_of_key("name", sa.Text),
        required("posted_at", sa.BigInteger),
        required("live_until", sa.BigInteger),
        required("body", sa.Text),
    )
    index("consumers_due", "consumers", "name", "due_at", where="due_at IS NOT NULL")
    index("consumers_failing", "consumers", "conversation_id", where="(failures > 0)")
    index(
        "state_by_source",
        "state",
        "conversation_id",
        "through_seq",
        where="through_seq IS NOT NULL",
    )
    index("subagents_due", "subagents", "due_at", where="due_at IS NOT NULL")
    index("subagents_by_parent", "subagents", "parent_key")

    op.create_table(
        "transcript_removals",
        part_of_key("id"),
        required("session_key", KEY),
        required("entries", sa.BigInteger),
        required("size", sa.BigInteger),
        required("updated_at", sa.BigInteger),
        required("removed_at", sa.BigInteger),
        sa.Column("rule", sa.Text),
        required("pending", sa.Boolean),
    )
    index("removals_pending", "removals", "id", where="(pending)")

    op.create_table(
        "transcript_documents",
        part_of_key("posting", sa.BigInteger().with_variant(sa.Integer, "sqlite")),
        required("codes", sa.LargeBinary().with_variant(sa.ARRAY(sa.Integer), "postgresql")),
    )
    op.create_table(
        "transcript_totals",
        part_of_key("conversation_id"),
        required("messages", sa.BigInteger),
        required("length", sa.BigInteger),
        sqlite_with_rowid=False,
    )
    if op.get_bind().dialect.name == "postgresql":
        op.create_index(
            "transcript_search", "transcript_documents", ["codes"], postgresql_using="gin"
        )
    else:
        op.execute(
            "CREATE VIRTUAL TABLE transcript_search USING"
            " fts5(codes, content='', detail=none, columnsize=0, tokenize=ascii)"
        )

    if op.get_bind().dialect.name == "postgresql":
        _store_bodies_in_line()


def _store_bodies_in_line() -> None:
    """Keep what fits a page. LZ4, where the server has it, shrinks a body for next to nothing.

    The default method would cost more than the rest of the commit, and a draft is soon gone.
    """
    for table in ("transcript_entries", "transcript_draft_messages"):
        op.execute(f"ALTER TABLE {table} SET (toast_tuple_target = 8160)")
    methods = "SELECT enumvals FROM pg_settings WHERE name = 'default_toast_compression'"
    if "lz4" in op.get_bind().scalar(sa.text(methods)):
        op.execute(
            "ALTER TABLE transcript_entries RESET (toast_tuple_target),"
            " ALTER body SET COMPRESSION lz4, ALTER body SET STORAGE MAIN,"
            " ALTER advancement_key SET STORAGE MAIN"
        )
