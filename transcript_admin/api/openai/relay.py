"""One response for the client, made of one or more from upstream.

The engine's own calls take further model calls, which the client is not shown. So the events get
one beginning and one end, and are numbered again.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import aclosing
from itertools import count
from typing import Any

from engines import Context
from transcript import Json, Message
from transcript_admin.api.errors import UpstreamError
from transcript_admin.api.openai.mending import ENDS
from transcript_admin.api.openai.upstream import Upstream
from transcript_admin.api.wire import Events

_ADDED = "response.output_item.added"


class Relay:
    """A model function. `options` go upstream, and `own` are the fields that the client is told."""

    def __init__(
        self,
        upstream: Upstream,
        options: Json,
        own: Json,
        engine_tools: Collection[str],
        events: Events | None,
    ) -> None:
        self._upstream, self._options, self._own, self._events = upstream, options, own, events
        self._engine_tools = engine_tools
        self._numbers = count()
        self._opened = False
        self._shown = 0  # items, whether or not their reply was kept
        self._output: list[Message] = []
        self._usage: Json | None = None
        self._last: Json = {"created_at": int(time.time()), "status": "completed"}

    async def __call__(self, context: Context) -> Json:
        if self._shown > len(self._output):
            raise UpstreamError("The reply failed after a part of it was sent. Ask again.")
        request = self._options | context.request()
        if self._events is None:
            self._last = await self._upstream.whole(request)
        else:
            self._last = await self._stream(request, context)
        return self._last

    def keep(self) -> bool:
        """The last reply is stored. Returns whether the model has yet to see an engine's answer."""
        made = self._last["output"]
        self._output += [item for item in made if not self.is_hidden(item)]
        self._usage = _sum(self._usage, self._last.get("usage"))
        return self._last.get("status") != "incomplete" and any(map(self.is_hidden, made))

    def is_hidden(self, item: Message) -> bool:
        return item.get("type") == "function_call" and item.get("name") in self._engine_tools

    async def repeat(self, output: list[Message]) -> None:
        """Give a stored reply again. Nothing was spent on it."""
        self._output = output
        if any(item.get("status") == "incomplete" for item in output):
            self._last["status"] = "incomplete"
        for index, item in enumerate(output if self._events else ()):
            for event in _events_of(item):
                await self._send(event | {"output_index": index})

    async def end(self) -> Json:
        """Only once the turn is on disk, since the client takes this as its acknowledgement."""
        response = self._response(output=self._output, usage=self._usage)
        status = "incomplete" if response.get("status") == "incomplete" else "completed"
        if self._events:
            await self._send({"type": f"response.{status}", "response": response})
        return response

    async def _stream(self, request: Json, context: Context) -> Json:
        places: dict[int, int] = {}  # of the items that are shown, by upstream's index
        response: Json | None = None
        async with aclosing(self._upstream.events(request)) as events:
            async for event in events:
                if event["type"] in ENDS:
                    response = event["response"]
                    continue  # to the end of the stream, or its connection could not be used again
                if event["type"] == "response.output_text.delta":
                    context.emit(event["delta"])
                elif event["type"] == _ADDED and not self.is_hidden(event["item"]):
                    places[event["output_index"]] = self._shown
                    self._shown += 1
                if (at := places.get(event["output_index"])) is not None:
                    await self._send(event | {"output_index": at})
        if response is None:
            raise UpstreamError("The model's server ended its stream early. Ask again.")
        return response

    async def _send(self, event: Json) -> None:
        """Nothing goes before the first item, so until then a refusal can be recovered from."""
        assert self._events is not None
        if not self._opened:
            self._opened = True
            begun = self._response(status="in_progress", output=[], usage=None)
            for kind in ("response.created", "response.in_progress"):
                await self._send({"type": kind, "response": begun})
        name = " ".join(str(event["type"]).split())
        await self._events.send(name, event | {"sequence_number": next(self._numbers)})

    def _response(self, **fields: Any) -> Json:
        echoed = {"parallel_tool_calls": True, "tool_choice": "auto", **self._options}
        del echoed["include"]
        return echoed | self._last | self._own | fields


def _sum(these: Any, those: Any) -> Any:
    if isinstance(these, dict) and isinstance(those, dict):
        return {name: _sum(these.get(name), those.get(name)) for name in these | those}
    return these + those if type(these) is type(those) is int else these if those is None else those


def _events_of(item: Message) -> Iterator[Json]:
    """An item as a stream would have brought it, for clients that read only the deltas."""
    about, parts = {"item_id": item.get("id")}, item.get("content")
    if item.get("type") == "function_call":
        yield {"type": _ADDED, "item": item | {"arguments": ""}}
        arguments = item.get("arguments")
        yield {"type": "response.function_call_arguments.delta", "delta": arguments, **about}
        yield {"type": "response.function_call_arguments.done", "arguments": arguments, **about}
    elif item.get("type") == "message" and isinstance(parts, list):
        yield {"type": _ADDED, "item": item | {"content": []}}
        for index, part in enumerate(parts):
            at, text = about | {"content_index": index}, part.get("text")
            empty = part if text is None else part | {"text": ""}
            yield {"type": "response.content_part.added", "part": empty, **at}
            if text is not None:
                yield {"type": "response.output_text.delta", "delta": text, "logprobs": [], **at}
                yield {"type": "response.output_text.done", "text": text, "logprobs": [], **at}
            yield {"type": "response.content_part.done", "part": part, **at}
    else:
        yield {"type": _ADDED, "item": item}
    yield {"type": "response.output_item.done", "item": item}
