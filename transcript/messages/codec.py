"""Messages to JSON text and back, exactly. What would not come back the same is refused."""

import json
import math
import re
from collections.abc import Callable, Mapping
from enum import Enum
from types import MethodType
from typing import Any, TypeGuard
from weakref import WeakValueDictionary

import msgspec

from transcript import limits
from transcript.errors import Damaged, InvalidMessage, LimitExceeded, WrongEncryptionKey
from transcript.messages.objects import dumped
from transcript.messages.quoting import brief
from transcript.models import Json

# Several times as fast as `json`, and as exact for everything but a lone surrogate.
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode

ENCRYPTED = "gcm1:"  # how an encrypted value begins, and no JSON does
_TAG = re.compile(ENCRYPTED + "([0-9a-f]{8}):")

_LARGEST_INTEGER = 10**limits.INTEGER_DIGITS
_by_shape = WeakValueDictionary[object, Callable[[Any], Any]]()


def is_plain(value: Any) -> TypeGuard[Json]:
    return type(value) is dict and _left(value, limits.NESTING, limits.MESSAGE_BYTES) >= 0


def plain(value: Any, name: str = "message") -> Json:
    """`value` as a JSON object, itself if it is one already. Errors call it `name`."""
    if is_plain(value):
        return value
    converted = _Conversion().of(value, [name])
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
    """The object in a stored JSON text, exactly as it was given. Anything else is `Damaged`."""
    try:
        value: Json = _decode(body)
    except msgspec.DecodeError:  # an escaped lone surrogate, which only `json` reads
        refuse_encrypted(body)  # a store that was opened with no key passes it on as it is
        try:
            value = json.loads(body)
        except ValueError:  # which would carry the text
            raise Damaged("A stored record") from None
    except UnicodeError:  # a bare one, which stands for bytes that were not UTF-8
        raise Damaged("A stored record") from None
    if type(value) is not dict:
        raise Damaged("A stored record")
    return value


def readable(body: str) -> Json | None:
    """As `decode`, for work that goes on past damage. A missing key still raises."""
    try:
        return decode(body)
    except (ValueError, TypeError):
        return None


def refuse_encrypted(stored: object) -> None:
    if isinstance(stored, str) and (tag := _TAG.match(stored)):
        raise WrongEncryptionKey.lacking([tag[1]]) from None


def copier(value: Any) -> Callable[[], Any]:
    """A function that makes deep copies of a decoded dict or list, sharing only what is immutable.

    Finding the nested containers once makes each copy several times cheaper than decoding.
    """
    return MethodType(_copying(value), value)


def _copying(value: Any) -> Callable[[Any], Any]:
    """Values of one shape share a function, which leaves the garbage collector less to visit."""
    members = value.items() if type(value) is dict else enumerate(value)
    nested = tuple([(at, _copying(item)) for at, item in members if type(item) in (dict, list)])
    if not nested:
        return dict.copy if type(value) is dict else list.copy
    if known := _by_shape.get(nested):
        return known
    only, copy_only = nested[0]

    def with_one(value: Any) -> Any:  # the usual shape, in half the time of the loop
        fresh = value.copy()
        fresh[only] = copy_only(value[only])
        return fresh

    def with_all(value: Any) -> Any:
        fresh = value.copy()
        for place, copy in nested:
            fresh[place] = copy(value[place])
        return fresh

    return _by_shape.setdefault(nested, with_one if len(nested) == 1 else with_all)


def _left(container: Any, levels: int, room: int) -> int:
    """The quick test for the usual case: what is left of `room`, or less than 0 for a doubt.

    A list that holds one list twice, 100 levels deep, is small in memory and endless as JSON. So
    containers and members are charged well above their size, which bounds the work done here.
    """
    room -= 256 + 24 * len(container)
    if not levels or room < 0:
        return -1
    if type(container) is dict:
        for key in container:
            if type(key) is not str:
                return -1
            room -= len(key)
        container = container.values()
    for item in container:
        kind = type(item)
        if kind is str:
            room -= len(item)
        elif kind is dict or kind is list:
            if (room := _left(item, levels - 1, room)) < 0:
                return -1
        elif item is None or kind is bool:
            continue
        elif (kind is not int and kind is not float) or not -1e20 < item < 1e20:
            return -1
    return room


class _Conversion:
    """The careful way. A container that recurs is converted once, and counted each time."""

    def __init__(self) -> None:
        self._size = 0  # the least that the JSON so far can take
        # By id and depth. The original is kept, so that no other object is given its id.
        self._done: dict[tuple[int, int], tuple[Any, Any, int]] = {}

    def of(self, value: Any, path: list[Any]) -> Any:
        if value is None or type(value) in (str, int, float, bool):
            return self._scalar(value, path)
        place, before = (id(value), len(path)), self._size
        if place in self._done:
            self._count(self._done[place][2], path)
        else:
            self._done[place] = value, self._object(value, path), self._size - before
        return self._done[place][1]

    def _object(self, value: Any, path: list[Any]) -> Any:
        if hasattr(value, "model_dump") and not isinstance(value, type):
            value = dumped(value, _spell(path))
        if isinstance(value, Enum):
            value = value.value
        if not isinstance(value, Mapping | list | tuple):
            return self._scalar(value, path)
        if len(path) > limits.NESTING:
            raise LimitExceeded(
                f"{_spell(path[:6])}... is nested over {limits.NESTING} levels deep, or holds "
                "itself. Store the deep part as a string."
            )
        self._count(1 + 2 * len(value), path)  # a member takes a byte, and a comma or a bracket
        if not isinstance(value, Mapping):
            return [self.of(item, [*path, index]) for index, item in enumerate(value)]
        for key in value:
            if not isinstance(key, str):
                raise InvalidMessage(
                    f"{_spell(path)} has the key {brief(key)}, and JSON keys are strings. "
                    "Convert it first."
                )
            self._count(len(key), path)
        return {str.__str__(key): self.of(item, [*path, key]) for key, item in value.items()}

    def _scalar(self, value: Any, path: list[Any]) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            self._count(len(value), path)
            return str.__str__(value)
        if isinstance(value, int):
            if abs(value) >= _LARGEST_INTEGER:
                raise LimitExceeded(
                    f"{_spell(path)} has over {limits.INTEGER_DIGITS:,} digits. "
                    "Store it as a string."
                )
            self._count(value.bit_length() // 5, path)
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            self._count(len(float.__repr__(value)) // 2, path)
            return float(value)
        what = value if isinstance(value, float) else type(value).__name__
        raise InvalidMessage(
            f"{_spell(path)} is {what}, which JSON cannot hold. "
            "Turn it into text first (bytes as base64)."
        )

    def _count(self, size: int, path: list[Any]) -> None:
        self._size += size
        if self._size > limits.MESSAGE_BYTES:
            raise LimitExceeded(
                f"{path[0]} is over {limits.MESSAGE_BYTES:,} bytes of JSON, which is the limit. "
                "Keep the bulk elsewhere, and store a reference to it."
            )


def _spell(path: list[Any]) -> str:
    return str(path[0]) + "".join(f"[{step!r}]" for step in path[1:])
