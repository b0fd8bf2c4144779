"""Summaries that an erasure outdates, and those that a summariser has yet to make again."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Collection
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, update

from transcript import limits
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.expressions import Now, Upsert
from transcript.db.query import Row
from transcript.log import entries, events, heads, sessions
from transcript.log.entries import BODY, END, RETRACTED, SEQ
from transcript.messages import count_text, decode, encode, extract
from transcript.messages.eraser import MARKER, Eraser
from transcript.models import Json, Message, Session, SessionTarget

SUMMARISER = "summariser"  # the consumer that is due while the live summary is provisional

_ENDS = 2_000  # messages at each end of a session, from which its summary is extracted
_LEAST_TOKENS = 400
_REASON = "text was erased from what it covers"
_e, _c = schema.entries.c, schema.consumers.c


class Summary(NamedTuple):
    seq: int
    what: Json
    retracted: bool
    floor: int  # the reset before it, or 0


class Lineage(NamedTuple):
    """A conversation's summaries, oldest first, and what changed entries mean for them."""

    summaries: dict[int, Summary]
    origins: set[int]  # the changed entries that others can be made from
    made_from: list[range]  # the entries that may have been made from those
    outdated: list[Summary]


def unfinished(connection: Connection, conversation: int) -> dict[int, int] | None:
    """The entries of erasures that were cut short, or that only matched. Each with its erasure."""
    found: dict[int, int] | None = None
    for row in entries.walk(connection, conversation, kinds="erasure", newest_first=True):
        what = _sound(row) or {"seqs": []}
        if what.get("complete"):
            break
        found = dict.fromkeys(map(int, what["seqs"]), int(row[SEQ])) | (found or {})
    return found


def trace(connection: Connection, conversation: int, changed: Collection[int]) -> Lineage:
    """A summary is outdated if it covers a changed message, or extends a changed summary."""
    erased_at = (unfinished(connection, conversation) or {}) | dict.fromkeys(changed, END)
    others = select(_e.seq, _e.kind).where(_e.conversation_id == conversation, schema.IS_EVENT)
    kinds = {row.seq: row.kind for row in connection.execute(others)}
    resets = [0, *sorted(seq for seq, kind in kinds.items() if kind == "reset"), END]
    origins = {seq for seq in erased_at if kinds.get(seq) in (None, "compaction")}
    firsts: dict[tuple[int, int], int] = {}  # of the messages, by floor and erasure
    starts: dict[int, int] = {}  # by the reset that follows
    for seq in sorted(origins, reverse=True):
        following = bisect_left(resets, seq)
        starts[resets[following]] = seq
        if seq not in kinds:
            firsts[resets[following - 1], erased_at[seq]] = seq
    summaries, outdated = dict[int, Summary](), dict[int, Summary]()
    for row in entries.walk(connection, conversation, kinds="compaction"):
        if (what := _sound(row)) is None:
            continue
        seq, before = row[SEQ], what["predecessor_seq"]
        floor = resets[bisect_left(resets, seq) - 1]
        summaries[seq] = Summary(seq, what, bool(row[RETRACTED]), floor)
        covers = any(
            reset == floor and first < what["first_kept_seq"] and seq < erasure
            for (reset, erasure), first in firsts.items()
        )
        if covers or before in outdated or (before in origins and seq < erased_at[before]):
            outdated[seq] = summaries[seq]
    spans = [range(first + 1, reset) for reset, first in starts.items()]
    return Lineage(summaries, origins, spans, [*outdated.values()])


def lacks_originals(connection: Connection, conversation: int, summary: Summary) -> bool:
    """As when an import begins with a summary."""
    cut = summary.what["first_kept_seq"]
    return not entries.exist(connection, conversation, summary.floor, cut, "message")


async def extracted(
    backend: Backend,
    conversation: int,
    lineage: Lineage,
    eraser: Eraser,
    erased: Callable[[Row], str],
) -> dict[int, str]:
    """What takes the place of each outdated summary, from the log as it is once `erased`."""
    texts: dict[int, str] = {}

    def write(summary: Summary, earlier: list[str], rows: list[Row]) -> str:
        size = max(count_text(summary.what["summary"]), _LEAST_TOKENS)
        messages = [message for row in rows if (message := _message(erased(row)))]
        # Reflowing can put the text together again.
        return eraser.text(extract(messages, max_tokens=size, earlier=earlier))

    for summary in lineage.outdated:
        if summary.retracted:  # it never comes into use again
            continue
        first, earlier = summary.floor + 1, []
        if before := lineage.summaries.get(summary.what["predecessor_seq"]):
            first = before.what["first_kept_seq"]
            earlier = [texts.get(before.seq) or eraser.text(before.what["summary"])]
        rows = await backend.read(_ends, conversation, first, summary.what["first_kept_seq"])
        texts[summary.seq] = await asyncio.to_thread(write, summary, earlier, rows)
    return texts


def replace(
    connection: Connection, conversation: int, summary: Summary, text: str | None, eraser: Eraser
) -> None:
    """Of its metadata only numbers stay, since an engine may keep more summaries there."""
    counts = {k: v for k, v in summary.what["metadata"].items() if isinstance(v, int | float)}
    metadata = eraser.value(counts | {"method": "extractive", "fallback_reason": _REASON})
    body, size = encode(summary.what | {"summary": text or MARKER, "metadata": metadata})
    one = update(schema.entries).where(_e.conversation_id == conversation, _e.seq == summary.seq)
    connection.execute(one.values(body=body, size=size))


def make_due(connection: Connection, conversation: int) -> None:
    zeros = dict.fromkeys(("position", "reached", "token", "lease_until", "failures"), 0)
    row = {"conversation_id": conversation, "name": SUMMARISER, "parked": False, "due_at": Now()}
    connection.execute(Upsert(schema.consumers).values(row | zeros))


def succeed(
    connection: Connection, target: SessionTarget, new: sessions.Compaction, provisional: bool
) -> Session:
    """The consumer exists only while it has work, so that other turns never wake it."""
    successor = sessions.create_successor(connection, target, new)
    conversation = heads.get(connection, target.session_key).id
    if successor.live and provisional:
        make_due(connection, conversation)
    elif successor.live:
        ours = _c.conversation_id == conversation, _c.name == SUMMARISER
        connection.execute(delete(schema.consumers).where(*ours))
    return successor


def _ends(connection: Connection, conversation: int, first: int, end: int) -> list[Row]:
    def page(after: int, newest_first: bool) -> list[Row]:
        bounds = entries.Stretch(after=after, before=end, limit=_ENDS, max_bytes=limits.PAGE_BYTES)
        return entries.scan(connection, conversation, **bounds | {"newest_first": newest_first})

    oldest = page(first - 1, False)
    return oldest and oldest + page(oldest[-1][SEQ], True)[::-1]


def _sound(row: Row) -> Json | None:
    """Damage is no reason to stop an erasure."""
    what = _message(row[BODY])
    return what if events.is_sound(row[entries.KIND], what) else None


def _message(body: str) -> Message | None:
    try:
        value = decode(body)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
