"""Record which turns and drafts were erased from, and each call's repairs and origin."""

import sqlalchemy as sa
from alembic import op

from transcript.calls import copied_passages
from transcript.db.formats import upgrade_from_1

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for table in ("transcript_turns", "transcript_drafts"):
        erased = sa.Column("erased", sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column(table, erased)
    for name in ("repairs", "origin"):
        op.add_column("transcript_calls", sa.Column(name, sa.Text))
    forked = sa.text("forked_from IS NOT NULL")
    op.create_index(
        "transcript_conversations_by_origin",
        "transcript_conversations",
        ["forked_from"],
        sqlite_where=forked,
        postgresql_where=forked,
    )
    _consumers()
    upgrade_from_1(op.get_bind())
    copied_passages.refer(op.get_bind())


def _consumers() -> None:
    """Which turns each consumer has had, and the deletions that feeds have yet to hear."""
    table = "transcript_consumers"
    key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.add_column(table, sa.Column("delivered", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column(table, sa.Column("skipped", sa.Text))
    op.add_column(table, sa.Column("deleted_key", key))
    op.execute(f"UPDATE {table} SET delivered = reached WHERE name <> 'index'")
    deleted = sa.text("deleted_key IS NOT NULL")
    op.create_index(
        "transcript_consumers_deleted",
        table,
        ["deleted_key", "name"],
        sqlite_where=deleted,
        postgresql_where=deleted,
    )
