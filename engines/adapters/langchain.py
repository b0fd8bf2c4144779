"""Middleware for LangChain's `create_agent` (the `langchain` extra)."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from itertools import dropwhile, takewhile
from queue import SimpleQueue
from typing import Annotated, Any, NamedTuple, NotRequired
from uuid import uuid4

from engines import Context, Host, Overrides, Turn
from engines.adapters.blocking import Blocking
from engines.adapters.holding import Held, Holder
from transcript import InvalidInput, InvalidMessage, Message, NotFound, needs_extra, validation
from transcript.messages import DIALECTS, dialect_of, plain, read_reply, role_of, text_of, tool_name

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
    from langchain.agents.middleware.types import (
        ExtendedModelResponse,
        PrivateStateAttr,
        ToolCallRequest,
    )
    from langchain.agents.structured_output import (
        OutputToolBinding,
        ProviderStrategyBinding,
        ToolStrategy,
    )
    from langchain.tools import ToolRuntime
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.messages import (
        AIMessage,
        BaseMessage,
        HumanMessage,
        RemoveMessage,
        SystemMessage,
        ToolMessage,
        messages_from_dict,
    )
    from langchain_core.outputs import ChatGenerationChunk
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.config import get_config
    from langgraph.constants import TAG_NOSTREAM
    from langgraph.graph.message import REMOVE_ALL_MESSAGES
    from langgraph.types import Command

_DIALECT = DIALECTS["langchain"]
_SAY_WHY = ("openai", "anthropic")  # the providers whose streams end with a reason

Handler = Callable[[Any], Awaitable[Any]]
Hook = Callable[[Host, Handler], Coroutine[Any, Any, Any]]


class _State(AgentState[Any]):
    # The id of each message of the run's input, and a checksum of its text.
    transcript_input: NotRequired[Annotated[dict[str, int], PrivateStateAttr]]
    # Whether the store has taken over from the messages that preceded the first input.
    transcript_adopted: NotRequired[Annotated[bool, PrivateStateAttr]]


class _Name(NamedTuple):
    conversation: str
    key: str
    checksums: tuple[int, ...]  # so that only a true retry shares an attempt


class Transcripts(AgentMiddleware[_State, Any, Any]):
    """Each run is one turn of the conversation `thread_id`, under the id of the user's message.

    `invoke` and `stream` need a `Blocking`. A repeated run goes on from its last stored step, and
    one that had finished gives its stored answer. The agent's state holds only the run's own turn.
    The turn's lease is freed when a model or a tool raises, or after `grace` seconds elsewhere.
    """

    state_schema = _State

    def __init__(self, host: Host | Blocking, *, grace: float = 2) -> None:
        if not isinstance(host, Host | Blocking):
            raise InvalidInput(f"host is {type(host).__name__}. Pass a Host, or a Blocking.")
        self._host, self._holder = host, Holder(validation.seconds(grace, "grace"))

    def may_have_run(self, runtime: ToolRuntime[Any, Any]) -> bool:
        """In a tool: whether an earlier attempt died or failed while this call was pending."""
        held = self._holder.held.get(_name(runtime.state))
        return held is not None and runtime.tool_call_id in held.in_doubt

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        """Find the input, and take the last run's turn out of the state.

        A checkpointer puts a message that is sent again in its old place. So only a state that
        holds one turn can tell a late retry from a retry of the last request.
        """
        known = state.get("transcript_input", {})
        system = {m.text: m for m in state["messages"] if isinstance(m, SystemMessage)}
        said = [m for m in state["messages"] if not isinstance(m, SystemMessage)]
        last = [*takewhile(lambda m: isinstance(m, HumanMessage), reversed(said))][::-1]
        opening = [m for m in last if m.id not in known] or [m for m in said if m.id in known]
        if not opening:
            raise InvalidInput("The input does not end in a user's message. Pass the new one last.")
        update = {"transcript_input": {m.id: zlib.crc32(ascii(m.text).encode()) for m in opening}}
        if not known.keys() & {m.id for m in said}:
            return update
        history = [] if state.get("transcript_adopted") else _divided(state)[0]
        kept = [RemoveMessage(REMOVE_ALL_MESSAGES), *system.values(), *history, *opening]
        return {**update, "messages": kept}

    async def abefore_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        return self.before_agent(state, runtime)

    # The other hooks are each written once, as a coroutine on the host's event loop.

    def wrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return self._wait(partial(self._model, request), handler)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Any) -> Any:
        return await self._await(partial(self._model, request), handler)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        return self._wait(partial(self._tool, request), handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Any) -> Any:
        return await self._await(partial(self._tool, request), handler)

    def after_agent(self, state: _State, runtime: Any) -> Any:
        return self._wait(partial(self._end, state))

    async def aafter_agent(self, state: _State, runtime: Any) -> Any:
        return await self._await(partial(self._end, state))

    def _wait(self, hook: Hook, handler: Any = None) -> Any:
        """The model or the tool runs in this thread, as it would without us."""
        if isinstance(self._host, Host):
            raise InvalidInput(
                "A Host serves only ainvoke and astream. For synchronous code, pass "
                "Transcripts(Blocking(location)), from engines.adapters.blocking."
            )
        asked: SimpleQueue[tuple[Any, Future[Any]] | None] = SimpleQueue()

        async def relay(request: Any) -> Any:
            asked.put((request, answer := Future[Any]()))
            outcome = await asyncio.wrap_future(answer)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        result = self._host.submit(lambda host: hook(host, relay))
        result.add_done_callback(lambda _: asked.put(None))
        try:
            for request, answer in iter(asked.get, None):
                if answer.set_running_or_notify_cancel():
                    try:
                        answer.set_result(handler(request))
                    except Exception as error:
                        answer.set_result(error)  # no asyncio future takes a StopIteration
            return result.result()
        finally:
            result.cancel()  # if this thread was interrupted

    async def _await(self, hook: Hook, handler: Any = None) -> Any:
        if isinstance(self._host, Host):
            return await hook(self._host, handler)
        loop = asyncio.get_running_loop()

        def relay(request: Any) -> Awaitable[Any]:
            return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(handler(request), loop))

        return await asyncio.wrap_future(self._host.submit(lambda host: hook(host, relay)))

    async def _model(self, request: ModelRequest[Any], host: Host, handler: Handler) -> Any:
        """Give the agent the steps that it lacks, calling the model if the turn needs another."""
        state: Any = request.state
        name, structured = _name(state), None

        async def ask(context: Context) -> Any:
            nonlocal structured
            callbacks: Any = get_config()["callbacks"]
            callbacks.add_handler(emitter := _Emitter(context))
            try:
                response = await handler(_assembled(request, context, held))
            finally:
                callbacks.remove_handler(emitter)
            if emitter.is_finish_due and not read_reply(response.result).stop_reason:
                raise InvalidMessage("The reply's stream broke off. Send the request again.")
            structured = response.structured_response
            return response.result

        history, steps = _divided(state)
        opening = [m for m in steps if m.id in state["transcript_input"]]
        if adopts := history and not state.get("transcript_adopted"):
            found = await host.store.conversation(name.conversation)
            if not (found and found.entries):
                await host.store.commit_turn(name.conversation, history, advancement_key="history")
        block = host.turn(
            name.conversation, opening, advancement_key=name.key, **_named(request.tools)
        )
        async with self._holder.hold(host.store, name, block, None) as held:
            turn = held.turn
            await _store_new(host, turn, steps)
            seen, reached = {m.id for m in steps}, len(turn.messages)
            unseen = [m for m in _replies(turn) if m.id not in seen]
            if (structured := _structured(request, unseen)) is None and turn.done:
                while unseen and isinstance(unseen[-1], ToolMessage):
                    unseen.pop()  # only the node that runs tools can end a run on one
            if not (unseen and (structured is not None or turn.done or turn.pending_calls)):
                held.in_doubt = set()
                _configure(held, request)
                await turn.call_model(ask)
                # The agent would end on a steered reply, and run the calls of a broken one.
                while not (turn.done or turn.pending_calls or role_of(turn.messages[-1]) == "tool"):
                    await turn.call_model(ask)
                unseen += _replies(turn, reached)
        adopted: Any = Command(update={"transcript_adopted": True}) if adopts else None
        return ExtendedModelResponse(ModelResponse(unseen, structured), adopted)

    async def _tool(self, request: ToolCallRequest, host: Host, handler: Handler) -> Any:
        """Run a call and store its result, unless that is stored already."""
        call_id, (_, steps) = request.tool_call["id"], _divided(request.state)
        async with self._resumed(host, request.state, call_id, request.runtime.tools) as held:
            turn = held.turn
            async with held.locks[None]:
                await _store_new(host, turn, steps)
            asked = next(m.id for m in reversed(steps) if isinstance(m, AIMessage))
            if stored := _result(call_id, dropwhile(lambda m: m.id != asked, _replies(turn))):
                return stored
            call = next((each for each in turn.pending_calls if each.id == call_id), None)
            if call is None and request.tool:  # otherwise the engine's, and the host answers it
                async with turn.interruptible():  # which raises if the turn was stopped
                    await asyncio.sleep(0)
                raise InvalidInput(
                    f"The stored reply has no call {call_id!r} to run. Middleware that adds "
                    "calls must do so in wrap_model_call, and be listed after Transcripts."
                )
            outcome = await handler(request)
            if call and (result := _result(call_id, _messages_in(outcome))):
                result.id = result.id or str(uuid4())
                await turn.add_result(call, result)
            return outcome

    async def _end(self, state: _State, host: Host, _: Handler) -> None:
        if "transcript_input" not in state:
            return
        with suppress(NotFound):  # another middleware ended the run before its first model call
            async with self._resumed(host, state, None) as held:
                await _store_new(host, held.turn, _divided(state)[1])
                held.turn.finish()
                await self._holder.leave(_name(state), held)

    def _resumed(
        self, host: Host, state: Any, step: str | None, tools: Any = ()
    ) -> AbstractAsyncContextManager[Held]:
        name = _name(state)
        block = host.resume(name.conversation, advancement_key=name.key, **_named(tools))
        return self._holder.hold(host.store, name, block, step)


class _Emitter(BaseCallbackHandler):
    """Shows a streamed reply to those who watch the turn."""

    run_inline = raise_error = True  # so that a stop ends a stream in a thread too

    def __init__(self, context: Context) -> None:
        self._context = context
        self.is_finish_due = False  # LangChain takes a stream that ends early for a whole reply

    def on_llm_new_token(
        self, token: Any, *, chunk: Any = None, tags: Any = None, **_: Any
    ) -> None:
        if not isinstance(chunk, ChatGenerationChunk):
            return
        self.is_finish_due |= chunk.message.response_metadata.get("model_provider") in _SAY_WHY
        if TAG_NOSTREAM not in (tags or ()):
            self._context.emit(chunk.text)


def _name(state: Any) -> _Name:
    conversation = get_config().get("configurable", {}).get("thread_id")
    if conversation is None:
        raise InvalidInput('Name the conversation: pass {"configurable": {"thread_id": ...}}.')
    if not (opening := state.get("transcript_input")):
        raise InvalidInput("This run began without Transcripts. Finish it so, or send a message.")
    return _Name(str(conversation), [*opening][-1], tuple(opening.values()))


def _divided(state: Any) -> tuple[list[BaseMessage], list[BaseMessage]]:
    """The messages before the input, and those from it on. System messages are not stored."""
    said = [m for m in state["messages"] if not isinstance(m, SystemMessage)]
    history = [*takewhile(lambda m: m.id not in state["transcript_input"], said)]
    if len(history) == len(said):
        raise InvalidInput(
            "Another middleware has taken the user's message out of the state. The engine "
            "shortens the context, so remove middleware that trims or summarises it."
        )
    return history, said[len(history) :]


async def _store_new(host: Host, turn: Turn, steps: list[BaseMessage]) -> None:
    """Store what other middleware has put in the state, such as a reviewer's refusal of a call."""
    if turn.result is not None:
        return
    stored = dict(_identified(turn))
    opening = [*takewhile(lambda m: isinstance(m, HumanMessage), steps)]
    for step in steps[min(len(opening), len(stored)) :]:  # a retry's may have new ids
        if not isinstance(step, ToolMessage):
            if step.id not in stored:
                await turn.add(step)
        elif step.id not in stored:
            if call := next((c for c in turn.pending_calls if c.id == step.tool_call_id), None):
                await turn.add_result(call, step)
        elif step.content != stored[step.id].get("content"):
            edited = host.store.redacted(plain(step, "result"))
            if text_of(edited) != text_of(stored[step.id]):
                await turn.discard()  # or the model would be sent what the edit was to hide
                raise InvalidInput(
                    "A tool's result was changed after it was stored, so the turn is discarded. "
                    "List Transcripts before the middleware that changes results."
                )


