"""The tree of a conversation's messages, worked out from its retractions and switches.

A message's parent is the last one that was visible when it was committed. The visible messages
are one path from the root, in the order of their `seq`, so its last message, the tip, names it.
One that was hidden alone keeps its place on that path. Nothing is stored for this, and working
it out costs in proportion to those events alone.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, literal_column, select

from transcript.db import schema
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query
from transcript.errors import Damaged
from transcript.log import entries, events
from transcript.log.entries import END, KIND, SEQ
from transcript.log.heads import Head

ROOT = 0
Range = tuple[int, int]  # a first and a last `seq`


class Run(NamedTuple):
    """The messages between two events, each the parent of the next. `first` may be no message."""

    first: int
    last: int
    parent: int


class Move(NamedTuple):
    """A retraction or a switch, and the tips before and after it."""

    seq: int
    from_seq: int
    left: int
    reached: int


def _nearest(*, before: bool) -> Query:
    e, other = schema.entries.c, schema.entries.alias().c
    nearest = (
        select(other.seq)
        .where(
            other.conversation_id == bindparam("conversation"),
            other.seq <= e.seq if before else other.seq >= e.seq,
            other.kind == literal_column("'message'"),
        )
        .order_by(other.seq.desc() if before else other.seq)
        .limit(literal_column("1"))
    )
    asked = Among(e.seq, bindparam("seqs"))
    return Query(select(e.seq, nearest.scalar_subquery()).where(entries.OURS, asked))


_THROUGH, _FROM = _nearest(before=True), _nearest(before=False)


class Tree:
    def __init__(self, connection: Connection, head: Head) -> None:
        self._connection, self._head = connection, head
        self._before: dict[int, int] = {}
        self.runs, self.moves, self.tip = [Run(ROOT, ROOT, ROOT)], list[Move](), ROOT
        found = sorted(
            (row[SEQ], row[KIND], events.of_row(row))
            for kind in ("retraction", "switch")
            for row in entries.scan(connection, head.id, kinds=kind)
        )
        # Each message that was hidden alone, with the event that says so.
        self.alone = {each: seq for seq, _, what in found for each in what.get("seqs", ())}
        happened = [event for event in found if "seqs" not in event[2]]
        ends = [*(seq for seq, *_ in happened), head.head_seq + 1]
        # Where nothing lies between two events, a lookup would pass over all those before them.
        starts = {end: after + 1 for after, end in zip([0, *ends], ends, strict=False)}
        self._look_before(
            [end for end, start in starts.items() if start < end]
            + [what["from_seq"] for _, kind, what in happened if kind == "retraction"]
        )
        for seq, kind, what in happened:
            self._grow(starts[seq], seq)
            tip = what["revived"][-1][1] if kind == "switch" else ROOT
            if max(tip, what["from_seq"]) >= seq:
                raise Damaged(f"The {kind} at entry {seq}")
            tip = tip or self._cut(self.tip, what["from_seq"])
            self.moves.append(Move(seq, what["from_seq"], self.tip, tip))
            self.tip = tip
        self._grow(starts[ends[-1]], ends[-1])

    def run_of(self, seq: int) -> Run:
        return self.runs[bisect_right(self.runs, seq, key=itemgetter(0)) - 1]

    def path(self, tip: int) -> Iterator[Range]:
        """The ranges whose messages lead to `tip`, newest first."""
        while tip:
            run = self.run_of(tip)
            yield run.first, tip
            tip = run.parent

    def leads_through(self, tip: int, seq: int) -> bool:
        return next((last for first, last in self.path(tip) if first <= seq), ROOT) >= seq

    def is_live(self, seq: int, retracted: bool) -> bool:
        return not retracted or (seq in self.alone and self.leads_through(self.tip, seq))

    def last_under(self, seq: int) -> int | None:
        """The tip as it was when this hidden message was last visible."""
        tips = (move.left for move in reversed(self.moves) if move.from_seq <= seq)
        return next((tip for tip in tips if self.leads_through(tip, seq)), None)

    def apart(self, this: int, that: int) -> tuple[list[Range], list[Range]]:
        """What each of two paths has that the other lacks: ranges from message to message."""
        tips, sides = [this, that], (list[Range](), list[Range]())
        while tips[0] != tips[1]:
            side = tips[1] > tips[0]
            run, other = self.run_of(tips[side]), tips[not side]
            sides[side].append((max(run.first, other + 1), tips[side]))
            tips[side] = other if other >= run.first else run.parent
        exact = self.messages_from([first for ranges in sides for first, _ in ranges])
        these, those = ([(exact[first], last) for first, last in each[::-1]] for each in sides)
        return these, those

    def parents(self, seqs: list[int]) -> dict[int, int]:
        self._look_before(seqs)
        return {seq: self._cut(seq, seq) for seq in seqs}

    def children(self, parents: Iterable[int]) -> dict[int, list[int]]:
        """Of those that have any but the next message of their own run, oldest first."""
        wanted, starts = set(parents), dict[int, list[int]]()
        for first, _, parent in self.runs[1:]:
            if parent in wanted:
                own = [parent + 1] if parent < self.run_of(parent).last else []
                starts.setdefault(parent, own).append(first)
        exact = self.messages_from([first for some in starts.values() for first in some])
        return {parent: [exact[first] for first in some] for parent, some in starts.items()}

    def summaries_of(self, tip: int, cuts: Mapping[int, int]) -> set[int]:
        """Of compactions, by `seq` with their first kept one, those that summarise this path."""
        self._look_before(cuts.values())
        found = set()
        for seq, cut in sorted(cuts.items(), key=itemgetter(1), reverse=True):
            tip = self._cut(tip, cut)
            if self._cut(self._tip_at(seq), cut) == tip:
                found.add(seq)
        return found

    def messages_from(self, seqs: list[int]) -> dict[int, int]:
        """For each position, the first message at it or after it, visible or not."""
        return self._ask(_FROM, seqs)

    def _tip_at(self, seq: int) -> int:
        """The tip when that entry was appended or, if no event came between, a later one."""
        run = self.run_of(seq)
        count = bisect_left(self.moves, seq, key=itemgetter(0))
        move = self.moves[count - 1] if count else None
        return move.reached if move and move.seq > run.first else run.last

    def _grow(self, first: int, end: int) -> None:
        if first < end and (last := self._before[end]) >= first:
            self.runs.append(Run(first, last, self.tip))
            self.tip = last

    def _cut(self, tip: int, start: int) -> int:
        """The tip that is left of a path without its messages from `start` on."""
        while tip and tip >= start:
            run, before = self.run_of(tip), self._before[start]
            tip = before if before >= run.first else run.parent
        return tip

    def _look_before(self, seqs: Iterable[int]) -> None:
        """Note the last message before each position, visible or not."""
        wanted = {*seqs} - self._before.keys()
        found = self._ask(_THROUGH, [seq - 1 for seq in wanted])
        self._before |= {seq: found.get(seq - 1, ROOT) for seq in wanted}

    def _ask(self, query: Query, seqs: list[int]) -> dict[int, int]:
        values: dict[str, Any] = {"seqs": array_of(self._connection, seqs)}
        rows = query.rows(self._connection, conversation=self._head.id, **values) if seqs else []
        return {seq: nearest or ROOT for seq, nearest in rows}


def parting(connection: Connection, head: Head, seq: int) -> int:
    """The position from which visible messages are not those that led to this one.

    That is its own, unless a switch has since put an older branch in its place.
    """
    if not entries.exist(connection, head.id, seq, END, "switch"):
        return seq
    tree = Tree(connection, head)
    others, _ = tree.apart(tree.tip, seq)
    return min(seq, others[0][0]) if others else seq


def goes_past(connection: Connection, head: Head, first: int, last: int) -> bool:
    """Whether a message is visible that is neither of this turn nor one that led to it."""
    later = entries.exist(connection, head.id, last, END, "messages")
    return later or parting(connection, head, first) < first
