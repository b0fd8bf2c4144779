"""Applying a reader's steps. Each has a key, so an import keeps no state and can be repeated."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from sqlalchemy import Connection

from transcript import Store, limits
from transcript.db.backend import NewTurn, Record
from transcript.errors import InvalidInput, TranscriptError
from transcript.exchange.steps import Problem, Step
from transcript.log import entries, heads, inputs, notes, sessions, turns
from transcript.log.ids import new_nonce
from transcript.models import Json, Model, SessionTarget

_BATCH_BYTES = 4 * limits.MIB
_BATCH_STEPS = 1000
_PROBLEMS = 1000

_Group = list[tuple[Step, Record]]  # a turn's messages, or one other step


@dataclass(slots=True)
class Imported(Model):
    """What an import added. `problems` lists the first of `problem_count`."""

    session_key: str
    messages: int = 0
    compactions: int = 0
    resets: int = 0
    notes: int = 0
    problem_count: int = 0
    problems: list[Json] = field(default_factory=list)

    def report(self, line: int, reason: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _PROBLEMS:
            self.problems.append({"line": line, "reason": reason})


async def write(store: Store, session_key: str, steps: Iterable[Step | Problem]) -> Imported:
    target, result = inputs.target(session_key), Imported(session_key)
    cuts: dict[str, int] = {}
    batch: list[_Group] = []
    count = size = 0

    async def flush() -> None:
        added, found = await store.backend.write(_apply, target, batch, cuts)
        cuts.update(found)
        for kind in added:
            setattr(result, f"{kind}s", getattr(result, f"{kind}s") + 1)
        batch.clear()

    for step in steps:
        if isinstance(step, Problem):
            result.report(*step)
            continue
        try:
            inputs.key(step.key)
            [record] = inputs.records([step.value])
        except TranscriptError as error:
            result.report(step.line, f"skipped: {error}")
            continue
        if step.at is not None:
            record = record._replace(created_at=step.at)
        continues = batch and step.kind == batch[-1][0][0].kind == "message"
        opens = not continues or record.role == "user"
        slack = 1 if opens else 4  # only a very long turn is stored in pieces
        if count >= _BATCH_STEPS * slack or size >= _BATCH_BYTES * slack:
            await flush()
            count = size = 0
        if opens or not batch:
            batch.append([])
        batch[-1].append((step, record))
        count, size = count + 1, size + record.size
    if batch:
        await flush()
    return result


def _apply(
    connection: Connection, target: SessionTarget, batch: list[_Group], known: dict[str, int]
) -> tuple[list[str], dict[str, int]]:
    added: list[str] = []
    cuts = dict(known)
    for group in batch:
        step, record = group[0]
        head = heads.lock(connection, target.session_key, None, create_at=record.created_at)
        if step.kind == "message":
            added += ["message"] * _turn(connection, head, group, cuts)
            continue
        row = entries.keyed(connection, head.id, step.kind, step.key)
        if step.is_cut:
            cuts[step.key] = head.head_seq + 1 if row is None else row[entries.SEQ]
        if row is not None:
            continue
        if step.kind == "note":
            notes.add(connection, target, step.value, step.key, step.at)
        elif step.kind == "reset":
            sessions.reset(connection, target, step.value, step.key, step.at)
        else:
            kept = None
            if cut := entries.at(connection, head.id, cuts.get(step.first_kept or "", 0)):
                kept = entries.to_entries([cut])[0].id
            new = sessions.Compaction(step.summary, kept, step.value, step.key, step.at)
            sessions.create_successor(connection, target, new)
        added.append(step.kind)
    return added, cuts


def _turn(connection: Connection, head: heads.Head, group: _Group, cuts: dict[str, int]) -> int:
    """Store what the log lacks of a turn, which an earlier import may have seen unfinished."""
    added = 0
    while group:
        step, records = group[0][0], [record for _, record in group]
        if span := turns.span(connection, head, step.key):
            first = span.first_seq
            stored = entries.bodies(connection, head.id, first, span.last_seq, revision=1)
            length = min(len(stored), len(records))
            if not turns.same_messages(stored[:length], [r.body for r in records[:length]]):
                raise InvalidInput(
                    f"The turn at line {step.line} differs from the one that "
                    f"{head.session_key!r} holds. Import this file under another key."
                )
        else:
            first, length = head.head_seq + 1, len(records)
            turns.store(connection, head, NewTurn(head.session_key, step.key, records, new_nonce()))
            added = length
        cuts.update({s.key: first + n for n, (s, _) in enumerate(group[:length]) if s.is_cut})
        group = group[length:]
    return added
