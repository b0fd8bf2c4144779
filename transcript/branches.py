"""Turns that were committed at the same point of a conversation, and switching between them."""

from sqlalchemy import Connection, bindparam, literal_column, select, update

from transcript.consumers import positions
from transcript.db import schema
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query, Row
from transcript.errors import Damaged, DraftBusy
from transcript.log import commit, entries, events, heads, lineage, retractions, sources, turns
from transcript.log.append import append_event
from transcript.log.entries import RETRACTED, SEQ
from transcript.log.heads import Head
from transcript.log.tree import Tree
from transcript.messages.eraser import MARKER
from transcript.models import Branch, SessionTarget, to_datetime
from transcript.search import indexing

_e = schema.entries.c
_MARKS = Query(
    select(*_e["seq", "advancement_key", "retracted", "aborted", "created_at"]).where(
        entries.OURS, Among(_e.seq, bindparam("seqs"))
    )
)
_flag = update(schema.entries).values(retracted=bindparam("hidden")).where(entries.OURS)
_FLAG_MESSAGES = Query(
    _flag.where(
        _e.seq.between(bindparam("first"), bindparam("last")),
        _e.kind == literal_column("'message'"),
    )
)
_FLAG_ONE = Query(_flag.where(_e.seq == bindparam("place")))


def of_turn(connection: Connection, session_key: str, key: str) -> list[Branch]:
    head = heads.get(connection, session_key)
    first = turns.require(connection, head, key).first_seq
    tree = Tree(connection, head)
    found = _siblings(connection, head, tree, {key: first})
    return found.get(key) or [_branch(tree, _marks(connection, head, [first])[first])]


def alternatives(
    connection: Connection, session_key: str, keys: list[str]
) -> dict[str, list[Branch]]:
    head = heads.find(connection, session_key)
    if head is None or not entries.exist(connection, head.id, 0, entries.END, "retraction"):
        return {}
    spans = turns.spans(connection, head, keys)
    firsts = {key: spans[key].first_seq for key in keys if key in spans}
    return _siblings(connection, head, Tree(connection, head), firsts)


def _siblings(
    connection: Connection, head: Head, tree: Tree, firsts: dict[str, int]
) -> dict[str, list[Branch]]:
    """Of those turns that have any, given with their first messages."""
    parents = tree.parents([*firsts.values()])
    children = tree.children(parents.values())
    wanted = [seq for parent, some in children.items() for seq in (parent, *some)]
    marks, found = _marks(connection, head, wanted), {}
    for key, first in firsts.items():
        parent = parents[first]
        own = marks[parent][1] if parent in marks else None  # the rest of that turn is no turn
        rows = [marks[seq] for seq in children.get(parent, ()) if marks[seq][1] != own]
        if len(rows) > 1:
            found[key] = [_branch(tree, row) for row in rows]
    return found


def _marks(connection: Connection, head: Head, seqs: list[int]) -> dict[int, Row]:
    rows = _MARKS.rows(connection, conversation=head.id, seqs=array_of(connection, seqs))
    return {row[0]: row for row in rows}


def _branch(tree: Tree, marks: Row) -> Branch:
    seq, key, retracted, aborted, created_at = marks
    return Branch(key, tree.is_live(seq, retracted), seq, bool(aborted), to_datetime(created_at))


def switch(connection: Connection, target: SessionTarget, key: str) -> bool:
    head = heads.enter(connection, target)
    first = turns.require(connection, head, key).first_seq
    if _branch(Tree(connection, head), _marks(connection, head, [first])[first]).live:
        return False
    revive(connection, head, first)
    return True


def revive(connection: Connection, head: Head, seq: int) -> None:
    """Make live the branch of a hidden message, as that was when it was left."""
    if (draft := turns.draft(connection, head)) and draft.running:
        raise DraftBusy(head.session_key, draft.advancement_key)
    head = commit.abort_any(connection, head)  # or it would end on a branch that it never saw

    tree = Tree(connection, head)
    if (tip := tree.last_under(seq)) is None:
        raise Damaged(f"Entry {seq} of {head.session_key!r}")
    hidden, revived = tree.apart(tree.tip, tip)
    start = min(hidden + revived)[0]
    outdated, restored = _summaries(connection, head, tree, tip, start)
    for is_hidden, ranges, summaries in ((True, hidden, outdated), (False, revived, restored)):
        _FLAG_MESSAGES.many(connection, [(is_hidden, head.id, *each) for each in ranges])
        _FLAG_ONE.many(connection, [(is_hidden, head.id, seq) for seq in summaries])
    _FLAG_ONE.many(connection, [(True, head.id, seq) for seq in tree.alone if seq >= start])
    retractions.restate(connection, head)
    what = {
        "from_seq": start,
        "hidden": hidden,
        "revived": revived,
        "hidden_summaries": outdated,
        "revived_summaries": restored,
    }
    append_event(connection, head, "switch", what)
    sources.invalidate(connection, head, what)
    indexing.rewind(connection, head, start - 1)
    positions.rewind(connection, head, start - 1)


def _summaries(
    connection: Connection, head: Head, tree: Tree, tip: int, start: int
) -> tuple[list[int], list[int]]:
    """The compactions to hide and those to revive, for the path to `tip`, which parts at `start`.

    The newest in force is the live session, so none may stay that covers less than an older one.
    Nor does one return after an erasure, which can make a summary again only from the live branch,
    or after a message was hidden alone.
    """
    erasures = entries.scan(connection, head.id, kinds="erasure", newest_first=True, limit=1)
    erased_at = max([0, *tree.alone.values(), *(row[SEQ] for row in erasures)])
    cuts, hidden, spoilt = {}, set(), set()
    for row in entries.walk(connection, head.id, after=start, kinds="compaction"):
        seq, what = row[SEQ], events.of_row(row)
        cuts[seq] = what["first_kept_seq"]
        if row[RETRACTED]:
            hidden.add(seq)
            if seq < erased_at or what["summary"] == MARKER:  # a fork may end before the erasure
                spoilt.add(seq)
    older = entries.walk(connection, head.id, before=start, kinds="compaction", newest_first=True)
    floor = lineage.first_kept(next((row for row in older if not row[RETRACTED]), None))
    in_force = set()
    for seq in sorted(tree.summaries_of(tip, cuts) - spoilt):
        if cuts[seq] >= floor:
            floor = cuts[seq]
            in_force.add(seq)
    return sorted(cuts.keys() - hidden - in_force), sorted(in_force & hidden)
