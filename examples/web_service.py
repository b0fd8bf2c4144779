"""A chat service of which any number of replicas can share one PostgreSQL. `chat.html` is its page.

    TRANSCRIPT_DB=chat.db uvicorn examples.web_service:app --timeout-graceful-shutdown 1

No reply belongs to a connection. A request only starts a turn, and pages watch it through the
store, so they can reload, or move to another replica, at any moment.
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from engines import Context, Host, Turn, TurnAborted
from engines.testing import tool_call
from transcript import (
    Conflict,
    Draft,
    InvalidInput,
    Json,
    Message,
    NotFound,
    Store,
    TranscriptError,
)
from transcript.messages import dialect_of, role_of, text_of

USER = "user-1/"  # a real service takes this prefix from whoever is signed in
SHOWN = 200  # messages
LEASE = float(os.environ.get("LEASE", 15))  # seconds until a dead replica's turn can go on

turns: set[asyncio.Task[None]] = set()


async def model(context: Context) -> Message:
    """Stands in for a provider's stream: emit each piece of text, and return the whole reply."""
    said = text_of(context.messages[-1])
    if said == "refund":
        return tool_call("refund", {"amount": 20}, call_id=f"call_{len(context.messages)}")
    for word in (answer := f"You said: {said}").split(" "):
        context.emit(f"{word} ")
        await asyncio.sleep(0.1)
    return {"role": "assistant", "content": answer}


async def converse(turn: Turn, approvals: dict[str, bool]) -> None:
    """Go on until the turn is done, or a call needs an approval that has not been given."""
    for call in turn.pending_calls:
        if call.id not in approvals:  # by id, or a retry could approve the model's next call
            return
        if call.may_have_run:  # a replica died here, so a real tool would look before it pays
            await turn.add_result(call, "The refund may have been made already.", is_error=True)
        else:
            await turn.add_result(call, "refunded" if approvals[call.id] else "refused")
    while not turn.done and not turn.pending_calls:
        await turn.call_model(model)


async def start(begin: AbstractAsyncContextManager[Turn], approvals: dict[str, bool]) -> None:
    """Returns once the turn's input is on disk. The rest goes on without the request."""
    begun = asyncio.get_running_loop().create_future()

    async def run() -> None:
        try:
            async with begin as turn:
                begun.set_result(None)
                await converse(turn, approvals)
        except Exception as error:
            if not begun.done():
                begun.set_exception(error)
            elif not isinstance(error, TurnAborted):
                logging.exception("A turn failed. Its draft waits for a retry.")

    turns.add(task := asyncio.create_task(run()))
    task.add_done_callback(turns.discard)
    await asyncio.shield(begun)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Host]]:
    async with Store.open(os.environ["TRANSCRIPT_DB"]) as store, Host(store, lease=LEASE) as host:
        yield {"host": host}
        for task in turns:  # which frees their leases, so that another replica can go on at once
            task.cancel()
        await asyncio.gather(*turns, return_exceptions=True)


def host_of(request: Request) -> Host:
    host: Host = request.state.host
    return host


def key_of(chat: str) -> str:
    return USER + chat


app = FastAPI(lifespan=lifespan)
Hosted = Annotated[Host, Depends(host_of)]
Chat = Annotated[str, Depends(key_of)]
Key = Annotated[str, Header(alias="Idempotency-Key")]


class Said(BaseModel):
    text: str = Field(min_length=1)
    image: str | None = Field(None, pattern=r"^data:image/(png|jpeg|gif|webp);base64,")
    replaces: str | None = None  # the key of the turn that this edits

    def message(self) -> Message:
        if self.image is None:
            return {"role": "user", "content": self.text}
        image = {"type": "image_url", "image_url": {"url": self.image}}
        return {"role": "user", "content": [{"type": "text", "text": self.text}, image]}


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("chat.html"))


@app.get("/chats")
async def chats(host: Hosted) -> list[Json]:
    found = (await host.store.conversations(prefix=USER, limit=50)).items
    return [{"id": c.session_key.removeprefix(USER), **c.metadata} for c in found]


