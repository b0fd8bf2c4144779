"""Steps serialised and put in the log's order, a transaction's worth at a time."""

from collections.abc import Iterator

from msgspec import Struct

from transcript import limits, validation
from transcript.errors import InvalidInput
from transcript.exchange import report
from transcript.exchange.report import Imported
from transcript.exchange.steps import Problem, Step, Steps
from transcript.messages import DIALECTS, Extra, codec, dialect_of, links_of, role_of, text_of
from transcript.messages.mending import without
from transcript.models import Json, Message, Role
from transcript.redaction.gate import Gate

PREFIX = "import:"  # of every key, so that none collides with a host's

_BYTES = 8 * limits.MIB
_STEPS = 7000  # with the slack, within the 32,766 parameters that a statement may have
_AFTER_TURN = ("note", "hide", "rewrite", "switch", "title")
_RELEASED: Json = {}  # in place of a message, once its body stands for it
_SLACK = 4  # a turn is stored in pieces only past this many batches
_UNREADABLE = "the message has text in a form that is unfamiliar; stored, but not shown or searched"
_READABLE = ("tool_use", "tool_result", "toolCall", "thinking")  # common, and so not looked into


class Ready(Struct, gc=False):
    """A step as it will be stored. A message that cannot be has no body, and keeps its number."""

    step: Step
    key: str
    body: str
    size: int
    role: Role | None = None
    opens: bool = False  # a turn


def batches(steps: Steps, result: Imported, gate: Gate) -> Iterator[list[Ready]]:
    """A turn's messages are adjacent in the log, so what else is among them follows the turn."""
    batch: list[Ready] = []
    notes: list[Ready] = []
    size, answered = 0, True
    for step in steps:
        if isinstance(step, Problem):
            report.problem(result, *step)
            continue
        try:
            key = validation.key(PREFIX + step.id, "id")
            body, length = validation.body(codec.plain(step.value, "record"), "The record")
        except InvalidInput as error:
            report.problem(result, step.line, f"skipped: {error}")
            if step.kind == "message":
                batch.append(Ready(step, "", "", 0))
            continue
        if redactor := gate.redactor:  # whose failure is no reason to skip a record
            redact = redactor.message if step.kind in ("message", "rewrite") else redactor.value
            step.value, step.summary = redact(step.value), redactor.text(step.summary)
            body, length = validation.body(step.value, "The redacted record")
        kind, role, opens = step.kind, None, False
        if kind == "message":
            role = role_of(step.value)
            if _is_unreadable(step.value):
                report.problem(result, step.line, _UNREADABLE)
            asks = role == "system" or (role == "user" and not (step.joins or _answers(step)))
            opens, answered = asks and answered, not asks
            step.value = _RELEASED
        elif kind == "abort":
            batch.append(Ready(step, key, body, length))
            answered = True
            continue
        elif kind not in _AFTER_TURN:
            opens = answered = True
        full = is_full(len(batch) + len(notes), size, 1 if opens else _SLACK)
        if notes and (opens or full):
            batch += notes
            notes = []
        if full:
            yield batch
            batch, size = [], 0
        ready = Ready(step, key, body, length, role, opens)
        (notes if kind in _AFTER_TURN else batch).append(ready)
        size += length
    if batch or notes:
        yield batch + notes


def is_full(steps: int, size: int, times: int = 1) -> bool:
    return size >= _BYTES * times or steps >= _STEPS * times


def _answers(step: Step) -> bool:
    content = step.value.get("content")
    return isinstance(content, list) and len(content) > 1 and bool(links_of(step.value).results)


def _is_unreadable(message: Message) -> bool:
    """A provider's own blocks say nothing, but these were meant as text and would read as none."""
    content = message.get("content", True)
    if not content:
        elsewhere = any(map(message.get, ("text", "parts", "value")))
        return elsewhere and not text_of(message)
    for block in content if type(content) is list else [content]:
        if type(block) is not dict or (kind := block.get("type", "text")) in _READABLE:
            continue
        if str(kind).endswith("text") and "type" in block:
            if type(block.get("text")) is not str and any(without(block, "type").values()):
                return True
        elif (dialect := dialect_of(message)) is DIALECTS["openai-chat"] and any(
            isinstance(part, Extra) and part.value is block for part in dialect.parts(message)
        ):
            return True
    return False
