"""Record which turns and drafts were erased from, and each call's repairs and origin."""

import sqlalchemy as sa
from alembic import op

from transcript.db.formats import upgrade_from_1

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for table in ("transcript_turns", "transcript_drafts"):
        erased = sa.Column("erased", sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column(table, erased)
    for name in ("repairs", "origin"):
        op.add_column("transcript_calls", sa.Column(name, sa.Text))
    upgrade_from_1(op.get_bind())
