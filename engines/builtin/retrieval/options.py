"""What the engine and the memory plugin share: their settings, and what they ask of a host."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, ValidationError

from engines.contract import FactoryContext, HostedParams
from engines.errors import ConfigError
from transcript import Entry, Store
from transcript.log.entries import END

Embed = Callable[[list[str]], Any] | str | os.PathLike[str] | None

SMALL = 4_000  # tokens; in such a budget, a summary would take the place of better things
_USUAL = 2_000  # tokens of passages
_LEAST, _LEAST_SHARE = 400, 1 / 60  # tokens, and of the budget


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)

    prefix: StrictStr | Callable[[str], str | None] | None = None
    recall_tokens: StrictInt | None = Field(default=None, ge=0)

    def most(self, budget: int, replies: int) -> int:
        """Passages are never cached, so each reply within a turn leaves fewer of them: the best."""
        if self.recall_tokens is not None:
            return self.recall_tokens
        if budget <= SMALL:
            return budget
        return min(_USUAL, max(_USUAL // (1 + replies), _LEAST, round(budget * _LEAST_SHARE)))


def checked(context: FactoryContext | None, **given: Any) -> tuple[Options, Any]:
    """The plugin's config under the constructor's arguments, and apart from them, `embed`."""
    values = dict(context.config if context else {})
    values |= {name: value for name, value in given.items() if value is not None}
    embed = values.pop("embed", None) if "embed" in given else None
    if not (embed is None or callable(embed) or (embed and isinstance(embed, str | os.PathLike))):
        raise ConfigError("embed is not a function, a model's name or a folder. Pass one of those.")
    try:
        return Options.model_validate(values), embed
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(
            f"{first['loc'][0]}: {first['msg']}. The settings are {', '.join(given)}."
        ) from None


def hosted(params: HostedParams) -> tuple[Store, str, int]:
    """The store, the session key, and the budget of a whole request."""
    context = params.runtime_context
    assert context and context.store and context.token_budget and params.session_key
    return context.store, params.session_key, context.token_budget


def replaced(params: HostedParams) -> str | None:
    """The key of the turn that the one under way replaces."""
    return params.runtime_context.replaces if params.runtime_context else None


async def boundary(params: HostedParams, shown: Sequence[Entry]) -> int:
    """The `seq` from which the log is either shown or about to be replaced."""
    if not shown and (advancement_key := replaced(params)):
        store, key, _ = hosted(params)
        turn = await store.turn(key, advancement_key)
        return turn.entries[0].seq if turn and turn.entries else 0
    return shown[0].seq if shown else END
