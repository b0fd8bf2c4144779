"""Claude Code's session logs, and the logs of their subagents.

Its parent links also fork for progress records and parallel results, so records are taken in file
order. Only a prompt that goes back to before another prompt leaves a branch.
"""

from bisect import bisect_right
from collections.abc import Iterator

from transcript.exchange.branches import Branches
from transcript.exchange.files import File, not_a_record
from transcript.exchange.steps import Problem, Source, Step, time_of, unknown
from transcript.messages import links_of, role_of, text_of
from transcript.models import Json

_SPEAKERS = ("user", "assistant")
_NOTES = (
    *("system", "progress", "summary", "attachment", "file-history-snapshot", "queue-operation"),
    *("custom-title", "ai-title", "tag", "last-prompt", "agent-name", "permission-mode", "pr-link"),
)


def claims(file: File) -> bool:
    return any(
        ("uuid" in record and ("parentUuid" in record or "sessionId" in record))
        or "leafUuid" in record
        or record.get("type") in ("file-history-snapshot", "queue-operation")
        for record in file.opening
    )


def read(file: File) -> Iterator[Source]:
    first = next((r for *_, r in file.lines() if type(r) is dict and "uuid" in r), {})
    name, parent, is_subagent = file.path.stem, None, first.get("isSidechain") is True
    if is_subagent and "agentId" in first and "sessionId" in first:
        session = file.parent or str(first["sessionId"])  # which names the parent's file too
        name, parent = f"{session}/{name}", file.prefix + session
    origin = f"claude-code:{first.get('sessionId', '')}"
    if first:  # or it holds only titles, and no conversation yet
        yield Source(file.key_or(name), origin, _steps(file, is_subagent), parent)


def _steps(file: File, is_subagent: bool) -> Iterator[Step | Problem]:
    tree = Branches(_translate, file.again)
    prompts: list[int] = []
    seen: set[int] = set()
    for position, (line, place, record) in enumerate(file.lines()):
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
        is_prompt = _is_prompt(record)
        parent = record.get("parentUuid") if is_prompt else None
        if parent and (node := tree.find(parent)) is not None:
            at = time_of(record.get("timestamp"))
            yield from tree.move(_end_of_turn(tree, node, prompts), name, line, at)
        node = tree.add(name, tree.leaf, line, place)
        if is_prompt:
            prompts.append(node)
        yield from tree.enter(node, record, name)


def _is_prompt(record: Json) -> bool:
    message = record.get("message")
    if record.get("type") != "user" or type(message) is not dict or record.get("isMeta"):
        return False
    return role_of(message) == "user" and not links_of(message).results


def _end_of_turn(tree: Branches, node: int, prompts: list[int]) -> int:
    following = bisect_right(prompts, node)
    return (prompts[following] if following < len(prompts) else len(tree.parents)) - 1


def _translate(record: Json, name: str, line: int) -> list[Step | Problem]:
    kind, message, at = record.get("type"), record.get("message"), time_of(record.get("timestamp"))
    if kind not in _SPEAKERS or type(message) is not dict:
        note = Step("note", name, line, at, record)
        return [note] if kind in _NOTES else [note, unknown(line, kind)]
    steps: list[Step | Problem] = [Step("message", name, line, at, message)]
    if "toolUseResult" in record:  # what the tool returned, before it was worded for the model
        details = {"type": "toolUseResult", "uuid": name, "result": record["toolUseResult"]}
        steps.append(Step("note", f"{name}:result", line, at, details))
    if record.get("isCompactSummary") and (summary := text_of(message)).strip():
        steps.append(Step("compaction", f"{name}:compaction", line, at, {}, summary))
    return steps
