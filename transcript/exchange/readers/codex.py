"""Codex rollouts. Responses items are the messages; the events that echo them are notes.

A thread that is reverted or forked goes on in a new file. That holds only what follows, and its
header's `history_base` says at which line of which file it takes over.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from transcript.exchange.files import File, bare, not_a_record
from transcript.exchange.readers import message_lists
from transcript.exchange.steps import (
    Problem,
    Source,
    Step,
    holds_message,
    is_message,
    time_of,
    titled,
    unknown,
)
from transcript.messages import text_of
from transcript.messages.parts import mapping, objects, string
from transcript.models import Json

_KINDS = ("session_meta", "turn_context", "event_msg", "world_state", "response_item")
_SENT = ("content", "output", "arguments", "input")  # fields of an item that a model would read
_NO_SUMMARY = "(Codex recorded no readable summary.)"
_ENCRYPTED = "(Codex recorded this part encrypted.)"


class _Part(NamedTuple):
    """One file of a thread's history. Of one that is `inherited`, only what the next builds on."""

    file: File
    prefix: str  # of its steps' ids
    inherited: bool = False


def claims(file: File) -> bool:
    return _is_early(file) or any(
        "payload" in record and record.get("type") in _KINDS for record in file.opening
    )


def read(file: File) -> Iterator[Source]:
    if _is_early(file):  # it is a list of items, and is known as any list is
        yield Source(
            file.key_or(file.name), message_lists.ORIGIN, _Thread().steps([_Part(file, "")])
        )
        return
    header = _header(file)
    spawn = mapping(mapping(mapping(header.get("source")).get("subagent")).get("thread_spawn"))
    parents = _thread(file, header.get("parent_thread_id") or spawn.get("parent_thread_id"))
    parent = file.prefix + bare(parents[0]).name if parents else None
    origin = f"codex:{header.get('id', '')}"
    source = Source(file.key_or(file.stem), origin, _history(file, []), parent)
    paths = _thread(file, header.get("id")) if "_" in file.stem and file.key is None else []
    if earlier := [path for path in paths if _ids(path)[-1] < _ids(file.path)[-1]]:
        key = file.prefix + bare(earlier[0]).name
        source = Source(key, origin, _history(file, earlier), parent, apart=source)
    yield source


def _is_early(file: File) -> bool:
    """Items had no envelope at first."""
    first = file.opening[0] if file.opening else {}
    has_header = {"id", "timestamp", "instructions"} <= first.keys() and "type" not in first
    return has_header or any(record == {"record_type": "state"} for record in file.opening)


def _header(file: File) -> Json:
    header = next((record for record in file.opening if record.get("type") == "session_meta"), {})
    return mapping(header.get("payload"))


def _ids(path: Path) -> list[str]:
    """A name ends in the thread's id and, after a revert, the file's own. They sort by time."""
    return [each[-36:] for each in bare(path).name.removeprefix("rollout-").split("_")]


def _thread(file: File, thread: object) -> list[Path]:
    """The files that have this id, oldest first: beside this one, or elsewhere in Codex's home."""
    if not isinstance(thread, str):
        return []
    folder = file.path.absolute().parent
    patterns = ["rollout-*"]
    if folder.name == "archived_sessions" or folder.match("sessions/*/*/*"):
        folder = folder.parent if folder.name == "archived_sessions" else folder.parents[3]
        patterns = ["sessions/*/*/*/rollout-*", "archived_sessions/rollout-*"]
    if folder not in file.learnt:
        found = {
            bare(path).name: path for each in patterns for path in folder.glob(f"{each}.jsonl*")
        }
        file.learnt[folder] = index = dict[str, list[Path]]()
        for path in sorted(found.values(), key=lambda path: (len(_ids(path)), _ids(path))):
            for name in _ids(path):
                index.setdefault(name, []).append(path)
    paths: list[Path] = file.learnt[folder].get(thread, [])
    return paths


def _history(file: File, earlier: list[Path]) -> Iterator[Step | Problem]:
    """The steps of the thread's earlier files and this one, after those of what they inherit."""
    files = [*(File(path, 0, "") for path in earlier), file]
    parts = [_Part(each, _ids(each.path)[-1] if n else "") for n, each in enumerate(files)]
    while True:
        with closing(parts[0].file):
            base = mapping(_header(parts[0].file).get("history_base")).get("thread_id")
        path = next(iter(_thread(file, base)), None)
        if path is None or any(part.file.stem == bare(path).name for part in parts):
            break
        parts.insert(0, _Part(File(path, 0, ""), _ids(path)[-1], inherited=True))
    yield from _Thread().steps(parts)


