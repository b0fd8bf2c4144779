"""A capability for pydantic-ai agents (the `pydantic-ai` extra)."""

import json
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from engines import Context, Host, Turn
from transcript import InvalidInput, Message, needs_extra
from transcript.messages import (
    CUT_OFF,
    DIALECTS,
    dialect_of,
    read_reply,
    role_of,
    text_of,
    valid_text,
)

with needs_extra("pydantic-ai"):
    from pydantic_ai import FunctionToolset, ModelRetry, RetryModelRequest, RunContext, Tool
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import OutputRetriesExceeded
    from pydantic_ai.messages import (
        InstructionPart,
        ModelMessage,
        ModelMessagesTypeAdapter,
        ModelRequest,
        ModelResponse,
        RetryFeedbackPart,
        RetryInfo,
        SystemPromptPart,
        ToolCallPart,
        ToolReturnPart,
        UserPromptPart,
    )
    from pydantic_ai.models import ModelRequestContext

_DIALECT = DIALECTS["pydantic-ai"]


@dataclass(slots=True)
class _Run:
    stack: AsyncExitStack
    turn: Turn | None = None
    context: Context | None = None  # of its last model call
    steering: Sequence[UserPromptPart] = ()  # given to the agent too, so that it asks again
    cut_short: bool = False  # its last reply, which is therefore not stored
    broken: bool = False  # that reply stopped short, so its calls must not run


