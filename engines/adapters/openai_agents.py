"""A `Session` for the OpenAI Agents SDK (the `openai-agents` extra)."""

import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from inspect import isawaitable
from typing import Any, cast

from engines import Context, Host, Turn
from transcript import InvalidInput, Store, needs_extra
from transcript.messages import DIALECTS, links_of, role_of, text_of

with needs_extra("openai-agents"):
    from agents import FunctionTool, Handoff, ItemHelpers, RunConfig, RunState, SessionSettings
    from agents.run import CallModelData, ModelInputData

_DIALECT = DIALECTS["openai-responses"]
_BYPASSED = (
    "The engine chooses each call's input, so the model would see what a handoff's input filter or "
    "a session_input_callback takes out. Filter in call_model_input_filter, which runs after the "
    "engine, or run without session.run_config."
)


@dataclass(slots=True)
class _Run:
    turn: Turn
    input: list[Any]  # none, if it is resumed
    expected: int  # items of input that are stored already, and that the runner has yet to add
    # From a model call until its step is stored. An agent that runs as a tool meanwhile inherits
    # the run's config, and its calls are no part of this conversation.
    in_step: bool
    starting: bool = False  # a runner has read the history, and has added nothing since
    context: Context | None = None  # of its last model call

    async def add(self, items: list[Any]) -> None:
        """Store what is new. A runner that is started again repeats its input or a result."""
        starting, self.starting = self.starting, False
        if starting and not self.expected and self._opens(items):
            self.expected = len(self.input)
        elif self.expected and self._opens(self.input) and not self._opens(items):
            raise InvalidInput("The run's input is not the turn's. Give both the same input.")
        items, self.expected = items[self.expected :], max(0, self.expected - len(items))
        if not items:
            return
        waiting, new = Counter[str](), []
        for number, item in enumerate([*self.turn.messages, *items], -len(self.turn.messages)):
            links = links_of(item)
            repeated = any(waiting.get(id) == 0 for id in links.results)
            if not repeated:
                waiting.update(links.calls)
                waiting.subtract(links.results)
                new += [item] * (number >= 0)
        self.in_step = any(waiting[id] > 0 for item in new for id in links_of(item).calls)
        if new:
            await self.turn.add(new)

    def _opens(self, items: list[Any]) -> bool:
        """The SDK tidies the items that it stores, so only what they say is compared."""
        ours, theirs = (
            [(role_of(item), text_of(item)) for item in some]
            for some in (self.input, items[: len(self.input)])
        )
        return ours == theirs and any(role == "user" for role, _ in ours)


