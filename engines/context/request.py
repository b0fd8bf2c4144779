"""A context: what is sent on one model call."""

from dataclasses import dataclass
from typing import Any

from engines.contract import ContextProjection
from transcript import Json, Message, Model, SessionTarget
from transcript.messages import DIALECTS

CACHE_BOUNDARY = "<!-- cache boundary -->"


@dataclass(slots=True)
class Context(Model):
    """What is sent on one model call. It is the caller's own, to change or to keep.

    `messages` holds request fields only, and not the system prompt. `estimated_tokens` is the
    host's count of the whole request, and `engine_tokens` the engine's of its part. `left_out`
    counts the window's messages that are not sent.
    """

    messages: list[Message]
    system_prompt: str | None
    tools: list[Json]
    estimated_tokens: int
    token_budget: int
    dialect: str
    engine: str
    engine_tokens: int
    fallback_reason: str | None
    context_projection: ContextProjection | None
    left_out: int
    target: SessionTarget

    def request(self) -> dict[str, Any]:
        """The keyword arguments for the provider's SDK, to which the caller adds the model."""
        messages, prompt = self.messages, self.system_prompt
        if self.dialect == "openai-responses":
            arguments = {"input": messages, "instructions": prompt}
        elif self.dialect == "anthropic":
            arguments = {"messages": messages, "system": prompt}
        else:
            system = [DIALECTS[self.dialect].system_message(prompt)] if prompt else []
            arguments = {"messages": system + messages}
        return {name: value for name, value in {**arguments, "tools": self.tools}.items() if value}

    def to_json(self) -> Json:
        """The context as values that `json.dumps` takes."""
        projection = self.context_projection
        return Model.to_json(self) | {"context_projection": projection and projection.model_dump()}


def system_prompt_with(prompt: str | None, addition: str | None) -> str | None:
    """An addition goes first or, to leave a cached prefix alone, just after the cache boundary."""
    if not addition or not addition.strip():
        return prompt
    stable, boundary, rest = (prompt or "").partition(CACHE_BOUNDARY)
    parts = [stable + boundary, addition, rest.lstrip("\n")] if boundary else [addition, stable]
    return "\n\n".join(filter(None, parts))
