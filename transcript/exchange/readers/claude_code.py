"""Claude Code's session logs, and the logs of their subagents.

Its parent links also fork for progress records and parallel results, so records are taken in file
order. Only a prompt that goes back to before another prompt leaves a branch.
"""

from bisect import bisect_right
from collections.abc import Iterator

from transcript.exchange.branches import Branches
from transcript.exchange.files import File, not_a_record
from transcript.exchange.steps import Problem, Source, Step, holds_message, time_of, titled, unknown
from transcript.messages import links_of, role_of, text_of
from transcript.messages.parts import mapping, string
from transcript.models import Json

_SPEAKERS = ("user", "assistant")
_TITLES = {
    "summary": "summary",
    "ai-title": "aiTitle",
    "custom-title": "customTitle",
}  # worst first
_INTERRUPTED = "[Request interrupted by user"


def claims(file: File) -> bool:
    return any(
        ("uuid" in record and ("parentUuid" in record or "sessionId" in record))
        or "leafUuid" in record
        or record.get("type") in ("file-history-snapshot", "queue-operation")
        for record in file.opening
    )


def read(file: File) -> Iterator[Source]:
    first = next((r for *_, r in file.lines() if type(r) is dict and "uuid" in r), {})
    name, parent, is_subagent = file.stem, None, first.get("isSidechain") is True
    if is_subagent and "agentId" in first and "sessionId" in first:
        session = file.parent or str(first["sessionId"])  # which names the parent's file too
        name, parent = f"{session}/{name}", file.prefix + session
    origin = f"claude-code:{first.get('sessionId', '')}"
    if first:  # or it holds only titles, and no conversation yet
        yield Source(file.key_or(name), origin, _Log(file).steps(is_subagent), parent)


