"""What a session's metadata says of its summary, and how to make a provisional one again.

A summary is provisional if a failure, the limit of calls or an erasure left any of it extractive.
"""

from contextlib import suppress

import msgspec

from engines.compaction.summarise import Part, Writer
from engines.compaction.summary import Summary
from transcript import Json, Session, SessionTarget, Store, limits
from transcript.messages import encode

_REFUSALS = 3  # in a row; a message that the model always refuses then reaches it as an excerpt


def metadata(
    before: Session, summary: Summary, writer: Writer | None, instructions: str | None
) -> Json:
    """`extractive` lists the first and last `seq` of each stretch that no model has summarised."""
    reason = summary.reason
    if not reason and _is_given_up(before):
        reason = "the summariser kept refusing some messages, and was given excerpts of them"
    found: Json = {
        "method": summary.method,
        "fallback_reason": reason,
        "summariser_calls": writer.calls if writer else 0,
    }
    if writer and summary.reason:
        found["extractive"] = [[one.first, one.last] for one in summary.parts if one.kind == "gap"]
        found["refusals"] = _refusals(before) * (not _is_given_up(before)) + writer.refused
        found["limited"] = summary.reason == writer.spent
        found["instructions"] = instructions
        parts = [[*part[:4]] for part in summary.parts]
        if summary.method == "mixed" and encode({"parts": parts})[1] < limits.METADATA_BYTES // 2:
            found["parts"] = parts
    return found


def is_due(session: Session, now: SessionTarget) -> bool:
    """What the limit of calls stopped waits for the conversation to go on, or it were no limit."""
    waits = session.metadata.get("limited") and now.head == session.session_id
    return is_unfinished(session) and not waits


def instructions(session: Session) -> str | None:
    given = session.metadata.get("instructions")
    return given if isinstance(given, str) else None


def whole(session: Session) -> list[Part]:
    """Its summary as it stands."""
    if session.summary is None:
        return []
    return [Part("summary", 0, session.first_kept_seq - 1, session.summary)]


async def parts_of(store: Store, session: Session) -> list[Part]:
    """What a model has written of its summary, with gaps for the rest."""
    start = session
    if is_unfinished(session):
        known = {each.session_id: each for each in await store.sessions(session)}
        while is_unfinished(start) and not _stored(start) and start.predecessor_id in known:
            start = known[start.predecessor_id]
    gap = Part("gap", start.first_kept_seq, session.first_kept_seq - 1)
    parts = (is_unfinished(start) and _stored(start)) or whole(start)
    return parts + [gap] * (gap.first <= gap.last)


def missing(parts: list[Part]) -> tuple[int, int]:
    """How far from one summary they are: the entries in gaps, then the parts."""
    return sum(part.last - part.first + 1 for part in parts if part.kind == "gap"), len(parts)


def is_unfinished(session: Session) -> bool:
    return session.metadata.get("method") in ("extractive", "mixed") and not _is_given_up(session)


def _is_given_up(session: Session) -> bool:
    return _refusals(session) >= _REFUSALS


def _refusals(session: Session) -> int:
    count = session.metadata.get("refusals")
    return count if isinstance(count, int) else 0


def _stored(session: Session) -> list[Part]:
    """Anyone may write a session's metadata."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(session.metadata.get("parts"), list[Part])
    return []
