"""OpenClaw's lifecycle calls, each put to a host."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import PositiveInt

from engines.adapters.openclaw.mirror import Accepted, Mirror
from engines.adapters.openclaw.source import Ask, NoTranscript, Resets, Source
from engines.adapters.openclaw.wire import GatewayError, InvalidFrame, checked
from engines.compaction.summarise import Summariser, SummaryRequest
from engines.contract import CitationsMode, ContextMode, EndReason, WireModel
from engines.host.host import Host
from engines.host.settings import Overrides
from transcript import Conflict, Json, Message, NotFound
from transcript.messages import DIALECTS, count_text, role_of, text_of

_DIALECT = DIALECTS["openclaw"]
_TOOL_TOKENS = 500  # the mean of OpenClaw's own tool schemas, which its budget leaves out
_PROMPT_TIME = -1  # marks the prompt, which the engine must see and the gateway sends itself
_REMEMBERED = 10_000  # conversations


class Call(WireModel):
    conversation: str


class SessionCall(Call):
    session_id: str


class TurnCall(SessionCall):
    turn: str | None = None  # the plugin's name for it


class Assemble(TurnCall):
    token_budget: PositiveInt  # at the attempt's first assembly
    spent: int = 0  # by the attempt's steps since then
    resumed: int | None = None  # what the first assembly answered; None if this is the first
    reserve: int = 0
    tool_count: int = 0
    prompt: str = ""
    model: str | None = None
    citations_mode: CitationsMode | None = None


class Commit(Accepted, SessionCall):
    current: bool = False  # the turn has only just run, so its session is the newest


class Compact(SessionCall):
    in_turn: bool = False
    force: bool = False
    context_window: PositiveInt = 128_000
    instructions: str | None = None


class UseTool(Call):
    name: str
    arguments: Json


class Spawn(Call):
    child: str
    mode: ContextMode = "isolated"


class End(Call):
    reason: EndReason


@dataclass(slots=True)
class _Memo:
    """Forgetting it loses nothing: the log says how far it has got."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    resets: dict[str, Resets] = field(default_factory=dict)  # of the newest session
    settings: Overrides | None = None
    turn: str | None = None  # the one under way


def gateway_summariser(ask: Ask) -> Summariser:
    async def summarise(request: SummaryRequest) -> str:
        params = {"systemPrompt": request.system_prompt, "prompt": request.prompt}
        return str(await ask("complete", params | {"maxTokens": request.max_tokens}))

    return summarise