def _identified(turn: Turn) -> list[tuple[str | None, Message]]:
    """The turn's messages, with the ids that they have in the agent's state."""
    key = turn.advancement_key
    return [(m.get("id") or f"{key}/{n}", m) for n, m in enumerate(turn.messages)]


def _replies(turn: Turn, start: int = 0) -> list[BaseMessage]:
    """The stored replies and results. Steering stays out of the state, or it would seem input."""
    steps = [(id, m) for id, m in _identified(turn)[start:] if role_of(m) in ("assistant", "tool")]
    ours = [(id, [m] if dialect_of(m) is _DIALECT else _DIALECT.portable(m)) for id, m in steps]
    return _load([m | {"id": id} for id, some in ours for m in some])


def _load(messages: list[Message]) -> list[Any]:
    return messages_from_dict([{"type": m["type"], "data": m} for m in messages])


def _result(call_id: str | None, messages: Iterable[Any]) -> ToolMessage | None:
    results = (m for m in messages if isinstance(m, ToolMessage))
    return next((m for m in results if m.tool_call_id == call_id), None)


def _messages_in(outcome: Any) -> list[Any]:
    """A tool gives a message, a `Command` that adds some, or a list of those."""
    if isinstance(outcome, list):
        return [message for each in outcome for message in _messages_in(each)]
    update = getattr(outcome, "update", None)
    return _messages_in(update.get("messages")) if isinstance(update, dict) else [outcome]


