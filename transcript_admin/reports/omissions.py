"""What the log held that a model call was not sent, or was sent only in part."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

from engines.context.recall import cursor_before
from transcript import Entry, ModelRequest, Store
from transcript.messages import dialect_of
from transcript.models import Message, Model

Reason = Literal["reset", "summarised", "retracted", "dropped"]

_PAGE = 100


@dataclass(slots=True)
class Gap(Model):
    """The messages from one `seq` through another, none of which was sent."""

    first: int
    last: int
    reason: Reason


@dataclass(slots=True)
class Cut(Model):
    """A message that was sent with less than the log has. Sizes are in characters."""

    seq: int
    sent: int
    stored: int
    lost: list[str]  # of "text", "thinking" and "images"


@dataclass(slots=True)
class Omissions(Model):
    """`head` is the `seq` of the newest entry that the call could have seen."""

    head: int
    gaps: list[Gap]
    cuts: list[Cut]


async def omissions(store: Store, key: str, request: ModelRequest) -> Omissions:
    """It costs in proportion to what was sent: a long gap is passed over, unread."""
    sent: dict[int, list[Message]] = {}  # a message may have been split for its provider
    for seq, message in zip(request.sources, request.messages, strict=True):
        if seq is not None:
            sent.setdefault(seq, []).append(message)
    seqs = sorted(sent)
    head = max(seqs, default=0)
    if not seqs or (await store.entry(key, head)).advancement_key != request.call.advancement_key:
        head = max(head, await store.seq_at(key, request.call.started_at))  # its turn is a draft
    floor, kept = await _session(store, key, request.call.session_id)

    found = Omissions(head, [], [])
    done, joins = 0, False
    while done < head:
        cursor = await cursor_before(store, key, done + 1)
        page = await store.read(key, cursor, limit=_PAGE, kinds="message")
        entries = [entry for entry in page.entries if entry.seq <= head]
        for entry in entries:
            if entry.seq in sent:
                joins = False
                found.cuts += await _cut(store, key, entry, sent[entry.seq])
                continue
            reason = _reason(entry, floor, kept)
            if joins and found.gaps[-1].reason == reason:
                found.gaps[-1].last = entry.seq
            else:
                found.gaps.append(Gap(entry.seq, entry.seq, reason))
            joins = True
        done = entries[-1].seq if entries else head
        if entries and joins and found.gaps[-1].first <= entries[0].seq and len(entries) == _PAGE:
            ends = [*seqs[bisect_right(seqs, done) :][:1], floor, kept, head + 1]
            done = min(end for end in ends if end > done) - 1
            found.gaps[-1].last = done
            if found.gaps[-1].reason == "retracted":  # which says nothing of those passed over
                visible = await store.read(key, page.cursor, limit=1)
                done = min([done, *(entry.seq - 1 for entry in visible.entries)])
                found.gaps[-1].last = done
    return found


async def _session(store: Store, key: str, session_id: str) -> tuple[int, int]:
    """The first `seq` after the last reset, and the first that the session keeps."""
    if session_id.startswith("0-"):
        return 1, 1
    began = await store.entry(key, session_id)
    if began.kind == "reset":
        return began.seq + 1, began.seq + 1
    cursor = store.cursor_at(key, began.id, newest_first=True)
    resets = (await store.read(key, cursor, kinds="reset", newest_first=True, limit=1)).entries
    return resets[0].seq + 1 if resets else 1, began.message["first_kept_seq"]


def _reason(entry: Entry, floor: int, kept: int) -> Reason:
    if entry.seq < kept:
        return "reset" if entry.seq < floor else "summarised"
    return "retracted" if entry.retracted else "dropped"


async def _cut(store: Store, key: str, entry: Entry, sent: list[Message]) -> list[Cut]:
    """Nothing if the call had all of some revision, since the entry may be newer than the call."""
    had = _sizes(sent)
    cuts = []
    revisions = await store.revisions(key, entry.id) if entry.revision > 1 else []
    for message in [revision.message for revision in revisions] or [entry.message]:
        stored = _sizes([message])
        if stored == had:
            return []
        cuts = [name for name in stored if had[name] < stored[name]]
    return [Cut(entry.seq, had["text"], stored["text"], cuts)] if cuts else []


def _sizes(messages: list[Message]) -> dict[str, int]:
    read = [(dialect_of(message), message) for message in messages]
    texts = [dialect.text(message) for dialect, message in read]
    return {
        "text": len("\n".join(filter(None, texts)).strip()),
        "thinking": sum(len(dialect.thinking(message)) for dialect, message in read),
        "images": sum(len(dialect.images(message)) for dialect, message in read),
    }
