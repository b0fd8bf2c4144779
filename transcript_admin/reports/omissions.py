"""What the log held that a model call was not sent, or was sent only in part."""

from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from engines.context.input import PROGRESS
from engines.context.recall import cursor_before
from transcript import Entry, Message, Model, ModelRequest, NotFound, Page, Store, event_of, seq_of
from transcript.messages import dialect_of, links_of, portable_id, text_of
from transcript_admin.text import counted

Reason = Literal["reset", "summarised", "retracted", "dropped"]

_PAGE = 50
_EXPLAINED = {
    "reset": "came before a reset",
    "summarised": "had been compacted into a summary",
    "retracted": "had been retracted",
    "dropped": "{was} in the session, but the engine or the host left {them} out",
}


@dataclass(slots=True)
class Gap(Model):
    """The messages from one `seq` through another, none of which was sent."""

    first: int
    last: int
    reason: Reason

    @property
    def explained(self) -> str:
        was, them = ("was", "it") if self.first == self.last else ("were", "them")
        return _EXPLAINED[self.reason].format(was=was, them=them)


@dataclass(slots=True)
class Cut(Model):
    """A message that was sent with less than the log has. Sizes are in characters."""

    seq: int
    sent: int
    stored: int
    lost: list[str]  # of "text", "thinking" and "images"

    @property
    def explained(self) -> str:
        shorter = f"cut from {self.stored:,} to {counted(self.sent, 'character')}"
        return " ".join(shorter if name == "text" else f"without its {name}" for name in self.lost)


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
    starts, reasons = await _reasons(store, key, request.call.session_id, head)
    if first := await _summarised_turn(store, key, request):
        starts, reasons = [*starts, first], [*reasons, "summarised"]
    recalled = _recalled(key, request)
    edges = sorted([*seqs, *recalled, *starts, head + 1])  # where a gap may end

    found = Omissions(head, [], [])
    done, joins = 0, False
    while done < head:
        cursor = await cursor_before(store, key, done + 1)
        page = await store.read(key, cursor, limit=_PAGE, kinds="message")
        entries = [entry for entry in page.entries if entry.seq <= head]
        for entry in entries:
            reason = reasons[bisect_right(starts, entry.seq) - 1]
            before = sent[seqs[at - 1]][-1] if (at := bisect_right(seqs, entry.seq)) else None
            apart = entry.seq in sent or entry.seq in recalled or joins
            if before and not apart and _is_within(entry, before):
                sent[entry.seq] = [before]  # it was joined to the message before it
            if entry.seq in sent:
                found.cuts += await _cut(store, key, entry, sent[entry.seq])
            elif entry.seq in recalled:
                if (part := recalled[entry.seq]).sent < part.stored:
                    found.cuts.append(part)
            elif joins and found.gaps[-1].reason == reason:
                found.gaps[-1].last = entry.seq
            else:
                found.gaps.append(Gap(entry.seq, entry.seq, reason))
            joins = entry.seq not in sent and entry.seq not in recalled
        done = entries[-1].seq if entries else head
        if entries and joins:
            done = max(done, edges[bisect_right(edges, done)] - _PAGE)
            found.gaps[-1].last = done
    return found


def _recalled(key: str, request: ModelRequest) -> dict[int, Cut]:
    """How much was recalled of each of the conversation's own messages, by its `seq`."""
    found: dict[int, Cut] = {}
    for passage in request.passages:
        if passage.session_key == key and (seq := seq_of(passage.entry_id)):
            found.setdefault(seq, Cut(seq, 0, passage.length, ["text"])).sent += len(passage.text)
    return found


async def _summarised_turn(store: Store, key: str, request: ModelRequest) -> int | None:
    """Where the call's turn begins, if a summary stood for its first steps and it is in the log."""
    turn = request.call.advancement_key
    if any(PROGRESS in text_of(message) for message in request.messages):
        with suppress(NotFound):
            branches = await store.branches(key, turn)
            return next(branch.seq for branch in branches if branch.advancement_key == turn)
    return None


async def _reasons(
    store: Store, key: str, session_id: str, head: int
) -> tuple[list[int], list[Reason]]:
    """The stretches of the log as a call found it: where each starts, and why it is not sent."""
    floor = kept = 1
    if seq_of(session_id):
        began = await store.entry(key, session_id)
        floor = kept = began.seq + 1
        if began.kind == "compaction":
            cursor = store.cursor_at(key, began.id, newest_first=True)
            resets = await store.read(key, cursor, kinds="reset", newest_first=True, limit=1)
            floor = resets.entries[0].seq + 1 if resets.entries else 1
            kept = event_of(began)["first_kept_seq"]
    stretches: list[tuple[int, Reason]] = [(1, "reset"), (floor, "summarised"), (kept, "dropped")]
    since, events = await cursor_before(store, key, kept), list[Entry]()
    for kind in ("retraction", "switch"):
        page = Page([], since or "", True)
        while page.has_more:
            page = await store.read(key, page.cursor or None, kinds=kind)
            events += [event for event in page.entries if event.seq <= head]
    alone: list[int] = []
    for event in sorted(events, key=lambda event: event.seq):
        what = event_of(event)
        if "seqs" in what:  # hidden for good, whatever becomes of their branch
            alone += [seq for seq in what["seqs"] if seq >= kept]
            continue
        start = max(kept, what["from_seq"])
        while stretches[-1][0] > start:
            stretches.pop()
        stretches.append((start, "retracted"))
        for first, last in what.get("revived", ()):
            if last >= kept:
                stretches += [(max(kept, first), "dropped"), (last + 1, "retracted")]
        stretches.append((event.seq, "dropped"))
    for seq in alone:
        at = bisect_right(stretches, seq, key=lambda stretch: stretch[0])
        stretches[at:at] = [(seq, "retracted"), (seq + 1, stretches[at - 1][1])]
    return [start for start, _ in stretches], [reason for _, reason in stretches]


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


def _is_within(entry: Entry, sent: Message) -> bool:
    ours, theirs = links_of(entry.message), links_of(sent)
    if ours.results or ours.calls:
        ids = {*map(portable_id, ours.results + ours.calls)}
        return bool(ours.results) == bool(theirs.results) and ids <= {
            *theirs.results,
            *theirs.calls,
        }
    same_side = (ours.role == "assistant") == (theirs.role == "assistant")
    said, whole = text_of(entry.message), text_of(sent)
    return same_side and bool(said) and whole.find(said, 1) > 0


def _sizes(messages: list[Message]) -> dict[str, int]:
    read = [(dialect_of(message), message) for message in messages]
    texts = [dialect.text(message) for dialect, message in read]
    return {
        "text": len("\n".join(filter(None, texts)).strip()),
        "thinking": sum(len(dialect.thinking(message)) for dialect, message in read),
        "images": sum(len(dialect.images(message)) for dialect, message in read),
    }
