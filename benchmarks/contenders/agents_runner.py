"""A whole turn through the `Runner` of openai-agents."""

from typing import Any, NoReturn

from agents import (
    Agent,
    FunctionTool,
    Model,
    ModelResponse,
    RunConfig,
    Runner,
    Session,
    Usage,
)
from agents.testing import assistant_message, function_call

from benchmarks.contenders.base import WrongAnswer
from benchmarks.workload import Turn

_CONFIG = RunConfig(tracing_disabled=True)


class _Scripted(Model):
    """The SDK's own scripted model copies each request twice, which would count against it."""

    def __init__(self, *replies: Any) -> None:
        self._replies = iter(replies)
        self.sent: list[Any] = []

    async def get_response(self, *_: Any, **request: Any) -> ModelResponse:
        self.sent = request["input"]
        return ModelResponse([next(self._replies)], Usage(), None)

    def stream_response(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError


async def play(session: Session, turn: Turn) -> list[Any]:
    """Returns the items that its last model call was sent."""
    request, call, result, answer = turn

    async def read(*_: Any) -> Any:
        return result["content"]

    asks = function_call("read", {}, call_id=call["tool_calls"][0]["id"])
    model = _Scripted(asks, assistant_message(answer["content"]))
    tool = FunctionTool("read", "Reads.", {"type": "object", "properties": {}}, read)
    agent = Agent[None](name="Reader", model=model, tools=[tool])
    done = await Runner.run(agent, request["content"], session=session, run_config=_CONFIG)
    if done.final_output != answer["content"] or len(done.new_items) != 3:
        raise WrongAnswer("The runner took other steps than the script's.")
    return model.sent