class TranscriptSession:
    """A drop-in for `SQLiteSession`, which hides what it pops or clears instead of deleting it.

    Given a host in place of a store, it also has `turn`, which makes a run one keyed turn.
    """

    def __init__(
        self,
        session_id: str,
        store: Store | Host,
        *,
        session_settings: SessionSettings | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings = session_settings
        self._host = store if isinstance(store, Host) else None
        self._store = store.store if isinstance(store, Host) else store
        self._run: _Run | None = None

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """The live session, summary first, and the turn under way; or its last `limit` items."""
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        limit = None if limit is None or limit < 0 else limit
        if self._run and self._run.input:
            self._run.in_step, self._run.starting = False, True  # a runner reads when it starts
        draft = self._run.turn.messages if self._run and not self._run.expected else []
        # A window keeps groups whole, so it may need to be wider to hold exactly the last `limit`.
        window = await self._store.window(self.session_id, last=limit)
        reach = limit or 0
        while limit and len(window.messages) < limit and not window.complete:
            reach *= 2
            window = await self._store.window(self.session_id, last=reach)
        summary = [_DIALECT.summary_message(window.summary)] if window.summary else []
        items = summary + window.messages + draft
        return items if limit is None else items[max(0, len(items) - limit) :]

    async def add_items(self, items: list[Any]) -> None:
        """Add to the turn under way or, outside one, commit the items as a turn of their own."""
        if self._run:
            await self._run.add(items)
        elif items:
            await self._store.commit_turn(self.session_id, items, advancement_key=uuid.uuid4().hex)

    async def pop_item(self) -> Any:
        """Hide the newest item and return it, or None if there is none."""
        if self._run is not None:
            raise InvalidInput("A turn is under way. Discard it, or pop once it has ended.")
        entry = await self._store.pop(self.session_id)
        return entry and entry.message

    async def clear_session(self) -> None:
        """Start an empty session. The log keeps what came before."""
        await self._store.reset(self.session_id)

    def close(self) -> None:
        """Nothing to free: the store is its opener's to close."""

    def turn(
        self, input: str | list[Any], *, advancement_key: str, **options: Any
    ) -> AbstractAsyncContextManager[Turn]:
        """Run the agent on the same input in this block, unless `turn.done`. See `Host.turn`."""
        items: list[Any] = ItemHelpers.input_to_new_input_list(input)
        if items and _DIALECT.is_final(items[-1]):
            raise InvalidInput(
                "The input ends with a final reply, so the turn would be done before the model "
                "is called. Store that history with add_items, and pass only the new request."
            )

        def begin(host: Host) -> AbstractAsyncContextManager[Turn]:
            key = self.session_id
            return host.turn(
                key, items, advancement_key=advancement_key, dialect=_DIALECT, **options
            )

        return self._within(begin, items)

    @asynccontextmanager
    async def resume(self, state: RunState[Any, Any], **options: Any) -> AsyncIterator[Turn]:
        """Run the agent on this state inside the block, unless `turn.done`. Approve calls first.

        Calls that an earlier attempt has answered lose their approval, so that no tool runs twice.
        """

        def begin(host: Host) -> AbstractAsyncContextManager[Turn]:
            return host.resume(self.session_id, dialect=_DIALECT, **options)

        async with self._within(begin, []) as turn:
            _settle(state, turn.messages)
            yield turn

    def run_config(self, config: RunConfig | None = None) -> RunConfig:
        """`config` with the engine assembling each model call. A filter of your own runs after."""
        config = config or RunConfig()
        own = config.call_model_input_filter
        if config.handoff_input_filter or config.session_input_callback:
            raise InvalidInput(_BYPASSED)

        async def assemble(data: CallModelData[Any]) -> ModelInputData:
            if self._run is None:
                raise InvalidInput("Run the agent inside `async with session.turn(...)`.")
            if self._run.in_step:
                return data.model_data
            if any(isinstance(to, Handoff) and to.input_filter for to in data.agent.handoffs):
                raise InvalidInput(_BYPASSED)
            if self._run.input and self._run.turn.pending_calls:
                raise InvalidInput(
                    "This turn awaits an approval. Run its saved RunState inside "
                    "`session.resume(state)`, or call turn.discard() to begin it again."
                )
            self._run.in_step = True
            tools = [
                _DIALECT.tool(tool.name, tool.description, tool.params_json_schema)
                for tool in data.agent.tools
                if isinstance(tool, FunctionTool)
            ]
            context = self._run.context = await self._run.turn.assemble(
                system_prompt=data.model_data.instructions, tools=tools, engine_tools=False
            )
            prompt, messages = context.instructed()
            return ModelInputData(input=cast(Any, messages), instructions=prompt)

        async def both(data: CallModelData[Any]) -> ModelInputData:
            assembled = await assemble(data)
            if own is None:
                return assembled
            filtered = own(replace(data, model_data=assembled))
            return await filtered if isawaitable(filtered) else filtered

        return replace(config, call_model_input_filter=both)

    def emit(self, text: str) -> None:
        """Show more of a streamed reply to those who watch the turn."""
        if self._run and self._run.context:
            self._run.context.emit(text)

    async def tools(self) -> list[FunctionTool]:
        """The engine's own tools, to give to each agent that uses this session."""
        host = self._host
        if host is None:
            return []

        def function(name: str, description: str, parameters: dict[str, Any]) -> FunctionTool:
            async def invoke(_: object, arguments: str) -> str:
                return await host.use_tool(self.session_id, name, arguments)

            return FunctionTool(name, description, parameters, invoke, strict_json_schema=False)

        return [function(t.name, t.description, t.parameters) for t in await host.tools()]

    @asynccontextmanager
    async def _within(self, begin: Any, input: list[Any]) -> AsyncIterator[Turn]:
        if self._run is not None:
            raise InvalidInput(
                "This session is in a turn. Give each request its own session object."
            )
        if self._host is None:
            raise InvalidInput(
                "A turn needs a host. Pass TranscriptSession(session_id, Host(store))."
            )
        async with begin(self._host) as turn:
            self._run = _Run(turn, input, len(input), in_step=not input)
            try:
                yield turn
                if not turn.done and _DIALECT.is_final(turn.messages[-1]):
                    turn.finish()  # the runner was not started again for a steering message
            finally:
                self._run = None


def _settle(state: RunState[Any, Any], stored: list[Any]) -> None:
    """Reject the calls whose results are stored. The model is sent those, and not the refusal."""
    results: dict[str, str] = {}
    for item in stored:
        for call_id in links_of(item).calls:  # an id may be used again
            results.pop(call_id, None)
        results |= {result.call_id: result.text for result in _DIALECT.results(item)}
    if not results or not (interruptions := state.get_interruptions()):
        return
    reply = state.to_json(context_serializer=lambda _: {})["last_model_response"]
    asked = {call_id for item in reply["output"] for call_id in links_of(item).calls}
    for each in interruptions:
        # A call by an agent that runs as a tool is not stored, but the call of that agent is.
        answered = {each.call_id} if each.call_id in asked else asked
        if answered <= results.keys():
            state.reject(each, rejection_message=results.get(each.call_id or ""))
