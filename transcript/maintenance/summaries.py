"""Summaries that an erasure outdates, and what takes their place."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Collection
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select, update

from transcript import limits
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.query import Query, Row
from transcript.log import entries, events
from transcript.log.entries import BODY, END, RETRACTED, SEQ, TIME
from transcript.messages import count_text, encode, extract
from transcript.messages.codec import readable
from transcript.messages.eraser import MARKER, Eraser
from transcript.models import Json

_ENDS = 2_000  # messages at each end of a session, from which its summary is extracted
_LEAST_TOKENS = 400
_REASON = "text was erased from what it covers"
_e, _c = schema.entries.c, schema.conversations.c
_ORIGIN = Query(
    select(*_c["parent_id", "created_at", "forked_at_seq"]).where(
        _c.id == bindparam("conversation")
    )
)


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
    """The entries of erasures that were cut short, or that only matched. Each with its erasure.

    A fork may end before such an erasure's entry, and still have copied what that left.
    """
    found: dict[int, int] | None = None
    source, forked_at, shared = conversation, END, END
    while True:
        for row in entries.walk(connection, source, kinds="erasure", newest_first=True):
            if row[TIME] > forked_at:
                continue
            what = _sound(row) or {"seqs": []}
            if what.get("complete"):
                return found
            seqs = [seq for seq in map(int, what["seqs"]) if seq <= shared]
            if seqs or source == conversation:
                found = dict.fromkeys(seqs, min(int(row[SEQ]), shared + 1)) | (found or {})
        origin = _ORIGIN.first(connection, conversation=source)
        if origin is None or origin[0] is None or origin[1] > forked_at:
            return found
        source, forked_at, shared = origin[0], origin[1], min(shared, origin[2])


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
        messages = [message for row in rows if (message := readable(erased(row)))]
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
    """Of its metadata only numbers stay, since an engine may keep more summaries there.

    It is provisional, unless it was made with no summariser in the first place.
    """
    old = summary.what["metadata"]
    counts = {name: value for name, value in old.items() if isinstance(value, int | float)}
    had_none = old.get("method") == "extractive" and not old.get("fallback_reason")
    reason = None if had_none else _REASON
    metadata = eraser.value(counts) | {"method": "extractive", "fallback_reason": reason}
    body, size = encode(summary.what | {"summary": text or MARKER, "metadata": metadata})
    one = update(schema.entries).where(_e.conversation_id == conversation, _e.seq == summary.seq)
    connection.execute(one.values(body=body, size=size))


def _ends(connection: Connection, conversation: int, first: int, end: int) -> list[Row]:
    def page(after: int, newest_first: bool) -> list[Row]:
        bounds = entries.Stretch(after=after, before=end, limit=_ENDS, max_bytes=limits.PAGE_BYTES)
        return entries.scan(connection, conversation, **bounds | {"newest_first": newest_first})

    oldest = page(first - 1, False)
    return oldest and oldest + page(oldest[-1][SEQ], True)[::-1]


def _sound(row: Row) -> Json | None:
    """Damage is no reason to stop an erasure."""
    what = readable(row[BODY])
    return what if events.is_sound(row[entries.KIND], what) else None
