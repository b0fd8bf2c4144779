"""Checking and serialising what callers pass, before anything is queued."""

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from itertools import islice
from string import punctuation
from typing import Any, TypeVar
from unicodedata import category

from transcript import limits
from transcript.errors import InvalidInput, InvalidKey, InvalidMessage, LimitExceeded
from transcript.ids import now, seq_of
from transcript.messages import codec, role_of
from transcript.messages.quoting import brief
from transcript.models import Json, SessionTarget, StoredMessage, to_micros

T = TypeVar("T")
Place = str | SessionTarget  # how callers name a conversation


def key(value: object, name: str = "advancement key", *, may_be_empty: bool = False) -> str:
    """The value, if it can be a key. Errors here call a value by its `name`."""
    if not isinstance(value, str):
        fault = f"is {type(value).__name__}, not text"
    elif not value and not may_be_empty:
        fault = "is empty"
    elif "\0" in value:
        fault = "holds a NUL"
    else:
        try:
            if len(value) <= limits.KEY_BYTES and len(value.encode()) <= limits.KEY_BYTES:
                return str.__str__(value)
            fault = "is too long"
        except UnicodeEncodeError:
            fault = "holds a lone surrogate"
    raise InvalidKey(
        f"The {name} {brief(value)} {fault}. "
        f"Use 1 to {limits.KEY_BYTES} bytes of valid Unicode without NUL."
    )


def optional_key(value: object, name: str = "advancement key") -> str | None:
    return None if value is None else key(value, name)


def after_key(value: object) -> str | None:
    return None if value is None else key(value, "after_key", may_be_empty=True)


def prefix(value: object) -> str:
    return key(value, "prefix", may_be_empty=True)


def closed_prefix(value: object) -> str:
    """A prefix that takes in no neighbour: it is empty, or ends in punctuation or a space."""
    text = prefix(value)
    if text and text[-1] not in punctuation and category(text[-1])[0] not in "PZC":
        raise InvalidInput(
            "The prefix does not end in a separator. End it with one, as in 'user-7/', "
            "or it would take in 'user-70' too."
        )
    return text


def consumer(value: object) -> str:
    return key(value, "consumer's name")


def state_name(value: object) -> tuple[str | None, str | None]:
    if value is None:
        return None, None
    if not isinstance(value, tuple) or len(value) != 2:
        raise InvalidInput(f"with_state is {brief(value)}. Pass an owner and a name, as a tuple.")
    return key(value[0], "owner"), key(value[1], "state's name")


def target(conversation: Place) -> SessionTarget:
    if not isinstance(conversation, SessionTarget):
        return SessionTarget(key(conversation, "session key"))
    for name in (conversation.session_id, conversation.head):
        if name is not None and seq_of(name) is None:
            raise InvalidInput(
                f"{brief(name)} is not an id that a store gave. "
                "Use the target of a window or a commit, or the session key alone."
            )
    session_key = key(conversation.session_key, "session key")
    return SessionTarget(session_key, conversation.session_id, conversation.head)


def session_key(conversation: Place) -> str:
    given = conversation.session_key if isinstance(conversation, SessionTarget) else conversation
    return key(given, "session key")


def number(value: object, name: str, least: int, most: int = 1 << 62) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        bounds = f"of at least {least}" if most == 1 << 62 else f"from {least} to {most:,}"
        raise InvalidInput(f"{name} is {brief(value)}. Pass a whole number {bounds}.")
    return value


def limit(value: object) -> int:
    return number(value, "limit", 1, limits.PAGE_ENTRIES)


def choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InvalidInput(f"{name} is {brief(value)}. Pass one of: {', '.join(choices)}.")


def seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1e6:
        raise InvalidInput(f"{name} is {brief(value)}. Pass seconds, above 0 and up to 1e6.")
    return value


def micros(value: object, name: str, *, may_be_zero: bool = False) -> int:
    """Seconds, in the unit of the tables."""
    return 0 if may_be_zero and value == 0 else round(seconds(value, name) * 1e6)


def moment(value: object, name: str) -> int:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidInput(f"{name} is {brief(value)}. Pass a datetime with a time zone.")
    return to_micros(value)


def optional_moment(value: object, name: str) -> int | None:
    return None if value is None else moment(value, name)


def listed(items: Iterable[T], name: str, most: int = 1 << 62) -> list[T]:
    """The members of an iterable, which may be endless. A text would pass for its letters."""
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise InvalidInput(f"{name} is {type(items).__name__}. Pass a list, even for one.")
    if len(members := list(islice(items, most + 1))) > most:
        raise LimitExceeded(f"There are over {most:,} {name}, which is the limit. Pass fewer.")
    return members


def body(value: Json, name: str, most: int = limits.MESSAGE_BYTES) -> tuple[str, int]:
    text, size = codec.encode(value)
    _check_size(size, name, most)
    return text, size


def _check_size(size: int, name: str, most: int) -> None:
    if size > most:
        raise LimitExceeded(
            f"{name} is {size:,} bytes of JSON, and the limit is {most:,}. "
            "Keep the bulk elsewhere, and store a reference to it."
        )


def metadata(value: object) -> str | None:
    if value is None:
        return None
    return body(codec.plain(value, "metadata"), "metadata", limits.METADATA_BYTES)[0]


def records(messages: Iterable[Any], pinned: Collection[int] = ()) -> list[StoredMessage]:
    """The messages of a turn or of one step, as they will be stored."""
    if type(messages) is not list:
        single = isinstance(messages, Mapping | str | bytes) or hasattr(messages, "model_dump")
        if single or not isinstance(messages, Iterable):
            raise InvalidMessage(
                f"messages is {type(messages).__name__}. Pass a list of messages, even for one."
            )
        messages = list(islice(messages, limits.TURN_MESSAGES + 1))
    if not messages:
        raise InvalidMessage("There are no messages. A turn holds at least one.")
    check_turn_size(len(messages), 0)
    at, total, result = now(), 0, []
    for index, message in enumerate(messages):
        if not codec.is_plain(message):
            message = codec.plain(message, f"messages[{index}]")
        text, size = codec.encode(message)
        result.append(StoredMessage(role_of(message), at, False, size, text))
        total += size
        if size > limits.MESSAGE_BYTES or total > limits.TURN_BYTES:
            _check_size(size, f"messages[{index}]", limits.MESSAGE_BYTES)
            check_turn_size(len(messages), total)
    if type(pinned) is not tuple and not isinstance(pinned, Collection):
        raise InvalidInput("pinned lists the positions of the messages to pin, such as [0].")
    for position in pinned:
        index = number(position, "A position in pinned", 0, len(result) - 1)
        result[index] = result[index]._replace(pinned=True)
    return result


def check_turn_size(length: int, size: int) -> None:
    if length > limits.TURN_MESSAGES or size > limits.TURN_BYTES:
        raise LimitExceeded(
            f"A turn holds at most {limits.TURN_MESSAGES:,} messages and "
            f"{limits.TURN_BYTES // limits.MIB} MiB of JSON. Commit it as several turns."
        )


def label(text: str, most: int = 200) -> str:
    """Foreign text made fit for a column: valid Unicode, without NUL, and short."""
    return text[:most].replace("\0", " ").encode(errors="replace").decode()


def error_text(error: BaseException, redact: Callable[[str], str] = str) -> str:
    """An error's type and message, short and fit to be stored."""
    text = f"{type(error).__name__}: {redact(str(error))}".removesuffix(": ")
    # No word is cut in two, since whoever redacts this later would not know half of a key.
    return label(text[:2001].rpartition(" ")[0] if len(text) > 2000 else text, 2000)
