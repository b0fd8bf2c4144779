"""Hiding one message alone, for good. It keeps its place in the tree, so no branch begins there.

The event is a retraction that lists its `seqs`, and any `hidden_summaries` of them.
"""

from sqlalchemy import Connection

from transcript.log import entries, heads, retractions
from transcript.log.entries import END, RETRACTED, SEQ
from transcript.log.tree import Tree
from transcript.models import Json, SessionTarget


def hide(connection: Connection, target: SessionTarget, entry_id: str) -> bool:
    head = heads.enter(connection, target)
    row = retractions.message(connection, head, entry_id)
    seq = row[SEQ]
    if row[RETRACTED] and seq in Tree(connection, head).alone:
        return False
    what = event([seq])
    if not row[RETRACTED]:  # or no summary in force has it
        resets = entries.scan(connection, head.id, after=seq, kinds="reset", limit=1)
        retractions.retract_one(connection, head, seq)
        end = resets[0][SEQ] if resets else END
        if summaries := retractions.retract_summaries(connection, head, seq, end):
            what["hidden_summaries"] = summaries
    retractions.record(connection, head, what)
    return True


def event(seqs: list[int]) -> Json:
    return {"from_seq": seqs[0], "messages": len(seqs), "seqs": seqs}
