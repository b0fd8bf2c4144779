"""The settings that the engine and the memory plugin share."""

import os
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, ValidationError

from engines.contract import FactoryContext
from engines.errors import ConfigError

Embed = Callable[[list[str]], Any] | str | os.PathLike[str] | None

SMALL = 4_000  # tokens; in such a budget, a summary would take the place of better things
_USUAL = 2_000  # tokens of passages


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)

    prefix: StrictStr | Callable[[str], str | None] | None = None
    recall_tokens: StrictInt | None = Field(default=None, ge=0)

    def most(self, budget: int) -> int:
        if self.recall_tokens is not None:
            return self.recall_tokens
        return budget if budget <= SMALL else _USUAL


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
