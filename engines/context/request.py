"""A context: what is sent on one model call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from engines.context.caching import marked
from engines.contract import ContextProjection
from transcript import Json, Message, Model, SessionTarget
from transcript.messages import DIALECTS, each_tool, role_of, text_of, tool_for

CACHE_BOUNDARY = "<!-- cache boundary -->"


@dataclass(slots=True)
class Context(Model):
    """What is sent on one model call. It is the caller's own, to change or to keep.

    `messages` holds request fields only, and not the system prompt. `estimated_tokens` is the
    host's count of the whole request, and `engine_tokens` the engine's of its part. `left_out`
    counts the window's messages that are not sent, and `repairs` names what was done to the others.
    `system_blocks` is the system prompt in its parts, of which the first `stable_blocks` precede
    its cache boundary.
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
    repairs: list[str] = field(default_factory=list)
    system_blocks: list[Json] = field(default_factory=list)
    stable_blocks: int = 0
    _emitter: Callable[[str], None] | None = field(default=None, repr=False, compare=False)

    def emit(self, text: str) -> None:
        """Show more of the reply to those who watch the turn. It never waits, in any thread.

        It raises `TurnAborted` once the turn is stopped. Outside a turn it does nothing.
        """
        if self._emitter:
            self._emitter(text)

    def request(self, *, cache: bool = True) -> dict[str, Any]:
        """The keyword arguments for the provider's SDK, to which the caller adds the model.

        For Anthropic it asks for prompt caching, unless `cache` is false.
        """
        (prompt, messages), tools = self.instructed(), self.tools
        arguments: dict[str, Any]
        if self.dialect == "openai-responses":
            arguments = {"input": messages, "instructions": prompt}
        elif self.dialect == "anthropic":
            blocks, stable = self.system_blocks, self.stable_blocks
            if prompt != text_of_blocks(blocks):  # the caller has changed it
                blocks, stable = system_blocks(prompt, None)
            tools, blocks, messages = marked(tools, blocks, stable, messages, cache=cache)
            has_marks = any("cache_control" in block for block in blocks)
            arguments = {"messages": messages, "system": blocks if has_marks else prompt}
        elif self.dialect == "gemini":
            config = {"system_instruction": prompt, "tools": _declared_together(tools)}
            return {"contents": messages, "config": {k: v for k, v in config.items() if v}}
        else:
            system = [DIALECTS[self.dialect].system_message(prompt)] if prompt else []
            arguments = {"messages": system + messages}
        return {name: value for name, value in {**arguments, "tools": tools}.items() if value}

    def instructed(self) -> tuple[str | None, list[Message]]:
        """The system prompt joined with any stored system message, and the other messages."""
        prompt, messages = self.system_prompt, self.messages
        if prompt and messages and role_of(messages[0]) == "system":
            return f"{prompt}\n\n{text_of(messages[0])}", messages[1:]
        return prompt, messages

    def to_json(self) -> Json:
        """The context as values that `json.dumps` takes."""
        projection = self.context_projection
        plain = Model.to_json(self) | {"context_projection": projection and projection.model_dump()}
        del plain["_emitter"]
        return plain


def system_blocks(
    prompt: str | Sequence[Json] | None, addition: str | None
) -> tuple[list[Json], int]:
    """The blocks of the whole system prompt, and how many precede its last cache boundary or mark.

    An addition goes just after those, to leave what is cached alone.
    """
    blocks: list[Json] = []
    stable = 0
    for block in [_block(prompt)] if isinstance(prompt, str) else prompt or ():
        *before, text = block["text"].split(CACHE_BOUNDARY)
        blocks += [_block(each.strip("\n")) for each in before if each.strip()]
        stable = len(blocks) if before else stable
        if text.strip():
            blocks.append(block | {"text": text.lstrip("\n") if before else text})
        stable = len(blocks) if block.get("cache_control") else stable
    if addition and (added := addition.replace(CACHE_BOUNDARY, "")).strip():
        blocks.insert(stable, _block(added))
    return blocks, stable


def text_of_blocks(blocks: Sequence[Json]) -> str | None:
    return "\n\n".join([block["text"] for block in blocks]) or None


def _declared_together(tools: list[Json]) -> list[Json]:
    """Gemini's functions as one tool, and then those that it runs itself."""
    key, gemini = "functionDeclarations", DIALECTS["gemini"]
    own = [found for tool in tools for each in each_tool(tool) if (found := tool_for(gemini, each))]
    functions = [function for tool in own for function in tool.get(key, ())]
    return [{key: functions}] * bool(functions) + [tool for tool in own if key not in tool]


def _block(text: str) -> Json:
    return {"type": "text", "text": text}
