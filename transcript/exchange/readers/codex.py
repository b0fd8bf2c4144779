"""Codex rollouts. Responses items are the messages; the events that echo them are notes."""

from collections.abc import Iterator

from transcript.exchange.files import File, not_a_record
from transcript.exchange.steps import Problem, Source, Step, is_message, time_of, unknown
from transcript.messages import text_of
from transcript.messages.parts import mapping, objects, string
from transcript.models import Json

_NOTES = ("session_meta", "turn_context", "event_msg", "world_state")
_NO_SUMMARY = "(Codex recorded no readable summary.)"


def claims(file: File) -> bool:
    kinds = (*_NOTES, "response_item")
    return any("payload" in record and record.get("type") in kinds for record in file.opening)


def read(file: File) -> Iterator[Source]:
    header = next((record for record in file.opening if record.get("type") == "session_meta"), {})
    origin = f"codex:{mapping(header.get('payload')).get('id', '')}"
    yield Source(file.key_or(file.path.stem), origin, _steps(file))


def _steps(file: File) -> Iterator[Step | Problem]:
    messages = asked = 0
    prompts: list[int] = []  # the message steps before each that a person typed
    for position, (line, _, record) in enumerate(file.lines()):
        if type(record) is not dict:
            yield not_a_record(line, record)
            continue
        kind, payload = record.get("type"), dict(mapping(record.get("payload")))
        name, at = f"#{position}", time_of(record.get("timestamp"))
        if kind == "response_item" and is_message(payload):
            asked = messages if payload.get("role") == "user" else asked
            messages += 1
            yield Step("message", name, line, at, payload)
            continue
        if kind == "compacted":
            yield Step("compaction", name, line, at, payload, _summary(payload))
            continue
        yield Step("note", name, line, at, record)
        event, count = payload.get("type"), payload.get("num_turns")
        if kind not in _NOTES:
            if event != "ghost_snapshot":
                yield unknown(line, event if kind == "response_item" else kind)
        elif event == "user_message":
            prompts.append(asked)
        elif event == "thread_rolled_back" and (type(count) is not int or count < 0):
            yield Problem(line, f"num_turns is {count!r:.60}, so nothing was rolled back")
        elif event == "thread_rolled_back" and prompts and count:
            yield Step("retraction", name, line, at, {}, start=prompts[-count:][0])
            del prompts[-count:]


def _summary(payload: Json) -> str:
    """Codex goes on from a new history of chosen messages. Their text joins its summary."""
    summary = string(payload.get("message")).strip()
    kept = [
        f"{item['role']}: {text}"
        for item in objects(payload.get("replacement_history"))
        if "role" in item and (text := text_of(item).strip()) not in ("", summary)
    ]
    return "\n\n".join([summary or _NO_SUMMARY, *["Messages that were kept:"] * bool(kept), *kept])
