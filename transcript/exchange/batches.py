"""Steps serialised and put in the log's order, a transaction's worth at a time."""

from collections.abc import Iterator

from msgspec import Struct

from transcript import limits, validation
from transcript.errors import InvalidInput
from transcript.exchange import report
from transcript.exchange.report import Imported
from transcript.exchange.steps import Problem, Step, Steps
from transcript.messages import codec, links_of, role_of
from transcript.models import Json, Role
from transcript.redaction.gate import Gate

PREFIX = "import:"  # of every key, so that none collides with a host's

_BYTES = 8 * limits.MIB
_STEPS = 7000  # with the slack, within the 32,766 parameters that a statement may have
_RELEASED: Json = {}  # in place of a message, once its body stands for it
_SLACK = 4  # a turn is stored in pieces only past this many batches


class Ready(Struct, gc=False):
    """A step as it will be stored. A message that cannot be has no body, and keeps its number."""

    step: Step
    key: str
    body: str
    size: int
    role: Role | None = None
    opens: bool = False  # a turn


def batches(steps: Steps, result: Imported, gate: Gate) -> Iterator[list[Ready]]:
    """A turn's messages are adjacent in the log, so the notes among them follow the turn."""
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
            redact = redactor.message if step.kind == "message" else redactor.value
            step.value, step.summary = redact(step.value), redactor.text(step.summary)
            body, length = validation.body(step.value, "The redacted record")
        kind, role, opens = step.kind, None, False
        if kind == "message":
            role = role_of(step.value)
            asks = role == "system" or (role == "user" and not _answers(step))
            opens, answered = asks and answered, not asks
            step.value = _RELEASED
        elif kind != "note":
            opens = answered = True
        slack = 1 if opens else _SLACK
        full = size >= _BYTES * slack or len(batch) + len(notes) >= _STEPS * slack
        if notes and (opens or full):
            batch += notes
            notes = []
        if full:
            yield batch
            batch, size = [], 0
        (notes if kind == "note" else batch).append(Ready(step, key, body, length, role, opens))
        size += length
    if batch or notes:
        yield batch + notes


def _answers(step: Step) -> bool:
    content = step.value.get("content")
    return isinstance(content, list) and len(content) > 1 and bool(links_of(step.value).results)
