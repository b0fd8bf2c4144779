"""An attempt's model calls. Each is described as what it adds to the conversation's last."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transcript import limits, validation
from transcript.calls.requests import Sent, Text, text_of
from transcript.calls.steps import Ending, Start, Started
from transcript.ids import new_nonce, now
from transcript.log.commit import NewTurn
from transcript.messages import Usage
from transcript.messages.codec import encode, plain
from transcript.models import Json, Quote, SessionTarget, StoredEntry
from transcript.redaction.gate import Gate

_CHAIN = 32  # calls that build on one another, which bounds the cost of reading one back
_REMEMBERED = 1_000  # conversations
_INLINE = limits.MIB  # of new messages; more are described off the event loop


@dataclass(frozen=True, slots=True)
class CallOutcome:
    """How a model call ended: with the provider's own name for the model and usage, or an error."""

    model: str | None = None
    usage: Usage | None = None
    error: BaseException | None = None
    origin: str | None = None


class _Call(NamedTuple):
    number: int
    nonce: int
    model: str | None
    depth: int
    hashes: list[int]


LastCalls = OrderedDict[str, _Call]  # by session key


class Recorder:
    def __init__(self, last_calls: LastCalls, turn: NewTurn, secret: bytes, gate: Gate) -> None:
        self._gate = gate
        self._last_calls, self._turn, self._secret = last_calls, turn, secret
        self._stored: dict[str, Text] = {}  # the settings that this attempt's last call named
        self.open: _Call | None = None

    def sent(
        self,
        window: Sequence[StoredEntry],
        messages: Sequence[str],
        sources: Sequence[int | None],
        system_prompt: str | None,
        tools: Sequence[Json],
        quotes: Sequence[Quote] = (),
    ) -> Sent:
        settings, secret = {}, self._secret
        for name, value in (("system_prompt", system_prompt), ("tools", tools)):
            if value:
                body = self._gate.setting(encode(plain({"value": value}))[0])
                known = self._stored.get(name)
                settings[name] = known if known and known.body == body else text_of(body, secret)
        turn = self._turn
        draft = turn.records, turn.advancement_key
        return Sent(
            messages,
            sources,
            window,
            *draft,
            settings,
            turn.session_key,
            quotes,
            secret,
            self._gate,
        )

    async def start(
        self,
        sent: Sent,
        read: SessionTarget,
        if_current: bool,
        engine: str,
        model: str | None,
        tokens: int,
        budget: int,
        repairs: Sequence[str],
    ) -> tuple[Start, Callable[[Any], None]]:
        """The step's request, and what takes its outcome."""
        key, hashes = self._turn.session_key, [*map(hash, sent.messages)]
        last = self._last_calls.get(key)
        shared = _shared(last.hashes, hashes) if last and last.depth < _CHAIN else 0
        base = last if shared else None
        arguments = base and base.number, shared
        if sent.size(shared) > _INLINE:
            request, texts = await asyncio.to_thread(sent.describe, *arguments)
        else:
            request, texts = sent.describe(*arguments)
        settings = [*sent.settings.values()]

        def whole() -> tuple[str, list[Text]]:
            request, texts = sent.describe()
            return request, texts + settings

        seq, _, nonce = (read.head or "").partition("-")
        start = Start(
            key,
            sent.key,
            self._turn.token or 0,
            new_nonce(),
            read,
            int(seq) if seq else None,
            int(nonce, 16) if seq else None,
            read.session_id,
            if_current,
            validation.label(engine),
            model and validation.label(model),
            tokens,
            budget,
            now(),
            validation.label(" ".join(repairs), 2000) if repairs else None,
            base.number if base else None,
            base.nonce if base else None,
            request,
            texts if base and sent.settings == self._stored else texts + settings,
            whole,
        )

        def keep(found: Started | None) -> None:
            if found is None:
                return
            number, built_on_base = found
            depth = base.depth + 1 if base and built_on_base else 0
            self._last_calls.pop(key, None)
            self.open = self._last_calls[key] = _Call(
                number, start.nonce, start.model, depth, hashes
            )
            self._stored = sent.settings
            if len(self._last_calls) > _REMEMBERED:
                self._last_calls.popitem(last=False)

        return start, keep

    def ending(self, outcome: CallOutcome) -> Ending | None:
        if (call := self.open) is None:
            return None
        usage, error = outcome.usage, outcome.error
        return Ending(
            self._turn.session_key,
            call.number,
            call.nonce,
            now(),
            validation.label(outcome.model) if outcome.model else call.model,
            usage.input_tokens if usage else None,
            usage.output_tokens if usage else None,
            usage.cache_read_tokens if usage else None,
            usage.cache_write_tokens if usage else None,
            usage.cache_write_1h_tokens if usage else None,
            None if error is None else self._gate.error(error),
            outcome.origin and validation.label(outcome.origin),
        )


def _shared(old: list[int], new: list[int]) -> int:
    """The length of their common beginning, which is usually all of `old`."""
    shortest = min(len(old), len(new))
    if old[:shortest] == new[:shortest]:
        return shortest
    return next(index for index in range(shortest) if old[index] != new[index])
