"""Merging a batch of steps into a conversation, which may hold some of them already.

A turn is keyed by its first message, and its metadata lists the source's ids of them all. What
the log holds is never changed to agree with a file: a difference is reported.
"""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import structs
from sqlalchemy import Connection, bindparam, literal_column, select, true, update

from transcript import branches, validation
from transcript.db import bulk, schema
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query, Row
from transcript.errors import Conflict, RewriteRefused
from transcript.exchange.batches import PREFIX, Ready
from transcript.exchange.erased import Content, Erased
from transcript.exchange.steps import ROOT, Problem, Step
from transcript.ids import new_nonce, seq_of
from transcript.log import (
    entries,
    events,
    heads,
    hiding,
    lineage,
    retractions,
    rewrites,
    sessions,
    tree,
    turns,
)
from transcript.log.entries import KEY, KIND, RETRACTED, SEQ
from transcript.messages.codec import decode, encode
from transcript.models import Json, Kind, Role, SessionTarget

ELSEWHERE = "Import the file under another key."

_t, _e = schema.turns.c, schema.entries.c
_KNOWN_TURNS = Query(
    select(_t.advancement_key).where(
        _t.conversation_id == bindparam("conversation"),
        Among(_t.advancement_key, bindparam("keys")),
    )
)
_KNOWN_EVENTS = Query(
    select(schema.entries).where(
        entries.OURS,
        schema.IS_EVENT,
        literal_column("(kind IN ('note', 'compaction', 'reset'))"),
        Among(_e.advancement_key, bindparam("keys")),
    )
)
_INSERT_TURNS = bulk.Insert(schema.turns, {"erased": False, "unrun": False})
_INSERT_ENTRIES = bulk.Insert(
    schema.entries, {"revision": 1, "aborted": False, "retracted": False, "pinned": False}
)
_ABORT = Query(
    update(schema.entries)
    .values(aborted=true())
    .where(entries.OURS, _e.seq.between(bindparam("first"), bindparam("last")))
)


@dataclass
class Progress:
    """What the earlier batches found. `seqs` has each message step's `seq`, or 0 for none."""

    seqs: "array[int]" = field(default_factory=lambda: array("q"))
    last: int = 0  # the highest of them
    at: int | None = None
    grew: bool = False  # by a message
    erased: Erased = field(default_factory=Erased)  # a write that is run again learns the same
    hidden: set[int] = field(default_factory=set)  # alone, so that no branch begins with one
    titles: set[str] = field(default_factory=set)  # that the file has had