class Bridge:
    """The gateway lends its model only during a call, so each call waits for the work it starts."""

    def __init__(self, host: Host, ask: Ask) -> None:
        self._host, self._ask = host, ask
        self._memos = OrderedDict[str, _Memo]()
        self._methods: dict[str, tuple[type[Call], Callable[[Any, _Memo], Awaitable[Any]]]] = {
            "assemble": (Assemble, self._assemble),
            "commitTurn": (Commit, self._commit_turn),
            "endTurn": (TurnCall, self._end_turn),
            "maintain": (Call, self._maintain),
            "compact": (Compact, self._compact),
            "useTool": (UseTool, self._use_tool),
            "prepareSubagentSpawn": (Spawn, self._spawn),
            "onSubagentEnded": (End, self._end),
        }

    async def handle(self, method: str, params: Json) -> Any:
        if method not in self._methods:
            raise InvalidFrame(f"There is no method {method[:80]!r}. Install the plugin again.")
        kind, run = self._methods[method]
        call = checked(kind, params, f"A call of {method}")
        memo = self._memos[call.conversation] = self._memos.pop(call.conversation, _Memo())
        if len(self._memos) > _REMEMBERED:
            self._memos.popitem(last=False)
        async with memo.lock:
            return await run(call, memo)

    async def _assemble(self, call: Assemble, memo: _Memo) -> Json | None:
        """From the store alone: the gateway's list is altered, and may be our own last answer."""
        mirror, first = self._mirror(call, memo, fenced=True), call.resumed is None
        memo.turn = call.turn
        try:
            if first:
                await mirror.follow()
            rest = await mirror.unstored() if call.resumed != 0 else []
        except NoTranscript:
            return None
        steps = _steps([said.message for said in rest[: call.resumed]])
        prompt = _DIALECT.user_message(call.prompt) | {"timestamp": _PROMPT_TIME}
        draft = steps or ([prompt] if call.prompt.strip() else [])
        room = call.token_budget - min(call.tool_count * _TOOL_TOKENS, call.token_budget // 2)
        if not steps:  # the gateway has deducted the prompt, and so will the host
            room += await asyncio.to_thread(count_text, call.prompt)
        settings = Overrides(
            dialect=_DIALECT,
            context_window=max(room, call.token_budget + call.reserve),
            token_budget=max(1, room - call.spent),
            model=call.model,
            citations_mode=call.citations_mode,
        )
        if first:
            memo.settings = settings
            await self._host.catch_up(call.conversation, **settings)
        context = await self._host.assemble(call.conversation, prompt=draft or None, **settings)
        await self._host.catch_up(call.conversation, **settings)
        return {
            "messages": _without_prompt(context.messages),
            "estimatedTokens": context.estimated_tokens,
            "systemPromptAddition": context.system_prompt,
            "resumed": len(rest[: call.resumed]) if steps else 0,
        }

    async def _commit_turn(self, call: Commit, memo: _Memo) -> Json:
        store, mirror = self._host.store, self._mirror(call, memo)
        if call.current:
            memo.turn = None
        if await store.turn(call.conversation, call.advancement_key):
            return {"status": "duplicate"}
        if call.current or await mirror.is_newest():
            with suppress(NoTranscript):
                await mirror.follow(call)
        stored = await store.turn(call.conversation, call.advancement_key)
        return {"status": "committed" if stored else "duplicate"}

    async def _end_turn(self, call: TurnCall, memo: _Memo) -> None:
        """One that OpenClaw does not commit. A later turn under way has stored it already."""
        if memo.turn not in (None, call.turn):
            return
        current, memo.turn = memo.turn is not None, None
        mirror = self._mirror(call, memo)
        if current or await mirror.is_newest():
            with suppress(NoTranscript):
                await mirror.follow(settled=True)

    async def _maintain(self, call: Call, memo: _Memo) -> None:
        if memo.settings is not None:  # otherwise the next assembly does it, knowing the budget
            await self._host.catch_up(call.conversation, **memo.settings)

    async def _compact(self, call: Compact, memo: _Memo) -> Json:
        if not call.in_turn:
            mirror = self._mirror(call, memo)
            try:
                await mirror.follow(settled=True)
                await mirror.unstored()
            except NoTranscript:
                return {"ok": True, "compacted": False, "reason": "the session is empty"}
        settings = memo.settings or Overrides(dialect=_DIALECT, context_window=call.context_window)
        outcome = await self._host.compact(
            call.conversation, force=call.force, instructions=call.instructions, **settings
        )
        await self._host.catch_up(call.conversation, **settings)
        answer: Json = {"ok": outcome.ok, "compacted": outcome.compacted, "reason": outcome.reason}
        if outcome.compacted:  # with no session id: OpenClaw would move to that session, empty
            answer["result"] = {
                "summary": outcome.summary,
                "tokensBefore": outcome.tokens_before or 0,
                "tokensAfter": outcome.tokens_after,
            }
        return answer

    async def _use_tool(self, call: UseTool, _: _Memo) -> str:
        return await self._host.use_tool(call.conversation, call.name, call.arguments)

    async def _spawn(self, call: Spawn, _: _Memo) -> None:
        known = await self._host.store.conversation(call.conversation)
        with suppress(Conflict):  # a child that is used again
            await self._host.spawn(
                call.conversation, call.child, mode=call.mode if known else "isolated"
            )

    async def _end(self, call: End, memo: _Memo) -> None:
        """OpenClaw tidies its children away by itself, which is no request to delete ours."""
        if memo.turn is None and (session_id := next(iter(memo.resets), None)):
            last = SessionCall(conversation=call.conversation, session_id=session_id)
            with suppress(GatewayError):  # it may be gone
                await self._mirror(last, memo).follow()
        with suppress(NotFound):
            reason = "released" if call.reason == "deleted" else call.reason
            await self._host.end_subagent(call.conversation, reason)

    def _mirror(self, call: SessionCall, memo: _Memo, *, fenced: bool = False) -> Mirror:
        resets = memo.resets.get(call.session_id) or Resets()
        memo.resets = {call.session_id: resets}
        source = Source(self._ask, call.session_id, fenced)
        return Mirror(self._host.store, call.conversation, source, resets)


def _steps(turn: list[Message]) -> list[Message]:
    """What an earlier attempt did and was told. With no step, the request is the prompt again."""
    steps = [each for each in turn if each.get("stopReason") != "error"]
    return steps[1:] if all(role_of(each) == "user" for each in steps) else steps


def _without_prompt(messages: list[Message]) -> list[Message]:
    """Recalled passages follow the prompt, and so end up just before the gateway's copy of it."""
    for index, message in enumerate(messages):
        if message.get("timestamp") == _PROMPT_TIME:
            texts = [text_of(each) for each in messages[index + 1 :]]
            turned = [text.replace("the request above", "the request below", 1) for text in texts]
            return messages[:index] + list(map(_DIALECT.user_message, turned))
    return messages
