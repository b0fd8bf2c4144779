"""Recording model calls, and reading back exactly what each one sent."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Connection

from transcript import validation
from transcript.calls import requests
from transcript.calls.requests import Base, End, Sent, Start
from transcript.db.backend import Backend
from transcript.ids import new_nonce
from transcript.log import time_lookup
from transcript.log.entries import END
from transcript.messages.codec import encode, plain
from transcript.models import Json, ModelCall, ModelRequest, SessionTarget
from transcript.validation import Place

if TYPE_CHECKING:
    from transcript.messages import Usage

_CHAIN = 32  # calls that build on one another, which bounds the cost of reading one back
_REMEMBERED = 1_000  # conversations


class OpenCall(NamedTuple):
    session_key: str
    number: int
    nonce: int
    model: str | None


class _Previous(NamedTuple):
    call: OpenCall
    depth: int
    hashes: list[int]


class Calls:
    """`store.calls`. The host records each call before it is sent, and again when it ends."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._previous: OrderedDict[str, _Previous] = OrderedDict()

    async def request(self, conversation: Place, number: int) -> ModelRequest:
        """Exactly what one call sent, whatever was rewritten or compacted since."""
        key, number = validation.session_key(conversation), validation.number(number, "number", 1)
        return await self._backend.read(requests.request, key, number)

    async def number_at(self, conversation: Place, moment: datetime) -> int:
        """The number of the last call started up to a moment, or 0."""
        key, micros = validation.session_key(conversation), validation.moment(moment, "moment")
        return await self._backend.read(time_lookup.CALLS.count, key, micros)

    async def start(
        self,
        read: SessionTarget,
        messages: Sequence[Sent],
        *,
        advancement_key: str,
        engine: str,
        model: str | None,
        tokens: int,
        budget: int,
        system_prompt: str | None,
        tools: Sequence[Json],
    ) -> OpenCall:
        """Record a request that was made from the log as of `read`, before it is sent."""
        key, nonce, model = read.session_key, new_nonce(), model and validation.label(model)
        hashes = [hash(message.body) for message in messages]
        previous, base = self._previous.pop(key, None), None
        if previous and previous.depth < _CHAIN:
            shared = _shared(previous.hashes, hashes)
            base = Base(previous.call.number, previous.call.nonce, shared) if shared else None
        start = Start(
            read,
            nonce,
            advancement_key,
            validation.label(engine),
            model,
            tokens,
            budget,
            _wrapped(system_prompt),
            _wrapped(tools),
            messages,
        )
        # A stored message is shared with its window, so only the others add to the load.
        size = sum([len(each.body) for each in messages if each.source is None])
        size += len(start.system_prompt or "") + len(start.tools or "")
        number, built_on = await self._backend.write(requests.start, start, base, size=size)
        call = OpenCall(key, number, nonce, model)
        depth = previous.depth + 1 if previous and built_on else 0
        self._previous[key] = _Previous(call, depth, hashes)
        if len(self._previous) > _REMEMBERED:
            self._previous.popitem(last=False)
        return call

    async def end(
        self,
        call: OpenCall,
        *,
        model: str | None = None,
        usage: "Usage | None" = None,
        error: BaseException | None = None,
    ) -> None:
        """Record how a call ended: with its usage, or with an error."""
        await self._backend.write(self.ending(call, model=model, usage=usage, error=error))

    def ending(
        self,
        call: OpenCall,
        *,
        model: str | None = None,
        usage: "Usage | None" = None,
        error: BaseException | None = None,
    ) -> Callable[[Connection], None]:
        """`end` as an operation, which the transaction that stores the reply can run."""
        how = End(
            validation.label(model) if model else call.model,
            usage.input_tokens if usage else None,
            usage.output_tokens if usage else None,
            usage.cache_read_tokens if usage else None,
            usage.cache_write_tokens if usage else None,
            None if error is None else validation.error_text(error),
        )
        return lambda connection: requests.end(
            connection, call.session_key, call.number, call.nonce, how
        )

    async def list(
        self, conversation: Place, *, before: int | None = None, limit: int = 100
    ) -> list[ModelCall]:
        """Calls, newest first, from the one before the number given."""
        return await self._backend.read(
            requests.listing,
            validation.session_key(conversation),
            END if before is None else validation.number(before, "before", 1),
            validation.limit(limit),
        )


def _shared(old: list[int], new: list[int]) -> int:
    """The length of their common beginning, which is usually all of `old`."""
    shortest = min(len(old), len(new))
    if old[:shortest] == new[:shortest]:
        return shortest
    return next(index for index in range(shortest) if old[index] != new[index])


def _wrapped(value: Any) -> str | None:
    return encode(plain({"value": value}))[0] if value else None
