"""`POST /v1/responses`: the client sends what is new, and the host makes the request."""

from itertools import dropwhile, takewhile

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict

from engines import TurnStalled
from transcript import InvalidMessage, Json, Message
from transcript.messages import links_of, role_of, tool_name
from transcript_admin.api.errors import Unsupported, UpstreamError
from transcript_admin.api.guard import Calling, Key
from transcript_admin.api.openai import items
from transcript_admin.api.openai.conversations import key_of
from transcript_admin.api.openai.relay import Relay
from transcript_admin.api.openai.steps import Step, name_of, step
from transcript_admin.api.wire import Attended, Events

ROUNDS = 20  # model calls for one response, while the model uses the engine's tools

# Only these go upstream. Some gateways would take their own address or key from any other field.
_PASSED = (
    *("image", "max_tool_calls", "metadata", "moderation", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "reasoning"),
    *("safety_identifier", "service_tier", "stream_options", "temperature", "text"),
    *("tool_choice", "top_logprobs", "top_p", "user"),
)
_INSTEAD = {
    "previous_response_id": "Use `conversation`, and send only what is new.",
    "background": "Keep the request open, and retry it under an Idempotency-Key.",
    "context_management": "The context is compacted without it.",
    "prompt": "Send its text as `instructions`.",
}

router = APIRouter(prefix="/v1", tags=["openai"])


class Named(BaseModel):
    id: str


class NewResponse(BaseModel):
    model_config = ConfigDict(extra="allow")

    conversation: str | Named | None = None
    model: str | None = None
    input: str | list[Json] | None = None
    instructions: str | None = None
    tools: list[Json] | None = None
    max_output_tokens: int | None = None
    include: list[str] | None = None
    stream: bool | None = None
    store: bool | None = None
    truncation: str | None = None  # whatever it says, the request is made to fit


@router.post("/responses")
async def create_response(
    caller: Calling, request: Request, asked: NewResponse, key: Key = None
) -> Response:
    """A model's reply within a conversation. Tool results continue the turn that asked for them."""
    options, id = _options(asked), _conversation(asked)
    if (upstream := request.app.state.upstream) is None:
        raise Unsupported("POST /v1/responses", "Start the service with --upstream URL.")
    session_key, name, tools = key_of(caller, id), name_of("responses", key), asked.tools or []
    given = asked.input or []
    if isinstance(given, str):
        given = [{"type": "message", "role": "user", "content": given}]
    new = items.checked(given, "input")
    own = {"id": f"resp_{name}", "object": "response", "conversation": {"id": id}, "store": True}
    echoed = own | {"tools": tools, "instructions": asked.instructions}
    engine_tools = {tool.name for tool in await caller.host.tools()} - {*map(tool_name, tools)}

    async def respond(events: Events) -> Json:
        relay = Relay(upstream, options, echoed, engine_tools, events if asked.stream else None)
        with caller.streams.one(caller.token.id):
            async with step(
                caller.host,
                session_key,
                new,
                name,
                keyed=bool(key),
                for_reply=True,
                dialect="openai-responses",
                model=asked.model,
                system_prompt=asked.instructions,
                tools=tools,
                max_output_tokens=asked.max_output_tokens,
                # A choice that forces a call is about the client's tools.
                engine_tools=options.get("tool_choice", "auto") == "auto",
                # An error may quote a tenant's own words, which must not set another's window.
                share_limits=not caller.token.prefix,
            ) as taken:
                if (stored := _stored_reply(taken, relay)) is None:
                    await _ask(taken, relay)
            if stored is not None:
                await relay.repeat(stored)
            return await relay.end()

    return Attended(respond)


async def _ask(step: Step, relay: Relay) -> None:
    for _ in range(ROUNDS):
        try:
            await step.turn.call_model(relay)
        except InvalidMessage as error:
            hint = "If the reply filled the model's window, the service needs --context-window."
            raise UpstreamError(f"{error} {hint}") from error
        goes_on = relay.keep()
        if step.turn.pending_calls:
            return
        if not goes_on:
            step.turn.finish()
            return
    raise TurnStalled(f"The model used the engine's tools {ROUNDS} times, and gave no answer.")


def _stored_reply(step: Step, relay: Relay) -> list[Message] | None:
    """What an earlier try of this request was answered, if it got so far."""
    turn, following = step.turn, step.following
    hidden = {id for item in following if relay.is_hidden(item) for id in links_of(item).calls}

    def is_reply(item: Message) -> bool:
        return role_of(item) in ("assistant", "other") or bool(hidden & {*links_of(item).results})

    rest = [*dropwhile(lambda item: not is_reply(item), following)]  # past other requests' items
    made = [*takewhile(is_reply, rest)]
    if turn.result or made != rest or (made and (turn.done or turn.pending_calls)):
        return [item for item in made if role_of(item) != "tool" and not relay.is_hidden(item)]
    return None


def _conversation(asked: NewResponse) -> str:
    if not asked.conversation:
        raise Unsupported("conversation: null", "Create a conversation, and pass its id.")
    return asked.conversation if isinstance(asked.conversation, str) else asked.conversation.id


def _options(asked: NewResponse) -> Json:
    """The upstream is to keep nothing, so its reasoning must come back whole."""
    if asked.store is False:
        raise Unsupported("store: false", "A conversation is stored. Leave it out.")
    extra = {name: value for name, value in (asked.model_extra or {}).items() if value is not None}
    for name, value in extra.items():
        if name not in _PASSED and (name, value) != ("background", False):
            raise Unsupported(name[:100], _INSTEAD.get(name, "Leave it out."))
    extra.pop("background", None)
    include = sorted({*(asked.include or ()), "reasoning.encrypted_content"})
    named = asked.model_dump(include={"model", "max_output_tokens"}, exclude_none=True)
    return extra | named | {"store": False, "include": include}
