"""Messages to JSON text and back, exactly. What would not come back the same is refused."""

import json
import math
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, TypeGuard

import msgspec

from transcript import limits
from transcript.errors import InvalidMessage, LimitExceeded
from transcript.models import Json

# Several times as fast as `json`, and as exact for everything but a lone surrogate.
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode

_LARGEST_INTEGER = 10**limits.INTEGER_DIGITS


def is_plain(value: Any) -> TypeGuard[Json]:
    return type(value) is dict and _is_plain(value, limits.NESTING)


def plain(value: Any, name: str = "message") -> Json:
    """`value` as a JSON object, itself if it is one already. Errors call it `name`."""
    if is_plain(value):
        return value
    converted = _convert(value, [name])
    if not isinstance(converted, dict):
        raise InvalidMessage(
            f"{name} is {type(value).__name__}, not a JSON object. "
            'Pass a dict such as {"role": "user", "content": "..."}, or an SDK\'s message.'
        )
    return converted


def encode(value: Json) -> tuple[str, int]:
    """The JSON text of a plain object, and its size in bytes."""
    try:
        data = _encode(value)
    except UnicodeEncodeError:  # a lone surrogate, which only an escape can hold
        data = json.dumps(value, separators=(",", ":")).encode()
    return data.decode(), len(data)


def decode(body: str) -> Json:
    try:
        value: Json = _decode(body)
    except msgspec.DecodeError:  # an escaped lone surrogate, which only `json` reads
        value = dict(json.loads(body))
    return value


def copier(value: Any) -> Callable[[], Any]:
    """A function that makes deep copies of a decoded dict or list, sharing only what is immutable.

    Finding the nested containers once makes each copy several times cheaper than decoding.
    """
    shallow: Callable[[], Any] = value.copy
    members = value.items() if type(value) is dict else enumerate(value)
    nested = [(place, copier(item)) for place, item in members if type(item) in (dict, list)]
    if not nested:
        return shallow

    def deep() -> Any:
        fresh = shallow()
        for place, copy in nested:
            fresh[place] = copy()
        return fresh

    return deep


def _is_plain(container: Any, room: int) -> bool:
    """The quick test for the usual case. Whatever it doubts goes to `_convert`."""
    if not room:
        return False
    if type(container) is dict:
        for key in container:
            if type(key) is not str:
                return False
        container = container.values()
    for item in container:
        kind = type(item)
        if kind is str or item is None or kind is bool:
            continue
        if kind is dict or kind is list:
            if not _is_plain(item, room - 1):
                return False
        elif (kind is not int and kind is not float) or not -1e300 < item < 1e300:
            return False
    return True


def _convert(value: Any, path: list[Any]) -> Any:
    if hasattr(value, "model_dump") and not isinstance(value, type):
        try:
            value = value.model_dump(mode="json", by_alias=True, exclude_unset=True)
        except ValueError as error:
            raise InvalidMessage(f"{_spell(path)} cannot be dumped as JSON: {error}") from error
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        if abs(value) >= _LARGEST_INTEGER:
            raise LimitExceeded(
                f"{_spell(path)} has over {limits.INTEGER_DIGITS:,} digits. Store it as a string."
            )
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if not isinstance(value, Mapping | list | tuple):
        what = value if isinstance(value, float) else type(value).__name__
        raise InvalidMessage(
            f"{_spell(path)} is {what}, which JSON cannot hold. "
            "Turn it into text first (bytes as base64)."
        )
    if len(path) > limits.NESTING:
        raise LimitExceeded(
            f"{_spell(path[:6])}... is nested over {limits.NESTING} levels deep, or holds itself. "
            "Store the deep part as a string."
        )
    if not isinstance(value, Mapping):
        return [_convert(item, [*path, index]) for index, item in enumerate(value)]
    for key in value:
        if not isinstance(key, str):
            raise InvalidMessage(
                f"{_spell(path)} has the key {key!r}, and JSON keys are strings. Convert it first."
            )
    return {str.__str__(key): _convert(item, [*path, key]) for key, item in value.items()}


def _spell(path: list[Any]) -> str:
    return str(path[0]) + "".join(f"[{step!r}]" for step in path[1:])
