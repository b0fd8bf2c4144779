"""Messages as their APIs take them: a JSON list or one to a line, bare or in wrapper objects."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from transcript.errors import InvalidInput
from transcript.exchange import documents
from transcript.exchange.files import File, not_a_record
from transcript.exchange.readers import sharegpt
from transcript.exchange.steps import Problem, Source, Step, is_message, time_of, titled
from transcript.messages import role_of
from transcript.messages.parts import mapping
from transcript.models import Json

ORIGIN = "messages"
_LIKELY = ("messages", "history", "traj", "conversation", "items", "input", "conversations")
_PARENTS = ("parentId", "parentUuid")
_DEPTH = 2  # of wrappers inside wrappers

_Numbered = Iterable[tuple[int, Any]]


def claims(file: File) -> bool:
    """Any JSON might hold messages, and `read` yields nothing if it does not."""
    return file.start.startswith((b"{", b"[")) or bool(file.opening)


def read(file: File) -> Iterator[Source]:
    key = file.key_or(file.name)
    if _is_lines(file):
        if any(_message_in(record) for record in file.opening):
            yield Source(key, ORIGIN, _steps((line, value) for line, _, value in file.lines()))
        elif 2 * sum(held := [bool(_split(v)) for *_, v in islice(file.lines(), 50)]) >= len(held):
            yield from _several(file, ((line, value) for line, _, value in file.lines()))
    elif file.start.startswith(b"["):
        yield from _list(file, key)
    elif _split(document := documents.whole(file.open())):
        yield Source(key, ORIGIN, _conversation(document, None))
    elif _message_in(fields := mapping(document)):
        yield Source(key, ORIGIN, _steps([(1, document)]))
    else:
        lists = {
            n: each for n, each in fields.items() if type(each) is list and any(map(_split, each))
        }
        for name, members in lists.items():
            yield from _several(file, enumerate(members, 1), f"/{name}" * (len(lists) > 1))


def _list(file: File, key: str) -> Iterator[Source]:
    """It is read twice, so that one that is not valid JSON is refused with nothing written."""
    has_messages = has_wrappers = False
    for item in file.items():
        if _is_of_a_session_log(item):
            raise InvalidInput(
                "It is a session log saved as one JSON list, which would lose its branches. "
                "Put one record on each line, as `jq -c '.[]'` does, and import that."
            )
        has_messages = has_messages or bool(_message_in(mapping(item)))
        has_wrappers = has_wrappers or bool(_split(item))
    if has_messages:
        yield Source(key, ORIGIN, _steps(enumerate(file.items(), 1)))
    elif has_wrappers:
        yield from _several(file, enumerate(file.items(), 1))


def _is_of_a_session_log(record: object) -> bool:
    fields = mapping(record)
    return (
        (fields.keys() >= {"type", "message"} and not fields.keys().isdisjoint(_PARENTS))
        or (fields.get("type") == "response_item" and "payload" in fields)
        or ("projectHash" in fields and "messages" not in fields)
    )


def _is_lines(file: File) -> bool:
    if file.is_document:
        return False
    first = [value for *_, value in islice(file.lines(), 2)]
    if file.is_named_jsonl:
        return bool(file.opening) or all(isinstance(value, list) for value in first)
    return len(first) == 2 and isinstance(first[0], dict | list)


def _several(file: File, members: _Numbered, part: str = "") -> Iterator[Source]:
    for count, (number, member) in enumerate(members, 1):
        key = f"{file.key_or(file.name)}{part}/{count}"
        yield Source(key, ORIGIN, _conversation(member, number))


def _conversation(value: Any, line: int | None) -> Iterator[Step | Problem]:
    """What is beside the messages in a wrapper becomes a note, after them."""
    found = _split(value)
    if found is None:
        yield value if isinstance(value, Problem) else Problem(line or 1, "no messages; skipped")
        return
    messages, rest = found
    if (system := rest.get("system")) and isinstance(system, str | list):
        message = {"role": "system", "content": rest.pop("system")}
        yield Step("message", "#system", line or 1, None, message)
    yield from _steps((line or number, item) for number, item in enumerate(messages, 1))
    if rest:
        yield Step("note", f"#wrapper-{len(messages)}", line or 1, None, rest)
        yield from titled(rest.get("title"), line or 1)
    if _split(rest):
        reason = "the wrapper has another list of messages, kept only in its note"
        yield Problem(line or 1, f"{reason}. To import each, give it a wrapper of its own.")


def _split(value: Any, depth: int = _DEPTH) -> tuple[list[Any], Json] | None:
    """A conversation's messages, and the rest of its wrapper."""
    if isinstance(value, list):
        holds = any(isinstance(item, dict) and _message_in(item) for item in value)
        return (value, {}) if holds else None
    if not isinstance(value, dict) or not depth:
        return None
    for name in dict.fromkeys([*filter(value.__contains__, _LIKELY), *value]):
        if found := _split(value[name], depth - 1):
            rest = {key: item for key, item in value.items() if key != name}
            return found[0], rest | ({name: found[1]} if found[1] else {})
    return None


def _message_in(record: Json) -> Json | None:
    """The record itself, or the message that a logger wrapped in it."""
    if is_message(record) or sharegpt.is_turn(record):
        return record
    inner = record.get("message")
    return inner if isinstance(inner, dict) and is_message(inner) else None


def _steps(records: _Numbered) -> Iterator[Step | Problem]:
    previous: Json = {}
    for position, (line, record) in enumerate(records):
        if type(record) is not dict:
            yield not_a_record(line, record)
            continue
        name, at = f"#{position}", time_of(record.get("timestamp") or record.get("created_at"))
        if (message := _message_in(record)) is None:
            yield Step("note", name, line, at, record)
            yield Problem(line, "not a message with a role and content; kept as a note")
            continue
        is_wrapped = message is not record
        if sharegpt.is_turn(message) and not is_message(message):
            message = sharegpt.as_message(message, position, previous)
        previous = message
        yield Step("message", name, line, at, message)
        if role_of(message) == "other":
            role = f"{message.get('role')!r:.60}"
            yield Problem(
                line, f"the role {role} is unfamiliar; stored, but providers may refuse it"
            )
        if is_wrapped:
            rest = {key: value for key, value in record.items() if key != "message"}
            if rest.keys() - {"timestamp", "created_at"}:
                yield Step("note", f"{name}:wrapper", line, at, rest)
