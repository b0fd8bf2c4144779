"""Places in a conversation: a stretch with the call behind each reply, a time, a fork's start."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from transcript import Conversation, Entry, ModelCall, Store

_CALLS_PER_REPLY = 6  # looked at; failed calls leave no entry
_READS = 8  # on each side, which bounds the notes that a stretch takes in


@dataclass(slots=True)
class Stretch:
    """Consecutive entries, and the call that produced each reply, by its `seq`."""

    entries: list[Entry]
    calls: dict[int, ModelCall]


async def stretch(store: Store, key: str, middle: Entry, before: int, after: int) -> Stretch:
    """An entry with so many on each side: more where there are notes, fewer if they are huge."""

    async def side(count: int, newest_first: bool) -> list[Entry]:
        found: list[Entry] = []
        cursor = store.cursor_at(key, middle.id, newest_first=newest_first)
        for _ in range(_READS):
            if not count:
                break
            page = await store.read(
                key, cursor, limit=count, kinds="all", newest_first=newest_first
            )
            found += page.entries
            if len(page.entries) < count:
                break
            cursor, count = page.cursor, sum(entry.kind == "note" for entry in page.entries)
        return found

    entries = [*reversed(await side(before, True)), middle, *await side(after, False)]
    return Stretch(entries, await producers(store, key, entries))


async def message_at(store: Store, key: str, moment: datetime) -> Entry | None:
    """The first message from a moment on, or else the last."""
    seq = await store.seq_at(key, moment - timedelta(microseconds=1))
    cursor = store.cursor_at(key, (await store.entry(key, seq)).id) if seq else None
    page = await store.read(key, cursor, limit=1, kinds="message")
    if not page.entries:
        page = await store.read(key, limit=1, kinds="message", newest_first=True)
    return next(iter(page.entries), None)


async def has_parent(store: Store, fork: Conversation) -> bool:
    """Whether the key that it was forked from still holds that log, for a key can be used again.

    A copy keeps each entry's time, to the microsecond, whatever is rewritten or erased.
    """
    parent = await store.conversation(fork.forked_from) if fork.forked_from else None
    seq = fork.forked_at_seq or 0
    if parent is None or parent.entries < seq:
        return False
    if not seq:
        return parent.created_at <= fork.created_at
    ours, theirs = [await store.entry(each.session_key, seq) for each in (fork, parent)]
    return ours.created_at == theirs.created_at


async def producers(store: Store, key: str, entries: Sequence[Entry]) -> dict[int, ModelCall]:
    """A reply is from the last call of its turn to start before it, and after what it answers."""
    replies = [entry for entry in entries if entry.role == "assistant"]
    last = await store.calls.number_at(key, replies[-1].created_at) if replies else 0
    if not last:
        return {}
    calls = await store.calls.list(key, before=last + 1, limit=_CALLS_PER_REPLY * len(replies))
    found: dict[int, ModelCall] = {}
    answered = None
    for entry in entries:
        if entry.role != "assistant":
            answered = entry
            continue
        ours = (call for call in calls if call.advancement_key == entry.advancement_key)
        call = next((call for call in ours if call.started_at <= entry.created_at), None)
        if call and not call.error and (not answered or answered.created_at <= call.started_at):
            found[entry.seq] = call
    return found
