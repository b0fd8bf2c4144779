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
    upgrade_from_1(op.get_bind())
    copied_passages.refer(op.get_bind())
