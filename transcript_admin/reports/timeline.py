"""A stretch of a conversation, with the model call behind each reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from transcript import Entry, ModelCall, Store

_CALLS_PER_ENTRY = 4  # looked at; failed calls leave no entry


@dataclass(slots=True)
class Stretch:
    """Consecutive entries, the one before them, and the call that produced each reply by `seq`."""

    previous: Entry | None
    entries: list[Entry]
    calls: dict[int, ModelCall]


async def stretch(store: Store, key: str, middle: Entry, before: int, after: int) -> Stretch:
    """An entry with up to so many on each side, or fewer where they are very large."""

    async def side(count: int, newest_first: bool) -> list[Entry]:
        if not count:
            return []
        cursor = store.cursor_at(key, middle.id, newest_first=newest_first)
        page = await store.read(key, cursor, limit=count, kinds="all", newest_first=newest_first)
        return page.entries

    entries = [*reversed(await side(before + 1, True)), middle, *await side(after, False)]
    calls = await producers(store, key, entries)
    if entries[0] is middle or (entries[0].seq == 1 and middle.seq <= before + 1):
        return Stretch(None, entries, calls)
    return Stretch(entries[0], entries[1:], calls)


async def producers(store: Store, key: str, entries: Sequence[Entry]) -> dict[int, ModelCall]:
    """A reply is from the last call of its turn to start before it, and after what it answers."""
    replies = [entry for entry in entries if entry.role == "assistant"]
    last = await store.calls.number_at(key, replies[-1].created_at) if replies else 0
    if not last:
        return {}
    calls = await store.calls.list(key, before=last + 1, limit=_CALLS_PER_ENTRY * len(entries))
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
