"""What our own verbs take and give, as the OpenAPI document describes it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from transcript import Entry, Hit, Json, Message, SessionTarget

PAGE = 1_000  # entries, hits or conversations

Limit = Annotated[int, Field(ge=1, le=PAGE)]


# No field states a default but null, since generated clients would then require it.
class Asked(BaseModel):
    """A misspelt field is refused, since ignoring `after_key` would lose its protection."""

    model_config = ConfigDict(extra="forbid", strict=True)

    conversation: str = Field(description="Its whole key, which begins with the token's prefix.")


class Commit(Asked):
    messages: list[Message] = Field(description="In any provider's shape. They come back exactly.")
    advancement_key: str | None = Field(None, description="By default, the Idempotency-Key.")
    after_key: str | None = Field(None, description="Refuse if a turn has followed this one.")
    replaces: str | None = Field(None, description="Retract this turn and later ones.")
    metadata: Json | None = None
    pinned: list[int] = Field(
        default_factory=list, description="The indexes of messages to keep in every context."
    )
    with_entries: bool | None = Field(
        None, description="Send the turn back, with its entries' ids."
    )


class Budgeted(Asked):
    context_window: int | None = None
    max_output_tokens: int | None = None
    token_budget: int | None = None
    model: str | None = None


class Assemble(Budgeted):
    prompt: str | Message | list[Message] | None = Field(None, description="It is not stored.")
    dialect: str | None = Field(None, description="By default, that of the stored messages.")
    system_prompt: str | list[Json] | None = None
    tools: list[Json] | None = None


class Compact(Budgeted):
    force: bool | None = Field(None, description="Compact even if the session fits its budget.")
    instructions: str | None = Field(None, description="What the summariser is to keep.")


class Replacing(BaseModel):
    model_config = Asked.model_config

    entry_id: str
    message: Message
    expected_revision: int | None = None


class Rewrite(Asked):
    replacements: list[Replacing]


class Receipt(BaseModel):
    status: Literal["committed", "duplicate"]
    differs: bool = Field(description="Whether this retry carried another ending than is stored.")
    entries: list[Entry] | None = Field(description="The stored turn, if asked for or a duplicate.")
    target: SessionTarget


class Window(BaseModel):
    summary: str | None
    pinned: list[Entry]
    entries: list[Entry]
    complete: bool
    last_key: str
    target: SessionTarget


class Context(BaseModel):
    request: dict[str, Any] = Field(description="The provider's request, less its model.")
    dialect: str
    estimated_tokens: int
    token_budget: int
    left_out: int
    repairs: list[str]
    engine: str
    fallback_reason: str | None


class Hits(BaseModel):
    hits: list[Hit]


class Health(BaseModel):
    status: Literal["ok"]


class Error(BaseModel):
    message: str
    type: str = Field(description="The error's name, such as KeyConflict.")
    param: str | None
    code: str | None
    retryable: bool


class Refusal(BaseModel):
    error: Error
