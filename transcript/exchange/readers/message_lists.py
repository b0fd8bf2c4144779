"""Messages as their APIs take them: a JSON list or one to a line, bare or in wrapper objects."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from transcript import limits
from transcript.errors import InvalidInput
from transcript.exchange.files import File, not_a_record, parse
from transcript.exchange.steps import Problem, Source, Step, is_message, time_of
from transcript.messages import role_of
from transcript.messages.parts import mapping
from transcript.models import Json

DOCUMENT_BYTES = 256 * limits.MIB
_ORIGIN = "messages"
_LIKELY = ("messages", "history", "traj", "conversation", "items", "input")
_DEPTH = 2  # of wrappers inside wrappers

_Numbered = Iterable[tuple[int, Any]]


def claims(file: File) -> bool:
    """Any JSON might hold messages, and `read` yields nothing if it does not."""
    if file.is_database:
        return False
    with file.path.open("rb") as opened:
        start = opened.read(4096).decode("utf-8-sig", "replace")
    return start.lstrip().startswith(("{", "[")) or bool(file.opening)


def read(file: File) -> Iterator[Source]:
    if _is_lines(file):
        if any(_message_in(record) for record in file.opening):
            numbered = ((line, value) for line, _, value in file.lines())
            yield Source(file.key_or(file.name), _ORIGIN, _steps(numbered))
        elif 2 * sum(held := [bool(_split(v)) for *_, v in islice(file.lines(), 50)]) >= len(held):
            yield from _several(file, ((line, value) for line, _, value in file.lines()))
        return
    document = _document(file)
    if isinstance(document, list) and any(map(_is_linked, document)):
        raise InvalidInput(
            "It is a session log saved as one JSON list, which would lose its branches. "
            "Put one record on each line, as `jq -c '.[]'` does, and import that."
        )
    if _split(document):
        yield Source(file.key_or(file.name), _ORIGIN, _conversation(document, None))
    elif isinstance(document, dict) and _message_in(document):
        yield Source(file.key_or(file.name), _ORIGIN, _steps([(1, document)]))
    else:
        fields = document.items() if isinstance(document, dict) else [("", document)]
        lists = {n: each for n, each in fields if isinstance(each, list) and any(map(_split, each))}
        for name, members in lists.items():
            yield from _several(file, enumerate(members, 1), f"/{name}" * (len(lists) > 1))


def _is_linked(record: object) -> bool:
    fields = mapping(record).keys()
    return fields >= {"type", "message"} and not fields.isdisjoint(("parentId", "parentUuid"))


def _is_lines(file: File) -> bool:
    first = [value for *_, value in islice(file.lines(), 2)]
    if file.path.suffix.lower() in (".jsonl", ".ndjson"):
        return bool(file.opening) or all(isinstance(value, list) for value in first)
    return len(first) == 2 and isinstance(first[0], dict | list)


def _document(file: File) -> Any:
    if file.size > DOCUMENT_BYTES:
        raise InvalidInput(
            f"A JSON document is read whole, and may have {DOCUMENT_BYTES // limits.MIB} MiB. "
            "Convert it to JSONL, which has no limit."
        )
    try:
        return parse(file.path.read_text("utf-8-sig"))
    except json.JSONDecodeError as error:
        reason = f"Line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}"
    except UnicodeError:
        reason = "It is not UTF-8 text"
    except (ValueError, RecursionError):
        reason = "It holds a number too long, or is nested too deeply"
    raise InvalidInput(f"{reason}. Repair the file, and import it again.")


def _several(file: File, members: _Numbered, part: str = "") -> Iterator[Source]:
    for count, (number, member) in enumerate(members, 1):
        key = f"{file.key_or(file.name)}{part}/{count}"
        yield Source(key, _ORIGIN, _conversation(member, number))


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
    if is_message(record):
        return record
    inner = record.get("message")
    return inner if isinstance(inner, dict) and is_message(inner) else None


def _steps(records: _Numbered) -> Iterator[Step | Problem]:
    for position, (line, record) in enumerate(records):
        if type(record) is not dict:
            yield not_a_record(line, record)
            continue
        name, at = f"#{position}", time_of(record.get("timestamp") or record.get("created_at"))
        if (message := _message_in(record)) is None:
            yield Step("note", name, line, at, record)
            yield Problem(line, "not a message with a role and content; kept as a note")
            continue
        yield Step("message", name, line, at, message)
        if role_of(message) == "other":
            role = f"{message.get('role')!r:.60}"
            yield Problem(
                line, f"the role {role} is unfamiliar; stored, but providers may refuse it"
            )
        if message is not record:
            rest = {key: value for key, value in record.items() if key != "message"}
            if rest.keys() - {"timestamp", "created_at"}:
                yield Step("note", f"{name}:wrapper", line, at, rest)
