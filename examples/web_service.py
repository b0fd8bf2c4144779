"""A chat service of which any number of replicas can share one PostgreSQL.

    TRANSCRIPT_DB=postgresql://... uvicorn examples.web_service:app
    curl -N localhost:8000/chats/7/messages -H 'Idempotency-Key: a1' --json '{"text": "refund"}'
    curl -N localhost:8000/chats/7/approval -H 'Idempotency-Key: a1' --json '{"call_0": true}'

A real service would check that the caller owns the chat.
"""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

from engines import Context, Host, Turn
from engines.testing import tool_call
from transcript import Conflict, InvalidInput, Message, NotFound, Store, TranscriptError
from transcript.messages import text_of

Event = dict[str, Any]
Key = Annotated[str, Header(alias="Idempotency-Key")]


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Host]]:
    async with Store.open(os.environ["TRANSCRIPT_DB"]) as store, Host(store) as host:
        yield {"host": host}


app = FastAPI(lifespan=lifespan)


async def model(context: Context) -> AsyncIterator[str | Message]:
    """Stands in for a provider's stream: pieces of text, then the whole reply."""
    said = text_of(context.messages[-1])
    if said == "refund":
        yield tool_call("refund", {"amount": 20})
        return
    for word in said.split():
        await asyncio.sleep(0.05)
        yield f"{word} "
    yield {"role": "assistant", "content": f"You said: {said}"}


async def events(
    begin: AbstractAsyncContextManager[Turn], approved: dict[str, bool]
) -> AsyncGenerator[Event]:
    async with begin as turn:
        yield {"started": turn.advancement_key}
        for call in turn.pending_calls:
            if call.id in approved:  # by id, or a retry could approve the model's next call
                await turn.add_result(call, "refunded" if approved[call.id] else "refused")
        while not turn.done and not turn.pending_calls:
            async for piece in model(await turn.assemble()):
                if isinstance(piece, str):
                    yield {"delta": piece}
                else:
                    await turn.add(piece)
    # Only now is the turn in the log, or its draft free for whichever replica gets the approval.
    if turn.result is None:
        yield {"needs_approval": [call.to_json() for call in turn.pending_calls]}
    else:
        yield {"status": turn.result.status, "reply": text_of(turn.messages[-1])}


class Stream(StreamingResponse):
    """Closes its source when the client goes, which frees the turn's lease at once."""

    def __init__(self, first: Event, rest: AsyncGenerator[Event]) -> None:
        async def lines() -> AsyncIterator[str]:
            yield json.dumps(first) + "\n"
            async for event in rest:
                yield json.dumps(event) + "\n"

        super().__init__(lines(), media_type="application/x-ndjson")
        self.source = rest

    async def __call__(self, *arguments: Any) -> None:
        async with aclosing(self.source):
            await super().__call__(*arguments)


async def stream(begin: AbstractAsyncContextManager[Turn], approved: dict[str, bool]) -> Stream:
    source = events(begin, approved)
    return Stream(await anext(source), source)  # so that a refusal is a status, not a broken stream


@app.post("/chats/{chat}/messages")
async def send(
    request: Request, chat: str, key: Key, text: Annotated[str, Body(embed=True)]
) -> Stream:
    return await stream(request.state.host.turn(chat, text, advancement_key=key), {})


@app.post("/chats/{chat}/approval")
async def approve(request: Request, chat: str, key: Key, approved: dict[str, bool]) -> Stream:
    return await stream(request.state.host.resume(chat, advancement_key=key), approved)


@app.exception_handler(TranscriptError)
async def refuse(_: Request, error: TranscriptError) -> JSONResponse:
    statuses = {InvalidInput: 422, NotFound: 404, Conflict: 409}
    status = next((code for kind, code in statuses.items() if isinstance(error, kind)), 503)
    detail = str(error) if status < 500 else "The store is unavailable."
    return JSONResponse({"detail": detail, "retryable": error.retryable}, status)
