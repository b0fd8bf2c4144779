"""Logs with the records that 0.1.0 read differently, as they were then and as they have grown.

`released_logs.jsonl` is that version's own export of its import of them, and never changes.
"""

from tests.exchange import test_claude_code as claude_code
from tests.exchange import test_codex as codex
from tests.exchange.files import HEADER, chain, claude, jsonl
from tests.exchange.test_pi import edit, event


def write(folder, *, grown=False):
    def log(name, records, more):
        jsonl(folder / name, [*records, *more * grown])

    def notice(name, parent):
        return claude(name, parent, "API Error: 529", isApiErrorMessage=True)

    kept = {"anchorUuid": "summary", "uuids": ["u2", "a2"]}
    records = [{"type": "mode"}, claude("u1", None), claude_code.queued("q", "u1", "Typed")]
    records += [notice("a0", "q"), claude("a1", "a0"), *claude_code.TALK[2:]]
    records += [*claude_code.compacted(preservedMessages=kept), claude("u3", "summary")]
    records += [{"type": "ai-title", "aiTitle": "Garden"}, notice("a3", "u3")]
    log("claude.jsonl", records, [claude("u4", "a3")])

    records = [HEADER, *chain("u1", "a1", "u2", "a2"), edit("e1", "a2", "a2")]
    records += [event("usage", "n", "e1"), *chain("a3", after="n"), edit("e2", "a3", "a1", "Less")]
    records += [*chain("u3", "a4", after="e2"), *chain("u8", after="e2")]
    records += [event("usage", "m", "a4"), *chain("u4", after="m")]
    log("pi.jsonl", records, chain("a5", after="u4"))

    records = [
        {"id": "x", "timestamp": "2025-08-01", "instructions": None},
        {"record_type": "state"},
    ]
    said = [codex.item("user", text)["payload"] for text in ("early", "later")]
    (folder / "old").mkdir(exist_ok=True)
    log("old/rollout-early.jsonl", [*records, said[0]], said[1:])

    a, b, c, d, turn = codex.A, codex.B, codex.C, codex.D, codex.turn
    more = turn("more") * grown
    first = codex.rollout(
        folder, [a], *turn("one"), *turn("undone")[:3], codex.event("turn_aborted")
    )
    codex.rollout(folder, [a, b], *turn("two"), *more, after=(first, 5), day=2)
    codex.rollout(folder, [c], *turn("fork"), *more, after=(first, 5), day=3)
    task = codex.record("response_item", type="agent_message", content=[{"text": "Task"}])
    codex.rollout(folder, [d], task, *turn("child"), *more, parent_thread_id=a, day=4)
