"""From the schema of 0.1.0 to that of 0.2.0."""

import sqlalchemy as sa
from alembic import op

from transcript.calls import copied_passages
from transcript.db.formats import upgrade_from_1

revision = "0002"
down_revision = "0001"


KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def partial_index(name: str, table: str, condition: str, *columns: str) -> None:
    where = sa.text(condition)
    op.create_index(
        f"transcript_{name}",
        f"transcript_{table}",
        columns,
        sqlite_where=where,
        postgresql_where=where,
    )


def upgrade() -> None:
    _shut_out_the_old_version()
    for name in ("erased", "unrun"):
        op.add_column("transcript_turns", flag(name))
    for name in ("erased", "unrun", "closed", "stopped"):
        op.add_column("transcript_drafts", flag(name))
    op.create_table(
        "transcript_partials",
        sa.Column("conversation_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("nonce", sa.BigInteger, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_table(
        "transcript_queue",
        sa.Column("conversation_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("advancement_key", KEY, primary_key=True),
        sa.Column("number", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.BigInteger) for name in ("token", "lease_until", "duration")),
        sa.Column("position", sa.Integer),
        sa.Column("seq", sa.BigInteger),
        flag("erased"),
        sa.Column("body", sa.Text),
    )
    partial_index("queued", "queue", "(seq IS NULL)", "conversation_id", "number")
    for name in ("repairs", "origin"):
        op.add_column("transcript_calls", sa.Column(name, sa.Text))
    op.add_column("transcript_calls", sa.Column("cache_write_1h_tokens", sa.BigInteger))
    op.create_index(
        "transcript_calls_by_time", "transcript_calls", ["started_at", "conversation_id"]
    )
    partial_index(
        "conversations_by_origin", "conversations", "forked_from IS NOT NULL", "forked_from"
    )
    op.add_column("transcript_subagents", sa.Column("ancestor_key", KEY))
    partial_index("subagents_by_ancestor", "subagents", "ancestor_key IS NOT NULL", "ancestor_key")
    op.create_table(
        "transcript_keys",
        sa.Column("id", KEY, primary_key=True),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("hashed_through", sa.BigInteger, nullable=False, server_default="0"),
        sqlite_with_rowid=False,
    )
    _consumers()
    _service()
    upgrade_from_1(op.get_bind())
    copied_passages.refer(op.get_bind())


def _shut_out_the_old_version() -> None:
    """0.1.0 checks the schema only as it opens, and would go on writing by its own rules.

    Each write that it could get wrong names one of these columns, so that it now fails. The
    conversations come first: on PostgreSQL, writes under way then end before more is locked.
    """
    for table, old, new in (
        ("conversations", "changed", "unswept"),
        ("removals", "pending", "unpurged"),
        ("totals", "messages", "documents"),
        ("notices", "live_until", "lease_until"),
    ):
        op.execute(f"ALTER TABLE transcript_{table} RENAME COLUMN {old} TO {new}")
    op.drop_index("transcript_conversations_changed")
    partial_index("conversations_unswept", "conversations", "(unswept)", "id")
    op.drop_index("transcript_removals_pending")
    partial_index("removals_unpurged", "removals", "(unpurged)", "id")


def _service() -> None:
    """What the HTTP service needs: its tokens, and the keys of deletions."""
    op.create_table(
        "transcript_tokens",
        sa.Column("digest", KEY, primary_key=True),
        sa.Column("id", KEY, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("prefix", KEY, nullable=False),
        sa.Column("read_only", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "transcript_deletions",
        sa.Column("digest", KEY, primary_key=True),
        sa.Column("entries", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )


def _consumers() -> None:
    """Which turns each consumer has had, and the deletions that feeds have yet to hear."""
    table = "transcript_consumers"
    op.add_column(table, sa.Column("delivered", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column(table, sa.Column("skipped", sa.Text))
    op.add_column(table, sa.Column("deleted_key", KEY))
    op.execute(f"UPDATE {table} SET delivered = reached WHERE name <> 'index'")
    partial_index(
        "consumers_deleted", "consumers", "deleted_key IS NOT NULL", "deleted_key", "name"
    )
