"""The eight routes of OpenAI's Conversations. An id is a session key, less the token's prefix."""

from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from transcript import Json, KeyConflict, NotFound, TurnAborted, validation
from transcript_admin.api.guard import Caller, Calling, Key
from transcript_admin.api.openai import items
from transcript_admin.api.openai.items import Item
from transcript_admin.api.openai.steps import name_of, require, settled, step
from transcript_admin.api.wire import answer

# The limits are OpenAI's, so a program that works here also works there.
_Name = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]
Metadata = Annotated[dict[_Name, _Value], Field(max_length=16)]

router = APIRouter(prefix="/v1/conversations", tags=["openai"])


class NewConversation(BaseModel):
    items: Annotated[list[Json], Field(max_length=20)] | None = None
    metadata: Metadata | None = None


class NewMetadata(BaseModel):
    metadata: Metadata | None


class NewItems(BaseModel):
    items: list[Json] = Field(min_length=1, max_length=20)


def key_of(caller: Caller, id: str) -> str:
    return caller.own(caller.token.prefix + id)


@router.post("")
async def create_conversation(
    caller: Calling, asked: NewConversation | None = None, key: Key = None
) -> Response:
    asked, name = asked or NewConversation(), name_of("conversations", key)
    session_key = key_of(caller, id := f"conv_{name}")
    if first := items.checked(asked.items or [], "items"):
        validation.records(first)  # so that a refusal leaves no conversation
    metadata = asked.metadata or {}
    await caller.store.update_metadata(session_key, metadata, advancement_key=key and name)
    if first and (await caller.store.commit_turn(session_key, first, advancement_key=name)).differs:
        raise KeyConflict(session_key, name)
    return await get_conversation(caller, id)


# An id may hold slashes, so the routes of items come first.


@router.post("/{id:path}/items")
async def create_items(caller: Calling, id: str, asked: NewItems, key: Key = None) -> Response:
    new, name = items.checked(asked.items, "items"), name_of("items", key)
    adding = step(caller.host, key_of(caller, id), new, name, keyed=bool(key), for_reply=False)
    try:
        async with adding as taken:
            if not taken.start:
                taken.turn.finish()
        turn, stored, start = taken.turn.advancement_key, taken.turn.messages, taken.start
    except TurnAborted as error:
        if error.advancement_key != name:
            raise
        turn, stored, start = name, error.messages, 0  # overtaken, and yet stored whole
    if not start and len(stored) != len(new):
        raise KeyConflict(key_of(caller, id), turn)
    return _listed([Item(stored[n], turn, n) for n in range(start, start + len(new))], False)


@router.get("/{id:path}/items")
async def list_items(
    caller: Calling,
    id: str,
    after: str | None = None,
    limit: Annotated[int, Field(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    store, session_key, found = caller.store, key_of(caller, id), list[Item]()
    await require(store, session_key)
    last = await items.find(store, session_key, after, hidden=True) if after else None
    async for item in items.walk(store, session_key, last, order == "desc", limit + 1):
        if item.is_hidden:
            continue
        if len(found) == limit:
            return _listed(found, True)
        found.append(item)
    return _listed(found, False)


@router.get("/{id:path}/items/{item_id}")
async def get_item(caller: Calling, id: str, item_id: str) -> Response:
    return answer((await items.find(caller.store, key_of(caller, id), item_id)).to_json())


@router.delete("/{id:path}/items/{item_id}")
async def delete_item(caller: Calling, id: str, item_id: str, key: Key = None) -> Response:
    """Hide this item alone. If its turn awaits results, that turn ends first."""
    store, session_key = caller.store, key_of(caller, id)
    item = await items.find(store, session_key, item_id, hidden=bool(key))
    if key:  # ids may repeat, so the first try notes which item it meant
        name, target = name_of("delete", key), (await require(store, session_key)).target
        first = await items.noted(store, target, name, item.turn, item.position)
        if first != (item.turn, item.position):
            item = await items.find(store, session_key, first.id, hidden=True)
            if item.message.get("id") != item_id:
                raise KeyConflict(session_key, key)
    if item.entry is None:
        await settled(caller.host, session_key)
        with suppress(TurnAborted):
            async with caller.host.resume(session_key, advancement_key=item.turn) as turn:
                turn.finish()
        item = await items.find(store, session_key, item.place, hidden=True)
    assert item.entry is not None
    await store.hide(session_key, item.entry.id)
    return await get_conversation(caller, id)


@router.get("/{id:path}")
async def get_conversation(caller: Calling, id: str) -> Response:
    found = await require(caller.store, key_of(caller, id))
    made = {"created_at": int(found.created_at.timestamp()), "metadata": found.metadata}
    return answer({"id": id, "object": "conversation", **made})


@router.post("/{id:path}")
async def update_conversation(
    caller: Calling, id: str, asked: NewMetadata, key: Key = None
) -> Response:
    """Replace the metadata."""
    target = (await require(caller.store, key_of(caller, id))).target
    once = key and name_of("metadata", key)
    await caller.store.update_metadata(
        target, asked.metadata or {}, replace=True, advancement_key=once
    )
    return await get_conversation(caller, id)


@router.delete("/{id:path}")
async def delete_conversation(caller: Calling, id: str, key: Key = None) -> Response:
    """Remove the conversation for good, with its items."""
    session_key = key_of(caller, id)
    if not (await caller.store.delete(session_key, advancement_key=key)).deleted:
        raise NotFound(f"There is no conversation {session_key!r}. It may be deleted already.")
    return answer({"id": id, "object": "conversation.deleted", "deleted": True})


def _listed(found: list[Item], has_more: bool) -> Response:
    """`last_id` is a place, so that the next page needs no search, even where ids repeat."""
    data = [item.to_json() for item in found]
    ends = {"first_id": data[0]["id"], "last_id": found[-1].place} if found else {}
    page = {"object": "list", "data": data, "first_id": None, "last_id": None}
    return answer(page | ends | {"has_more": has_more})