class _Log:
    def __init__(self, file: File) -> None:
        self._file, self._tree = file, Branches(self._translate, file.again)
        self._boundaries: dict[str, Json] = {}  # what each compaction's boundary says is kept
        self._summaries: dict[str, object] = {}  # titles, by a record that they are about
        self._rank = 0  # of the title so far

    def steps(self, is_subagent: bool) -> Iterator[Step | Problem]:
        tree = self._tree
        prompts: list[int] = []
        seen: set[int] = set()
        for position, (line, place, record) in enumerate(self._file.lines()):
            if type(record) is not dict:
                yield not_a_record(line, record)
                continue
            name = str(record.get("uuid") or f"#{position}")
            if record.get("type") in _SPEAKERS:
                if hash(name) in seen:
                    yield Problem(line, "repeats an earlier record's uuid; skipped")
                    continue
                seen.add(hash(name))
            if record.get("isSidechain") is True and not is_subagent:
                yield Step("note", name, line, time_of(record.get("timestamp")), record)
                continue
            # What follows a summary may be linked to the kept messages before it.
            is_prompt = _is_prompt(record) and not self._kept_by(record)
            parent = record.get("parentUuid") if is_prompt else None
            if parent and (node := tree.find(parent)) is not None:
                at = time_of(record.get("timestamp"))
                yield from tree.move(_end_of_turn(tree, node, prompts), name, line, at)
            node = tree.add(name, tree.leaf, line, place)
            if is_prompt:
                prompts.append(node)
            yield from tree.enter(node, record, name)
            yield from self._title(record, name, line)

    def _title(self, record: Json, name: str, line: int) -> list[Step]:
        kind, title = string(record.get("type")), None
        if kind in _TITLES:
            title = record.get(_TITLES[kind])
        if kind == "summary" and self._tree.find(leaf := str(record.get("leafUuid"))) is None:
            self._summaries[leaf], title = title, None  # most are about other files
        elif name in self._summaries:
            kind, title = "summary", self._summaries[name]
        if not title or (rank := [*_TITLES].index(kind)) < self._rank:
            return []
        self._rank = rank
        return titled(title, line)

    def _translate(self, record: Json, name: str, line: int) -> list[Step | Problem]:
        kind, message = record.get("type"), record.get("message")
        at = time_of(record.get("timestamp"))
        if kind not in _SPEAKERS or type(message) is not dict:
            note = Step("note", name, line, at, record)
            queued = mapping(record.get("attachment"))
            if queued.get("type") == "queued_command" and queued.get("prompt"):
                message = {"role": "user", "content": queued["prompt"]}
                injected = _is_injected(queued) or queued.get("commandMode", "prompt") != "prompt"
                return [
                    Step("message", name, line, at, message, joins=True, injected=injected),
                    note,
                ]
            if record.get("subtype") == "compact_boundary":
                details = mapping(record.get("compactMetadata"))
                kept = details.get("preservedMessages") or details.get("preservedSegment")
                self._boundaries[name] = mapping(kept)
            return (
                [note, unknown(line, kind)]
                if kind in _SPEAKERS or holds_message(record)
                else [note]
            )
        step = Step("message", name, line, at, message, injected=_is_injected(record))
        steps: list[Step | Problem] = [step]
        hide = Step("hide", name, line, at, {}, start=self._tree.messages)
        if "toolUseResult" in record:  # what the tool returned, before it was worded for the model
            details = {"type": "toolUseResult", "uuid": name, "result": record["toolUseResult"]}
            steps.append(Step("note", f"{name}:result", line, at, details))
        elif record.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
            steps.append(hide)  # Claude Code's own notice, in the shape of a reply
        elif record.get("isCompactSummary") and (summary := text_of(message)).strip():
            compaction = Step("compaction", f"{name}:compaction", line, at, {}, summary)
            kept = self._kept_nodes(record)
            if kept and self._kept_by(record).get("anchorUuid") == name:  # they are the newest
                compaction.start = self._tree.start_of(kept[0])
                return [step, hide, compaction]  # or it would follow them, and be sent twice
            return [step, compaction, *self._copies(kept, name, line)]
        elif kind == "user" and text_of(message).startswith(_INTERRUPTED):
            step.joins = step.injected = True
            steps.append(Step("abort", name, line, at, {}))
        return steps

    def _kept_by(self, record: Json) -> Json:
        is_summary = record.get("isCompactSummary")
        return self._boundaries.get(str(record.get("parentUuid")), {}) if is_summary else {}

    def _kept_nodes(self, summary: Json) -> list[int]:
        tree, kept = self._tree, self._kept_by(summary)
        names = kept.get("uuids", [kept.get("headUuid"), kept.get("tailUuid")])
        found = map(tree.find, names if kept and isinstance(names, list) else ())
        nodes = sorted({n for n in found if n is not None and tree.start_of(n) is not None})
        return [*tree.between(nodes[0], nodes[-1]), nodes[-1]] if nodes else []

    def _copies(self, nodes: list[int], cause: str, line: int) -> Iterator[Step]:
        """A compaction keeps only the newest messages, so older ones are stored again after it."""
        for record in map(self._tree.record, nodes):
            if record.get("type") in _SPEAKERS and type(message := record.get("message")) is dict:
                name, at = f"{record.get('uuid')}@{cause}", time_of(record.get("timestamp"))
                yield Step("message", name, line, at, message, optional=True)


def _is_injected(record: Json) -> bool:
    marked = record.get("isMeta") or record.get("isCompactSummary")
    return bool(marked) or mapping(record.get("origin")).get("kind", "human") != "human"


def _is_prompt(record: Json) -> bool:
    message = record.get("message")
    if record.get("type") != "user" or type(message) is not dict or record.get("isMeta"):
        return False
    return role_of(message) == "user" and not links_of(message).results


def _end_of_turn(tree: Branches, node: int, prompts: list[int]) -> int:
    following = bisect_right(prompts, node)
    return (prompts[following] if following < len(prompts) else len(tree.parents)) - 1
