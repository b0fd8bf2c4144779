"""What the host knows of the model, set on the host and overridden on a turn or an assembly."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypedDict, get_args

from engines.contract import CitationsMode
from transcript import InvalidInput, Json, limits
from transcript.messages import DIALECTS, Dialect, each_tool, plain
from transcript.validation import choice, listed, number


class Overrides(TypedDict, total=False):
    """Settings that a host takes, and that any one of its calls may give again.

    A request may take `context_window` less room for `max_output_tokens`, or else `token_budget`.
    `dialect` defaults to that of the conversation's messages. `turn_limit` keeps about that many
    of the user's turns, and `model` names the model for call records and learned limits.
    Without `engine_tools`, the model has only `tools`, and is told of no other. Without
    `share_limits`, what a provider's answer teaches of the model serves only that conversation.
    """

    context_window: int
    max_output_tokens: int | None
    token_budget: int | None
    dialect: str | Dialect | None
    system_prompt: str | Sequence[Json] | None
    tools: Sequence[Any] | None
    model: str | None
    turn_limit: int | None
    citations_mode: CitationsMode | None
    engine_tools: bool
    share_limits: bool


@dataclass(frozen=True, slots=True)
class Settings:
    context_window: int = 128_000
    max_output_tokens: int | None = None
    token_budget: int | None = None
    dialect: Dialect | None = None  # by default, that of the conversation's messages
    system_prompt: str | Sequence[Json] | None = None
    tools: Sequence[Json] = ()
    model: str | None = None
    turn_limit: int | None = None
    citations_mode: CitationsMode | None = None
    engine_tools: bool = True
    share_limits: bool = True

    @property
    def budget(self) -> int:
        """The tokens that a request may take. The rest is for the reply, and a margin of error."""
        if self.token_budget is not None:
            return self.token_budget
        return self.budget_in(self.context_window)

    def budget_in(self, window: int) -> int:
        reserve = min(20_000, window // 4)
        return window - max(reserve, (self.max_output_tokens or 0) + window // 20)

    def overridden(self, overrides: Overrides) -> "Settings":
        if not overrides:
            return self
        values: dict[str, Any] = dict(overrides)
        known = [field.name for field in fields(self)]
        for name, value in values.items():
            if name not in known:
                raise InvalidInput(f"There is no setting {name!r}. There are: {', '.join(known)}.")
            if name == "tools":
                tools = listed(value or (), "tools", limits.TOOLS)
                values[name] = [
                    tool
                    for n, each in enumerate(tools)
                    for tool in each_tool(plain(each, f"tools[{n}]"))
                ]
            elif name in ("engine_tools", "share_limits"):
                if not isinstance(value, bool):
                    raise InvalidInput(f"{name} is {value!r}. Pass True or False.")
            elif value is None and name != "context_window":
                continue
            elif name == "dialect":
                values[name] = _dialect(value)
            elif name == "citations_mode":
                choice(value, name, get_args(CitationsMode))
            elif name == "system_prompt" and isinstance(value, list | tuple):
                values[name] = [_text_block(each, n) for n, each in enumerate(value)]
            elif name in ("system_prompt", "model"):
                if not isinstance(value, str):
                    raise InvalidInput(f"{name} is {type(value).__name__}. Pass text.")
            else:
                number(value, name, 0 if name == "turn_limit" else 1)
        settings = replace(self, **values)
        if settings.budget <= 0:
            raise InvalidInput(
                f"max_output_tokens={settings.max_output_tokens} leaves no room for a prompt in "
                f"context_window={settings.context_window}. Lower the one or raise the other."
            )
        return settings


def _text_block(value: object, index: int) -> Json:
    name = f"system_prompt[{index}]"
    block = {"type": "text", "text": value} if isinstance(value, str) else plain(value, name)
    if block.get("type") != "text" or not isinstance(block.get("text"), str):
        raise InvalidInput(
            f'{name} is not text. Pass a block such as {{"type": "text", "text": ""}}.'
        )
    return block


def _dialect(value: object) -> Dialect:
    if isinstance(value, Dialect):
        return value
    if not isinstance(value, str) or value not in DIALECTS:
        raise InvalidInput(f"There is no dialect {value!r}. There are: {', '.join(DIALECTS)}.")
    return DIALECTS[value]
