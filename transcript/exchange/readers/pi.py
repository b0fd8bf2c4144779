"""The JSONL sessions of pi and OpenClaw, versions 1 to 4."""

from collections.abc import Callable, Iterable, Iterator

from transcript.exchange.branches import Branches
from transcript.exchange.files import File, Line, not_a_record
from transcript.exchange.steps import (
    ROOT,
    Problem,
    Source,
    Step,
    holds_message,
    time_of,
    titled,
    unknown,
)
from transcript.messages import links_of
from transcript.messages.parts import mapping
from transcript.models import Json

_ROLES = {"custom_message": "custom", "branch_summary": "branchSummary"}
_NOTES = ("model_change", "thinking_level_change", "custom", "label", "session_info")
_ENTRIES = ("message", "compaction", "reset", *_ROLES, *_NOTES)
_ENVELOPE = ("type", "id", "parentId", "timestamp", "appendMode")


def claims(file: File) -> bool:
    return any(
        (record.get("type") == "session" and "id" in record)
        or (record.get("type") == "message" and {"parentId", "message"} <= record.keys())
        for record in file.opening
    )


def read(file: File) -> Iterator[Source]:
    header = next((record for record in file.opening if record.get("type") == "session"), {})
    # pi gives a flat file ids when it upgrades it, after which no record can be recognised.
    flat = header.get("version") in (None, 1)
    origin = f"pi:{header['id']}{' (flat)' * flat}" if "id" in header else "pi:"
    yield Source(file.key_or(file.stem), origin, Session(file.again).steps(file.lines()))


class Session:
    """One session's records. `messages` is how many message steps its conversation has before."""

    def __init__(self, again: Callable[[int], Json], messages: int = 0) -> None:
        self.tree = Branches(self._translate, again, messages)
        self._targets: dict[int, int] = {}  # what each `leaf` record selects

    def steps(self, lines: Iterable[Line]) -> Iterator[Step | Problem]:
        tree = self.tree
        newest: object = object()  # the id of the leaf, while that is the previous record
        for position, (line, place, record) in enumerate(lines):
            if type(record) is not dict:
                tree.add("", tree.leaf, line, place)
                yield not_a_record(line, record)
                continue
            kind, own = record.get("type"), record.get("id")
            name = f"#{position}" if own is None or kind == "session" else str(own)
            parent = tree.leaf
            if record.get("parentId", newest) != newest:
                parent = self._node(record["parentId"], parent)
            node, newest = tree.add(name, parent, line, place), object()
            # A record of another kind never changes the branch. It is entered with its next child.
            selects = kind in _ENTRIES or (kind not in ("session", "leaf") and parent == tree.leaf)
            if selects and record.get("appendMode") != "side" and tree.is_open(parent):
                if parent != tree.leaf:
                    yield from tree.move(parent, name, line, time_of(record.get("timestamp")))
                yield from tree.enter(node, record, name)
                newest = name
                if kind == "reset":
                    yield from self._keep_through_reset(node, record, name, line)
                continue
            at = time_of(record.get("timestamp"))
            yield Step("note", name, line, at, record)
            if kind == "leaf":
                target = self._targets[node] = self._node(record.get("targetId"), tree.leaf)
                if tree.is_open(target):
                    yield from tree.move(target, name, line, at)
            elif kind not in _ENTRIES and holds_message(record):
                yield unknown(line, kind)

    def _node(self, name: object, default: int) -> int:
        node = ROOT if name is None else self.tree.find(name)
        return default if node is None else self._targets.get(node, node)

    def _translate(self, record: Json, name: str, line: int) -> list[Step | Problem]:
        kind, at = record.get("type"), time_of(record.get("timestamp"))
        if (message := _message(record)) is not None:
            step = Step("message", name, line, at, message, injected=kind != "message")
            aborted = message.get("stopReason") == "aborted"
            return [step, Step("abort", name, line, at, {})] if aborted else [step]
        if kind == "reset":
            return [Step("reset", name, line, at, record)]
        summary = record.get("summary")
        if kind == "compaction" and isinstance(summary, str) and summary.strip():
            first, problems = self._first_kept(record, name, line)
            details = {key: value for key, value in record.items() if key != "summary"}
            start = self.tree.start_of(first)
            return [*problems, Step("compaction", name, line, at, details, summary, start)]
        note = Step("note", name, line, at, record)
        if kind == "context_edit":
            return [note, *self._edit(record, f"{name}:edit", line, at)]
        if kind in _NOTES:
            return [note, *titled(record.get("name") if kind == "session_info" else None, line)]
        return [note, unknown(line, kind)] if kind in _ENTRIES or holds_message(record) else [note]

    def _edit(self, record: Json, name: str, line: int, at: int | None) -> list[Step]:
        """pi takes a message out of the context, or replaces its content."""
        node = self.tree.find(record.get("targetId"))
        start = self.tree.start_of(node)
        if node is None or start is None or not (message := _message(self.tree.record(node))):
            return []
        self.tree.edits(node)
        if (content := mapping(record.get("replacement")).get("content")) is None:
            return [Step("hide", name, line, at, {}, start=start)]
        if isinstance(content, str) and message.get("role") in ("assistant", "toolResult"):
            content = [{"type": "text", "text": content}]
        return [Step("rewrite", name, line, at, message | {"content": content}, start=start)]

    def _first_kept(self, record: Json, own: str, line: int) -> tuple[int | None, list[Problem]]:
        name = record.get("firstKeptEntryId")
        if name is None and "firstKeptEntryIndex" in record:
            name = f"#{record['firstKeptEntryIndex']}"
        if name is None or name == own:
            return None, []
        node = self.tree.find(name)
        if self.tree.start_of(node) is not None:
            return node, []
        reason = f"the first kept entry {name!r:.60} is not on this branch, so nothing is kept"
        return None, [Problem(line, reason)]

    def _keep_through_reset(
        self, reset: int, record: Json, name: str, line: int
    ) -> Iterator[Step | Problem]:
        """A reset in the log keeps nothing, so what this one keeps is stored again after it."""
        self.tree.fence()  # the leaf never leaves the descendants of a reset
        first, problems = self._first_kept(record, name, line)
        yield from problems
        calls: set[str] = set()
        for node in self.tree.between(reset if first is None else first, reset):
            message = (kept := self.tree.record(node)).get("message")
            if kept.get("type") != "message" or not isinstance(message, dict):
                continue
            links = links_of(message)
            calls.update(links.calls)
            if message.get("role") in ("user", "assistant") or calls.intersection(links.results):
                at = time_of(kept.get("timestamp"))
                copy = Step("message", f"{kept.get('id', node)}@{name}", line, at, message)
                yield from self.tree.count(node, [copy])


def _message(record: Json) -> Json | None:
    kind = record.get("type")
    if kind in tuple(_ROLES):
        fields = {key: value for key, value in record.items() if key not in _ENVELOPE}
        at = time_of(record.get("timestamp"))
        return {"role": _ROLES[str(kind)], **fields, "timestamp": (at or 0) // 1000}
    message = record.get("message")
    return message if kind == "message" and type(message) is dict else None
