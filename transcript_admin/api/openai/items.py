"""Messages as OpenAI's items: those of the log, and then those of a turn that awaits results.

An item keeps an id that it came with, since providers check those. Any other is named by its
place: its turn's key and its index there, which stay the same when a draft enters the log.
"""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from transcript import (
    Draft,
    Entry,
    InvalidInput,
    Json,
    Message,
    NotFound,
    SessionTarget,
    Store,
    limits,
)
from transcript.messages import role_of
from transcript_admin.api.errors import Unsupported

# A turn needs an input. This one stands for none: no request has it, and it is no item.
NOTHING: Message = {"type": "message", "role": "user", "content": []}

_PLACE = re.compile(r"[a-z]*_t(\d{1,6})_([\w-]+)", re.ASCII)
_WITH_STATUS = ("message", "function_call", "function_call_output", "computer_call_output")


class Place(NamedTuple):
    turn: str
    position: int

    @property
    def id(self) -> str:
        return f"_t{self.position}_{urlsafe_b64encode(self.turn.encode()).decode().rstrip('=')}"


class Item(NamedTuple):
    message: Message
    turn: str
    position: int
    entry: Entry | None = None  # none in a draft

    @property
    def is_hidden(self) -> bool:
        return self.entry is not None and self.entry.retracted

    @property
    def place(self) -> str:
        kind = str(self.message.get("type", "message"))
        initials = "msg" if kind == "message" else "".join(re.findall(r"(?<![^_])[a-z]", kind))
        return initials + Place(self.turn, self.position).id

    def to_json(self) -> Json:
        item = {"type": "message", **self.message, "id": self.message.get("id") or self.place}
        if item["type"] in _WITH_STATUS and not item.get("status"):
            item["status"] = "completed"
        if item["type"] == "message" and isinstance(text := item.get("content"), str):
            spoken = item.get("role") == "assistant"
            part = {"type": "output_text", "annotations": []} if spoken else {"type": "input_text"}
            item["content"] = [part | {"text": text}]
        return item


def checked(given: list[Json], param: str) -> list[Message]:
    """The messages to store for a client's items."""
    for index, item in enumerate(given):
        if (kind := item.get("type")) == "item_reference" or item.keys() == {"id"}:
            raise Unsupported("item_reference", "Send the item itself.")
        is_message = isinstance(item.get("role"), str) and isinstance(
            item.get("content"), str | list
        )
        if not (is_message if kind in (None, "message") else isinstance(kind, str)):
            raise InvalidInput(f"{param}[{index}] is no item. Give it a type, or role and content.")
    # A place in one conversation means nothing in another, or to a provider.
    return [
        {name: value for name, value in item.items() if name != "id" or not _place(value)}
        for item in given
    ]


def is_answered(draft: Draft) -> bool:
    """Until then, its input has not joined the conversation."""
    return any(role_of(message) == "assistant" for message in draft.messages)


async def find(store: Store, session_key: str, id: str, *, hidden: bool = False) -> Item:
    """By its place at once. By an id of its own, it is the newest that is shown.

    With `hidden`, one that was deleted will do.
    """
    deleted = None
    async for item in _named(store, session_key, id):
        if not item.is_hidden:
            return item
        deleted = deleted or item
    if hidden and deleted:
        return deleted
    raise NotFound(f"The conversation has no item {id[:100]!r}. Use an id from its list.")


async def _named(store: Store, session_key: str, id: str) -> AsyncIterator[Item]:
    if place := _place(id):
        key, position = place
        draft = await _waiting(store, session_key)
        if turn := await store.turn(session_key, key):
            for entry in turn.entries[position : position + 1]:
                yield Item(entry.message, key, position, entry)
        elif draft and draft.advancement_key == key and position < len(draft.messages):
            yield Item(draft.messages[position], key, position)
    else:
        async for item in walk(store, session_key, None, True, 20):
            if item.message.get("id") == id:
                yield item


async def noted(store: Store, target: SessionTarget, name: str, turn: str, position: int) -> Place:
    """The place that the first try under this name gave. A redactor would spoil it as text."""
    place = {"turn": int.from_bytes(turn.encode()), "position": position}
    first = (await store.add_note(target, place, advancement_key=name)).message
    return Place(first["turn"].to_bytes(limits.KEY_BYTES).lstrip(b"\0").decode(), first["position"])


async def walk(
    store: Store, session_key: str, after: Item | None, newest_first: bool, batch: int
) -> AsyncIterator[Item]:
    """Hidden ones too. The draft is read first, so a turn that ends meanwhile comes once."""
    draft = await _waiting(store, session_key)
    key = draft.advancement_key if draft else ""
    drafted = [Item(each, key, n) for n, each in enumerate(draft.messages if draft else ())]
    if after and after.turn == key:
        drafted = drafted[: after.position] if newest_first else drafted[after.position + 1 :]
    elif after and newest_first:
        drafted = []
    drafted = [item for item in drafted if item.message != NOTHING]
    for item in reversed(drafted) if newest_first else ():
        yield item
    if newest_first or not after or after.entry:
        async for item in _logged(store, session_key, after and after.entry, newest_first, batch):
            if item.turn != key and item.message != NOTHING:
                yield item
    for item in () if newest_first else drafted:
        yield item


async def _logged(
    store: Store, session_key: str, after: Entry | None, newest_first: bool, batch: int
) -> AsyncIterator[Item]:
    cursor = store.cursor_at(session_key, after.id, newest_first=newest_first) if after else None
    has_more = True
    while has_more:
        page = await store.read(
            session_key, cursor, limit=batch, kinds="message", newest_first=newest_first
        )
        # A walk that goes on is passing over hidden items, or searching.
        cursor, has_more, batch = page.cursor, page.has_more, min(batch * 8, 1_000)
        latest_first = page.entries if newest_first else page.entries[::-1]
        firsts = {entry.advancement_key: entry.seq for entry in latest_first}
        for oldest in latest_first[-1:]:  # whose turn may begin before the page
            if turn := await store.turn(session_key, oldest.advancement_key or ""):
                firsts[oldest.advancement_key] = turn.entries[0].seq
        for entry in page.entries:
            key = entry.advancement_key
            yield Item(entry.message, key or "", entry.seq - firsts[key], entry)


async def _waiting(store: Store, session_key: str) -> Draft | None:
    draft = await store.drafts.get(session_key)
    return draft if draft and is_answered(draft) else None


def _place(id: object) -> Place | None:
    with suppress(ValueError):
        if isinstance(id, str) and (parsed := _PLACE.fullmatch(id)):
            return Place(urlsafe_b64decode(parsed[2] + "==").decode(), int(parsed[1]))
    return None