@dataclass
class Transcripts(AbstractCapability[Any]):
    """Each run is one turn of the conversation `conversation_id`, under the key `run_id`.

    Pass no `message_history`: the engine assembles each request. A run that is repeated goes on
    from its last stored step, and one that had finished gives its stored answer. One that is
    stopped, or repeats a turn that was aborted, raises `TurnAborted`.
    """

    host: Host
    _runs: dict[tuple[str, str], _Run] = field(default_factory=dict, repr=False)

    def may_have_run(self, ctx: RunContext[Any]) -> bool:
        """In a tool: whether an earlier attempt died or failed while this call was pending."""
        turn = self._runs[_names(ctx)].turn
        pending = turn.pending_calls if turn else []
        return any(call.may_have_run for call in pending if call.id == ctx.tool_call_id)

    def emit(self, ctx: RunContext[Any], text: str) -> None:
        """In an `event_stream_handler`: show more of the reply to those who watch the turn."""
        if context := self._runs[_names(ctx)].context:
            context.emit(text)

    def get_toolset(self) -> Any:
        async def tools(ctx: RunContext[Any]) -> FunctionToolset[Any]:
            async def use(name: str, /, **arguments: Any) -> str:
                return await self.host.use_tool(_names(ctx)[0], name, arguments)

            return FunctionToolset(
                [
                    Tool.from_schema(
                        partial(use, each.name), each.name, each.description, each.parameters
                    )
                    for each in await self.host.tools()
                ]
            )

        return tools

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        async with AsyncExitStack() as stack:
            run = _Run(stack)
            if self._runs.setdefault(_names(ctx), run) is not run:
                raise InvalidInput(
                    f"Run {ctx.run_id!r} is under way here. Retry once it has ended."
                )
            stack.callback(self._runs.pop, _names(ctx))
            try:
                result = await handler()
            except OutputRetriesExceeded as error:
                if run.turn is not None and run.turn.done and run.turn.result is None:
                    await run.turn.add(_refusal(error))
                raise
            if run.turn is not None and run.turn.result is None and not run.cut_short:
                await _finish(run.turn, result.all_messages()[-1])
            return result

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        run, request = self._runs[_names(ctx)], _without_system(request_context.messages[-1])
        if run.turn is None:
            conversation, key = _names(ctx)
            earlier = any(isinstance(each, ModelResponse) for each in request_context.messages)
            if earlier and not await self._has_history(conversation):
                raise InvalidInput(
                    f"The model would not see this message_history, since {conversation!r} is "
                    "empty. First store json.loads(result.all_messages_json()) with commit_turn."
                )
            opening = read_reply(request).messages
            begin = self.host.turn(conversation, opening, advancement_key=key, dialect=_DIALECT)
            run.turn = await run.stack.enter_async_context(begin)
            ours = [each for each in run.turn.messages if dialect_of(each) is _DIALECT]
            stored, replied = _load(ours), role_of(run.turn.messages[-1]) == "assistant"
            answered = run.turn.done or (replied and not _DIALECT.is_final(ours[-1]))
            if answered and (
                replies := [each for each in stored if isinstance(each, ModelResponse)]
            ):
                run.broken = read_reply(replies[-1]).broken is not None
                return replies[-1]
        else:
            parts: Any = [part for part in request.parts if part not in run.steering]
            if parts:
                await run.turn.add(replace(request, parts=parts))
        async with run.turn.interruptible():
            response: ModelResponse = await handler(request_context)
        # The agent runs the calls of a stream that merely lacked its last event.
        acted_on = response.state == "incomplete" and response.tool_calls
        run.cut_short = response.state != "complete" and not acted_on
        run.broken = read_reply(response).broken is not None
        if not run.cut_short:
            await run.turn.add(response)
            if not run.turn.done and not response.tool_calls:
                draft = await self.host.store.drafts.get(run.turn.session_key)
                run.steering = [UserPromptPart(text_of(m)) for m in draft.steering] if draft else []
                ctx.enqueue(*run.steering)
        return response

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        """Approved tools run before their turn begins, so a repeat looks for their results."""
        if self._runs[_names(ctx)].broken:  # the arguments may be valid and yet lack a field
            raise ModelRetry(CUT_OFF)
        if self._runs[_names(ctx)].turn is None:
            for part in await self._opening(*_names(ctx)):
                if isinstance(part, ToolReturnPart) and part.tool_call_id == call.tool_call_id:
                    return part.content
        return await handler(args)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        parameters = request_context.model_request_parameters
        parts = [part for message in request_context.messages for part in message.parts]
        system = [part.content for part in parts if isinstance(part, SystemPromptPart)]
        system += [part.content for part in parameters.instruction_parts or ()]
        tools = [
            _DIALECT.tool(tool.name, tool.description or "", tool.parameters_json_schema)
            for tool in (*parameters.function_tools, *parameters.output_tools)
        ]
        context = await self._turn(ctx).assemble(
            system_prompt="\n\n".join(system) or None,
            tools=tools,
            model=request_context.model.model_name,
        )
        self._runs[_names(ctx)].context = context
        prompt, messages = context.instructed()
        instructions = [InstructionPart(prompt)] if prompt else []
        return replace(
            request_context,
            messages=_load(messages),
            model_request_parameters=replace(parameters, instruction_parts=instructions),
        )

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        if await self._turn(ctx).recover(error):
            raise RetryModelRequest from error
        raise error

    async def _has_history(self, conversation: str) -> bool:
        found = await self.host.store.conversation(conversation)
        return found is not None and found.entries > 0

    async def _opening(self, conversation: str, key: str) -> Sequence[object]:
        """The parts of the request that an earlier attempt at this run stored first."""
        draft = await self.host.store.drafts.get(conversation)
        ours = draft if draft and draft.advancement_key == key else None
        stored = ours or await self.host.store.turn(conversation, key)
        return _load(stored.messages[:1])[0].parts if stored else ()

    def _turn(self, ctx: RunContext[Any]) -> Turn:
        turn = self._runs[_names(ctx)].turn
        assert turn is not None  # `wrap_model_request` encloses every hook that asks
        return turn


async def _finish(turn: Turn, last: ModelMessage) -> None:
    """An output tool's result ends the run. A streamed run makes it where no hook can see it."""
    if isinstance(last, ModelRequest):
        await turn.add(last)
    else:
        outputs = {part.tool_call_id for part in last.tool_calls if part.tool_kind == "output"}
        for call in turn.pending_calls:
            if call.id in outputs:
                await turn.add_result(call, "Final result processed.")
    turn.finish()


def _refusal(error: OutputRetriesExceeded) -> ModelRequest:
    """A reply that was refused must not end the turn, or no retry could ask for another."""
    reason = str(error.__cause__ or error)
    return ModelRequest([RetryFeedbackPart(reason, retry=RetryInfo("model_retry"))])


def _names(ctx: RunContext[Any]) -> tuple[str, str]:
    assert ctx.conversation_id is not None and ctx.run_id is not None
    return ctx.conversation_id, ctx.run_id


def _without_system(message: ModelMessage) -> ModelMessage:
    """The agent repeats its system prompt in every run, so it is sent as one but not stored."""
    if isinstance(message, ModelResponse):
        return message
    parts = [part for part in message.parts if not isinstance(part, SystemPromptPart)]
    return replace(message, parts=parts, instructions=None)


def _load(messages: list[Message]) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_json(
        valid_text(json.dumps(messages, ensure_ascii=False))
    )