class _Thread:
    def __init__(self) -> None:
        self._messages = self._asked = self._settled = 0
        self._place = (0, 0)  # the number of the part, and the offset in it
        self._live: list[tuple[tuple[int, int], int]] = []  # each message's place and number
        self._prompts: list[int] = []  # the numbers of those that a person typed

    def steps(self, parts: list[_Part]) -> Iterator[Step | Problem]:
        cuts = [_cut(parts[:number], part.file) for number, part in enumerate(parts)]
        for number, ((file, prefix, inherited), cut) in enumerate(zip(parts, cuts, strict=True)):
            if isinstance(cut, Problem):
                yield cut
            elif cut and (undone := self._live[bisect_left(self._live, (cut, 0)) :]):
                yield self._retraction(undone[0][1], f"{prefix}#0", 1, None)
            end = cuts[number + 1] if inherited else None
            with closing(file):
                for position, (line, offset, record) in enumerate(file.lines()):
                    self._place = number, offset
                    if self._place == end:
                        break
                    for step in self._translate(record, f"{prefix}#{position}", line):
                        if not inherited:
                            yield step
                        elif isinstance(step, Step) and step.kind not in ("note", "title"):
                            step.optional = True
                            yield step

    def _translate(self, record: object, name: str, line: int) -> Iterator[Step | Problem]:
        if type(record) is not dict:
            yield not_a_record(line, record)
            return
        kind, at = record.get("type"), time_of(record.get("timestamp"))
        payload = mapping(record.get("payload"))
        if "payload" not in record and is_message(record):
            kind, payload = "response_item", record
        is_item, event = kind == "response_item", payload.get("type")
        if kind == "compacted":
            yield Step("compaction", name, line, at, payload, _summary(payload))
        elif kind == "inter_agent_communication" or (is_item and event == "agent_message"):
            yield self._message(
                Step("message", name, line, at, _from_agent(payload), injected=True)
            )
            yield Step("note", name, line, at, record)
        elif is_item and is_message(payload):
            step = Step("message", name, line, at, payload)
            if payload.get("role") in ("user", "developer"):
                step.joins = step.injected = text_of(payload).startswith("<turn_aborted>")
            yield self._message(step)
        else:
            yield Step("note", name, line, at, record)
            if kind == "event_msg":
                yield from self._event(payload, name, line, at)
            elif holds_message(record) or (is_item and any(map(payload.get, _SENT))):
                yield unknown(line, event if is_item else kind)

    def _message(self, step: Step) -> Step:
        if step.value.get("role") == "user" and not step.injected:
            self._asked = self._messages
        self._live.append((self._place, self._messages))
        self._messages += 1
        return step

    def _event(self, event: Json, name: str, line: int, at: int | None) -> Iterator[Step | Problem]:
        kind, count = event.get("type"), event.get("num_turns")
        if kind == "user_message" or mapping(event.get("item")).get("type") == "UserMessage":
            self._prompts.append(self._asked)
        elif kind in ("task_complete", "turn_aborted"):
            if kind == "turn_aborted" and self._messages > self._settled:
                yield Step("abort", name, line, at, {})
            self._settled = self._messages
        elif kind == "thread_name_updated":
            yield from titled(event.get("thread_name"), line)
        elif kind == "thread_rolled_back" and (type(count) is not int or count < 0):
            yield Problem(line, f"num_turns is {count!r:.60}, so nothing was rolled back")
        elif kind == "thread_rolled_back" and self._prompts and count:
            yield self._retraction(self._prompts[-count:][0], name, line, at)

    def _retraction(self, start: int, name: str, line: int, at: int | None) -> Step:
        del self._prompts[bisect_left(self._prompts, start) :]
        del self._live[bisect_left(self._live, start, key=lambda each: each[1]) :]
        return Step("retraction", name, line, at, {}, start=start)


def _cut(earlier: list[_Part], file: File) -> tuple[int, int] | Problem | None:
    """The place in the earlier files from which this one takes over."""
    with closing(file):
        base = mapping(_header(file).get("history_base"))
    name, end = base.get("thread_id"), base.get("end_ordinal_exclusive")
    for number, part in enumerate(earlier):
        if _ids(part.file.path)[-1] == name and type(end) is int:
            # Ordinals can repeat, so the offset decides, unless a change of line ends moved it.
            by_ordinal = None
            with closing(part.file):
                for _, offset, record in part.file.lines():
                    if offset == base.get("end_byte_offset"):
                        return number, offset
                    ordinal = mapping(record).get("ordinal")
                    if by_ordinal is None and type(ordinal) is int and ordinal >= end:
                        by_ordinal = offset
            return number, part.file.position if by_ordinal is None else by_ordinal
    reason = f"the thread begins in the rollout {name!r:.60}, which is not there; it is left out"
    return Problem(1, reason) if base else None


def _from_agent(payload: Json) -> Json:
    """What another agent says reaches the model as input."""
    content = payload.get("content")
    texts = [content] if content and isinstance(content, str) else []
    texts += [string(block.get("text")) or _ENCRYPTED for block in objects(content)]
    texts += [_ENCRYPTED] if payload.get("encrypted_content") else []
    blocks = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "role": "user", "content": blocks}


def _summary(payload: Json) -> str:
    """Codex goes on from a new history of chosen messages. Their text joins its summary."""
    summary = string(payload.get("message")).strip()
    kept = [
        f"{item['role']}: {text}"
        for item in objects(payload.get("replacement_history"))
        if "role" in item and (text := text_of(item).strip()) not in ("", summary)
    ]
    return "\n\n".join([summary or _NO_SUMMARY, *["Messages that were kept:"] * bool(kept), *kept])