def _named(tools: Iterable[Any]) -> Overrides:
    """Before any model call, the host needs only to know which tools are not the engine's."""
    return Overrides(dialect=_DIALECT, tools=[{"name": name} for name in _names(tools)])


def _names(tools: Iterable[Any]) -> list[str]:
    return [tool_name(tool) if isinstance(tool, dict) else tool.name for tool in tools]


def _configure(held: Held, request: ModelRequest[Any]) -> None:
    settings, blocks = Overrides(), list[Any]()
    if held.memo.get("tools") != request.tools:  # describing them costs more than a step does
        tools = held.memo["tools"] = [*request.tools]
        settings["tools"] = [t if isinstance(t, dict) else convert_to_openai_tool(t) for t in tools]
    for each in request.system_message, *request.messages:
        if isinstance(each, SystemMessage):
            blocks += each.content if isinstance(each.content, list) else [each.content]
    if blocks:
        settings["system_prompt"] = blocks
    name = getattr(request.model, "model_name", None) or getattr(request.model, "model", None)
    if isinstance(name, str):
        settings["model"] = name
    held.turn.configure(**settings)


def _assembled(request: ModelRequest[Any], context: Context, held: Held) -> Any:
    """The host adds the engine's tools, and answers their calls itself."""
    (prompt, messages), blocks = context.instructed(), context.system_blocks
    marked = prompt == context.system_prompt and any("cache_control" in each for each in blocks)
    given = _names(request.tools)
    # Making LangChain's objects is the dearest part of a long request, and most stay the same.
    before, loaded = held.memo.get("sent", ([], []))
    loaded = loaded if messages[: len(before)] == before else []
    held.memo["sent"] = messages, (loaded := loaded + _load(messages[len(loaded) :]))
    return request.override(
        system_message=SystemMessage([*blocks] if marked else prompt) if prompt else None,
        messages=[*loaded],
        tools=[*request.tools, *(t for t in context.tools if tool_name(t) not in given)],
    )


def _structured(request: ModelRequest[Any], steps: list[BaseMessage]) -> Any:
    """The structured response in stored steps, parsed as the agent parses a new one."""
    reply = next((m for m in reversed(steps) if isinstance(m, AIMessage)), None)
    if reply is None or request.response_format is None:
        return None
    schema: Any = getattr(request.response_format, "schema", request.response_format)
    specs = {spec.name: spec for spec in ToolStrategy(schema).schema_specs}
    calls = [call for call in reply.tool_calls if call["name"] in specs]
    with suppress(ValueError):  # the agent has refused it, and the turn went on
        if len(calls) == 1:
            return OutputToolBinding.from_schema_spec(specs[calls[0]["name"]]).parse(
                calls[0]["args"]
            )
        if not reply.tool_calls and not isinstance(request.response_format, ToolStrategy):
            return ProviderStrategyBinding.from_schema_spec(specs.popitem()[1]).parse(reply)
    return None
