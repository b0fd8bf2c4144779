"""Whether a coding agent is still shown the code that it edits, and what a prompt cache keeps.

Recorded sessions are replayed from the samples. An edit quotes the text that it replaces. It counts
if each line of that text was somewhere earlier in the session, and is grounded if each is in the
request that it answers. The baseline sends the newest whole messages that fit the same budget.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.lines import Line
from benchmarks.workload import SAMPLES, Message
from engines import Context, Host
from transcript import Store
from transcript.messages import CachedMessage, dialect_of, role_of

_QUOTED = ("oldText", "old_string")  # where the two agents put the text to replace

replays = import_module("tests.support.replay")  # by name, since it has no annotations


@dataclass
class Tally:
    """Of one way to choose what is sent."""

    grounded: int = 0
    sent: int = 0  # tokens
    repeated: int = 0  # of those, in whole messages with which the request before also began
    last: Sequence[CachedMessage] = field(default_factory=list)

    def add(self, request: Sequence[CachedMessage], edits: list[list[str]]) -> None:
        pairs = takewhile(lambda p: p[0].body == p[1].body, zip(request, self.last, strict=False))
        self.repeated += sum(item.tokens for item, _ in pairs)
        self.sent, self.last = self.sent + sum(item.tokens for item in request), request
        self.grounded += len(_found(edits, request))


async def editing(bench: Bench) -> list[Line]:
    if not SAMPLES or not (SAMPLES / "pi").is_dir():
        absent = "not measured: there are no samples. Set TRANSCRIPT_SAMPLES to their folder."
        return [Line("grounded edits", "", math.nan, notes=(absent,))]
    return [
        await replayed(bench, name, messages[: bench.size(None, quick=150)], engine, window)
        for name, messages in sessions(SAMPLES).items()
        for window in bench.size((32_000, 64_000), quick=(32_000,))
        for engine in ("legacy", "lossless", "retrieval")
    ]


def sessions(folder: Path) -> dict[str, list[Message]]:
    """Without failed replies, or the usage of other requests, from which a host would learn."""
    pi = [
        {name: value for name, value in each.items() if name not in ("usage", "details")}
        for each in replays.pi_messages(folder)
        if each["role"] in ("user", "toolResult") or each.get("stopReason") in ("toolUse", "stop")
    ]
    claude: list[Message] = []
    for role, records in groupby(replays.claude_code_messages(folder), role_of):
        run = [{"role": each["role"], "content": each["content"]} for each in records]
        blocks = [block for each in run if role == "assistant" for block in each["content"]]
        claude += [{"role": role, "content": blocks}] if blocks else run  # a record for each block
    return {"pi": pi, "Claude Code": claude}


async def replayed(
    bench: Bench, name: str, messages: list[Message], engine: str, window: int
) -> Line:
    ours, newest, counted = Tally(), Tally(), 0
    async with (
        bench.location() as location,
        Store.open(location) as store,
        Host(store, engine, context_window=window, strict=True, config={}) as host,
    ):
        items = [store.cache.of(message) for message in messages]

        async def each_request(context: Context, said: list[Message]) -> None:
            nonlocal counted
            start = end = len(said)
            edits, room = _found(list(_edits(messages[end])), items[:end]), context.token_budget
            while start and (room := room - items[start - 1].tokens) >= 0:
                start -= 1
            preamble = {"role": "system", "content": f"{context.system_prompt} {context.tools}"}
            ours.add([*map(store.cache.of, [preamble, *context.messages])], edits)
            newest.add(items[start:end], edits)
            counted += len(edits)

        requests = await replays.replay(host, "chat", messages, each_request)
        summaries = len(await store.sessions("chat")) - 1
    share, baseline = (100 * each.grounded / max(1, counted) for each in (ours, newest))
    note = (
        f"{ours.grounded} and {newest.grounded} of {counted} edits; {requests} requests; "
        f"{summaries} compactions; {ours.repeated / ours.sent:.1%} of the tokens repeat a prefix, "
        f"and {newest.repeated / newest.sent:.1%} of the baseline's"
    )
    title, against = f"grounded edits, {name}, {window:,} tokens, {engine}", "newest messages"
    ratio = share / baseline if baseline else None
    return Line(title, "%", share, 1, True, against, ratio, {against: baseline}, (note,))


def _edits(reply: Message) -> Iterator[list[str]]:
    for call in dialect_of(reply).calls(reply):
        given = call.arguments if isinstance(call.arguments, dict) else {}
        quoted = "\n".join(given.get(name, "") for name in _QUOTED)
        if lines := [line.strip() for line in quoted.split("\n") if line.strip()]:
            yield lines


def _found(edits: list[list[str]], items: Sequence[CachedMessage]) -> list[list[str]]:
    text = _text([item.value for item in items]) if edits else ""
    return [lines for lines in edits if all(line in text for line in lines)]


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        return "\n".join(map(_text, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""