class Merge:
    """One batch. Messages and notes are inserted together; the log's operations do the rest."""

    def __init__(self, connection: Connection, head: heads.Head, before: Progress, at: int):
        self.connection, self.head, self._before = connection, head, before
        self.seqs, self.last, self.at = array("q"), before.last, at
        self.added: Counter[str] = Counter()
        self.problems: list[Problem] = []
        self.title = ""  # the newest that the batch gives
        self._messages: dict[str, tuple[int, str]] = {}  # the `seq` and first body, by key
        self._events: dict[str, tuple[int, str, Json]] = {}  # the `seq`, kind and value, by key
        self._ids: list[str] = []  # of the turn being gathered, whose key is `head.last_key`
        self._injected: list[str] = []
        self._tip: int | None = None  # of a tree, once this batch has made it so
        self._entry_rows: list[tuple[object, ...]] = []
        self._turn_rows: list[tuple[int, str, int, int, str]] = []
        stored = entries.walk(connection, head.id, kinds="message", newest_first=True)
        self._newest = next((row[SEQ] for row in stored if row[KEY].startswith(PREFIX)), 0)
        self._switched = entries.exist(connection, head.id, 0, entries.END, "switch")

    def apply(self, batch: list[Ready]) -> None:
        self._look_up(batch)
        for ready in batch:
            step = ready.step
            self.at = step.at or self.at
            if step.kind == "abort":
                self._abort()
                continue
            if ready.opens or step.kind != "message":
                self._end_turn()
            if step.kind == "message":
                self.seqs.append(self._message(ready) if ready.body else self._seq_of(step.start))
            elif step.kind in ("hide", "rewrite"):
                self._edit(ready)
            elif step.kind == "title":
                self._before.titles.add(self.title)
                self.title = validation.label(self._without_erased(ready).step.summary)
            elif step.kind == "switch":
                # With nothing new, it would only undo a switch that was made here.
                if self._before.grew or self.added["messages"]:
                    self._go_to(step)
            elif step.kind == "retraction":
                self._retract(ready)
            elif known := self._events.get(ready.key):
                self._compare_event(ready, *known)
            elif step.kind == "note":
                new = self._without_erased(ready)
                self._note(new.key, new.body, new.size)
            elif self.last < self._newest:
                self._keep_late(ready)
            else:
                self._start_session(self._without_erased(ready))
        self._flush()

    def _look_up(self, batch: list[Ready]) -> None:
        def known(query: Query, keys: list[str]) -> list[Row]:
            values = {"conversation": self.head.id, "keys": array_of(self.connection, keys)}
            return query.rows(self.connection, **values) if keys else []

        others = [ready.key for ready in batch if ready.step.kind != "message"]
        self._events = {row[KEY]: _event(row) for row in known(_KNOWN_EVENTS, others)}
        # Past the newest stored message, only a repeated id can be known, and only as a turn's key.
        starts = {r.step.start for r in batch if r.step.kind == "message"} - {None}
        behind = self.last < self._newest or bool(starts and self._newest)
        keys = [r.key for r in batch if r.step.kind == "message" and (behind or r.opens)]
        found = [key for (key,) in known(_KNOWN_TURNS, [*keys, batch[0].key])]
        earlier = (n for n in starts if n is not None and n < len(self._before.seqs))
        for seq in {self.last, *map(self._seq_of, earlier)} if behind else ():
            if previous := entries.at(self.connection, self.head.id, seq):
                found.append(previous[KEY])  # its turn may reach into this batch
        for key in found:
            first, last, metadata, _ = turns.require(self.connection, self.head, key)
            ids = decode(metadata or "{}").get("source_ids", ())
            bodies = entries.bodies(self.connection, self.head.id, first, last, revision=1)
            for seq, (name, body) in enumerate(zip(ids, bodies, strict=False), first):
                self._messages[PREFIX + name] = seq, body

    def _message(self, ready: Ready) -> int:
        if known := self._messages.get(ready.key):
            seq, body = known
            if body != ready.body and not turns.same_messages([body], [ready.body]):
                self._differs(ready, seq, Content(True, decode(body)))
            self.last = max(self.last, seq)
            return seq
        in_tree = ready.step.start is not None
        if self.last < self._newest and not in_tree:
            self._keep_late(ready)
            return 0
        if not (self._ids or ready.opens) and turns.span(self.connection, self.head, ready.key):
            self.problems.append(Problem(ready.step.line, "repeats an earlier id; skipped"))
            return 0
        if in_tree:
            self._go_to(ready.step)
        elif self._switched and self.last == self._newest:
            self._check_branch(ready.step.line)
        head, ready = self.head, self._without_erased(ready)
        if not self._ids:
            head.last_key, head.head_nonce = ready.key, new_nonce()
        self._ids.append(ready.step.id)
        self._injected += [ready.step.id] * ready.step.injected
        seq = self._append("message", ready.role, head.last_key, ready.size, ready.body)
        self.last = self._tip = seq
        self._messages[ready.key] = seq, ready.body
        return seq

    def _seq_of(self, number: int | None) -> int:
        """Of a message step, or 0."""
        if number is None or number == ROOT:
            return 0
        earlier = self._before.seqs
        return earlier[number] if number < len(earlier) else self.seqs[number - len(earlier)]

    def _go_to(self, step: Step) -> None:
        """Make the message that a step of a tree names the last of the file's that is visible."""
        connection, seq = self.connection, self._seq_of(step.start)
        if seq == self._tip or not (self._newest or self.last):
            return
        self._flush()
        row = entries.at(connection, self.head.id, seq)
        if row and row[RETRACTED] and not tree.Tree(connection, self.head).is_live(seq, True):
            self._check_ours(0, step.line)
            branches.revive(connection, self.head, seq)
            self.head = heads.get(connection, self.head.session_key)
        following = entries.walk(connection, self.head.id, after=seq)
        if first := next((row[SEQ] for row in following if row[KEY].startswith(PREFIX)), 0):
            self._retract_from(first, step.line)
        self._tip = seq

    def _abort(self) -> None:
        """A turn that an earlier import stored stays as it is, like every entry."""
        if count := len(self._ids):
            self._flush()
            span = {"first": self.head.head_seq - count + 1, "last": self.head.head_seq}
            _ABORT.run(self.connection, conversation=self.head.id, **span)

    def _edit(self, ready: Ready) -> None:
        """What a summary covers is left alone, since no model is sent it."""
        self._flush()
        connection, step, seq = self.connection, ready.step, self._seq_of(ready.step.start)
        if step.kind == "hide":
            self._before.hidden.add(seq)
        elif ready.key in self._events:
            return
        row = entries.at(connection, self.head.id, seq)
        if row is None or row[RETRACTED] or seq < self._floor():
            return
        key, name = self.head.session_key, entries.id_of(row)
        if step.kind == "hide":
            self.added["retracted"] += hiding.hide(connection, SessionTarget(key), name)
            self.head = heads.get(connection, key)
            return
        new = self._without_erased(ready)
        try:
            change = rewrites.Planned(name, None, new.body, new.size)
            rewrites.rewrite_locked(connection, self.head, [change])
        except RewriteRefused as refusal:
            self.problems.append(Problem(step.line, f"the edit was not applied. {refusal}"))
        self._note(ready.key, *encode({"type": "edited", "seq": seq}))  # so it is made only once

    def _check_branch(self, line: int) -> None:
        """What the file adds must not go on from a branch that it had left."""
        if tree.parting(self.connection, self.head, self._newest) < self._newest:
            raise Conflict(
                f"Line {line} goes on from a branch that {self.head.session_key!r} was switched "
                "away from. Switch back to it, or import the file under another key."
            )

    def _compare_event(self, ready: Ready, seq: int, kind: str, what: Json) -> None:
        step = ready.step
        if kind == "note" and step.kind != "note":
            return  # it was kept as a note, and reported then
        value = what if kind == "note" else what["metadata"]
        summary = what["summary"] if kind == "compaction" else ""
        if value != step.value or (step.kind == "compaction" and summary != step.summary):
            self._differs(ready, seq, Content(False, value, summary))

    @cached_property
    def _erased(self) -> set[int]:
        erasures = entries.walk(self.connection, self.head.id, kinds="erasure")
        return {seq for row in erasures for seq in events.of_row(row)["seqs"]}

    def _without_erased(self, ready: Ready) -> Ready:
        if not self._before.erased:
            return ready
        _, value, summary = self._before.erased.applied_to(_content(ready))
        body, size = validation.body(value, "The record")
        step = structs.replace(ready.step, value=value, summary=summary)
        return structs.replace(ready, step=step, body=body, size=size)

    def _differs(self, ready: Ready, seq: int, stored: Content) -> None:
        step, erased = ready.step, self._before.erased
        if seq in self._erased:
            erased.learn(_content(ready), stored)
            return
        if step.optional or (erased and erased.applied_to(_content(ready)) == stored):
            return
        if step.kind == "message" and "#" in step.id:  # all that follows is in doubt too
            raise Conflict(
                f"The message at line {step.line} is not the one that "
                f"{self.head.session_key!r} holds in that place. {ELSEWHERE}"
            )
        reason = f"differs from the {step.kind} already stored for it, which stays"
        self.problems.append(Problem(step.line, reason))

    def _keep_late(self, ready: Ready) -> None:
        """A repaired line belongs among entries that are stored, and a log only grows."""
        ready = self._without_erased(ready)
        step = ready.step
        known = entries.keyed(self.connection, self.head.id, "note", ready.key)
        if known is None and ready.key not in self._events and not step.optional:
            what = {"late": step.kind, "after_seq": self.last, "record": decode(ready.body)}
            self._note(
                ready.key, *encode(what | ({"summary": step.summary} if step.summary else {}))
            )
            reason = "belongs before messages already stored, so it is kept as a note"
            advice = "To have it in place, import the file under another key."
            self.problems.append(Problem(step.line, f"{reason}. {advice}"))

    def _end_turn(self) -> None:
        if not self._ids:
            return
        head, length = self.head, len(self._ids)
        span = head.head_seq - length + 1, head.head_seq
        metadata = {"source_ids": self._ids}
        metadata |= {"injected_ids": self._injected} if self._injected else {}
        self._turn_rows.append((head.id, head.last_key, *span, encode(metadata)[0]))
        head.messages, head.turns = head.messages + length, head.turns + 1
        self.added["messages"] += length
        self.added["turns"] += 1
        self._ids, self._injected = [], []

    def _note(self, key: str, body: str, size: int) -> None:
        self.head.head_nonce = new_nonce()
        self._events[key] = self._append("note", None, key, size, body), "note", decode(body)
        self.added["notes"] += 1

    def _append(self, kind: Kind, role: Role | None, key: str, size: int, body: str) -> int:
        head = self.head
        head.head_seq = seq = head.head_seq + 1
        self._entry_rows.append(
            (head.id, seq, head.head_nonce, kind, role, key, self.at, size, body)
        )
        return seq

    def _flush(self) -> None:
        self._end_turn()
        if self._entry_rows:
            _INSERT_TURNS(self.connection, sorted(self._turn_rows))
            _INSERT_ENTRIES(self.connection, self._entry_rows)
            heads.save(self.connection, self.head)
            self._entry_rows, self._turn_rows = [], []

    def _row_from(self, start: int | None) -> Row | None:
        """The entry of the first message step, from this number on, that has one."""
        count = len(self._before.seqs) + len(self.seqs)
        for number in range(count if start is None else start, count):
            if (seq := self._seq_of(number)) and seq not in self._before.hidden:
                return entries.at(self.connection, self.head.id, seq)
        return None

    def _retract(self, ready: Ready) -> None:
        self._flush()
        row, line = self._row_from(ready.step.start), ready.step.line
        if row is None or row[RETRACTED]:
            return
        if self.last < self._newest:
            reason = f"leaves a branch that stored messages build on; not applied. {ELSEWHERE}"
            if not self._switched:  # which may have revived what this step once hid
                self.problems.append(Problem(line, reason))
            return
        self._retract_from(row[SEQ], line)

    def _retract_from(self, seq: int, line: int) -> None:
        self._check_ours(seq, line)
        hidden = retractions.retract_from(self.connection, self.head, seq, self.at)
        self.added["retracted"] += hidden

    def _check_ours(self, after: int, line: int) -> None:
        following = entries.walk(self.connection, self.head.id, after=after)
        if not all(each[KEY].startswith(PREFIX) for each in following):
            raise Conflict(
                f"Line {line} goes back to before turns that were added to "
                f"{self.head.session_key!r} in this store. {ELSEWHERE}"
            )

    def _start_session(self, ready: Ready) -> None:
        self._flush()
        step, target = ready.step, SessionTarget(self.head.session_key)
        kind: Kind = "reset" if step.kind == "reset" else "compaction"
        if kind == "reset":
            sessions.reset(self.connection, target, step.value, ready.key, self.at)
        else:
            new = sessions.Compaction(
                step.summary, self._kept(ready), step.value, ready.key, self.at
            )
            sessions.create_successor(self.connection, target, new)
        self.head = heads.get(self.connection, target.session_key)
        if row := entries.keyed(self.connection, self.head.id, kind, ready.key):
            self._events[ready.key] = _event(row)
            self.added[f"{kind}s"] += 1
        else:  # it repeats the live summary and cut
            self._note(ready.key, ready.body, ready.size)

    def _floor(self) -> int:
        """The first position of the live session."""
        began = seq_of(self.head.session_id) or 0
        return lineage.first_kept(entries.at(self.connection, self.head.id, began))

    def _kept(self, ready: Ready) -> str | None:
        """The id of a compaction's first kept entry, which cannot lie before the live session."""
        connection, head, floor = self.connection, self.head, self._floor()
        row = self._row_from(ready.step.start)
        if row is None:  # it summarises the file's messages, and no turn added here since
            own = entries.scan(connection, head.id, after=max(self.last, floor - 1), limit=1)
            return entries.id_of(own[0]) if own else None
        if row[SEQ] >= floor:
            return entries.id_of(row)
        reason = "keeps messages that an earlier compaction or reset left out; they stay out"
        self.problems.append(Problem(ready.step.line, reason))
        return entries.id_at(connection, head.id, floor)


def _event(row: Row) -> tuple[int, str, Json]:
    return row[SEQ], row[KIND], events.of_row(row)


def _content(ready: Ready) -> Content:
    return Content(
        ready.step.kind in ("message", "rewrite"), decode(ready.body), ready.step.summary
    )