@app.post("/chats/{chat}/messages")
async def send(host: Hosted, chat: Chat, key: Key, said: Said) -> None:
    message = said.message()
    if said.replaces:
        edit = host.turn(
            chat, message, advancement_key=key, replaces=said.replaces, if_busy="interrupt"
        )
        await start(edit, {})
    elif not await host.steer(chat, message, advancement_key=key):
        await start(host.turn(chat, message, advancement_key=key), {})
    if (found := await host.store.conversation(chat)) and "title" not in found.metadata:
        text = text_of(host.store.redacted({"role": "user", "content": said.text}))
        await host.store.update_metadata(chat, {"title": text[:60]})  # half a secret would pass


@app.post("/chats/{chat}/resume")
async def resume(
    host: Hosted, chat: Chat, key: Key, approvals: Annotated[dict[str, bool], Body()]
) -> None:
    """Go on after an approval, a failure, or the death of a replica."""
    await start(host.resume(chat, advancement_key=key), approvals)


@app.post("/chats/{chat}/stop")
async def stop(host: Hosted, chat: Chat, key: Key) -> bool:
    return await host.stop(chat, advancement_key=key)


@app.post("/chats/{chat}/branch")
async def switch(host: Hosted, chat: Chat, key: Key) -> None:
    await host.store.switch_branch(chat, key)


@app.get("/chats/{chat}/events")
async def events(host: Hosted, chat: Chat) -> StreamingResponse:
    lines = (f"data: {json.dumps(event)}\n\n" async for event in changes(host.store, chat))
    return StreamingResponse(lines, media_type="text/event-stream")


async def changes(store: Store, chat: str) -> AsyncIterator[Json]:
    """The history, then the turn under way as it grows. It ends when the history has changed."""
    before, steps = await store.conversation(chat), None
    yield {"history": await history(store, chat), "draft": None}
    while await store.conversation(chat) == before:
        async for now in store.drafts.watch(chat):
            if now.ended:
                break
            if steps != (steps := (len(now.messages), len(now.steering), now.running)):
                yield {"draft": view_of_draft(now)}  # it may hold an image, so not with each word
            yield {"partial": now.partial}
        if steps:
            break
        await asyncio.sleep(1)  # another tab may start a turn
    yield {"again": True}


async def history(store: Store, chat: str) -> list[Json]:
    entries = (await store.read(chat, newest_first=True, limit=SHOWN)).entries[::-1]
    others = await store.alternatives(chat, {entry.advancement_key or "" for entry in entries})
    return [
        view_of(entry.message)
        | {
            "key": (key := entry.advancement_key or ""),
            "stopped": entry.aborted,
            "branches": [branch.advancement_key for branch in others.get(key, ())],
        }
        for entry in entries
    ]


def view_of_draft(draft: Draft) -> Json:
    last = draft.messages[-1]
    return {
        "key": draft.advancement_key,
        "replaces": draft.replaces,
        "running": draft.running,
        "messages": [*map(view_of, draft.messages)],
        "steering": [*map(view_of, draft.steering)],
        "calls": [call.to_json() for call in dialect_of(last).calls(last)],
    }


def view_of(message: Message) -> dict[str, Any]:
    dialect = dialect_of(message)
    images = [f"data:{each.media_type};base64,{each.data}" for each in dialect.images(message)]
    calls = [f"{call.name}({json.dumps(call.arguments)})" for call in dialect.calls(message)]
    return {"role": role_of(message), "text": text_of(message) or " ".join(calls), "images": images}


@app.exception_handler(TranscriptError)
async def refuse(_: Request, error: TranscriptError) -> JSONResponse:
    statuses = {InvalidInput: 422, NotFound: 404, Conflict: 409, TurnAborted: 409}
    status = next((code for kind, code in statuses.items() if isinstance(error, kind)), 503)
    detail = str(error) if status < 500 else "The store is unavailable."
    return JSONResponse({"detail": detail, "retryable": error.retryable}, status)
