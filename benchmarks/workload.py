"""Seeded turns of a realistic size: four messages and about 4 KB."""

import functools
import itertools
import json
import os
import random
import sysconfig
import uuid
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from transcript import CallOutcome, Store

SAMPLES = Path(_named) if (_named := os.environ.get("TRANSCRIPT_SAMPLES")) else None

Message = dict[str, Any]
Turn = list[Message]

WINDOW = 400  # messages in the context of a model call
BUDGET = 100_000  # tokens in that context
LENGTH = 8  # turns in a short conversation

_serial = itertools.count(1_000_000)


@functools.cache
def corpus() -> tuple[str, str]:
    """Prose and code from the standard library, so a seed repeats on one version of Python."""
    prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return prose, "".join(file.read_text(encoding="utf-8") for file in files)


def make_turns(count: int, seed: int = 0) -> list[Turn]:
    """Each is a request, a tool call, its result and a reply, in chat-completions form."""
    rng = random.Random(seed)
    prose, code = corpus()

    def cut(text: str, low: int, high: int) -> str:
        start = rng.randrange(len(text) - high)
        return text[start : start + rng.randint(low, high)]

    def turn() -> Turn:
        call_id = f"call_{rng.getrandbits(96):024x}"
        args = json.dumps({"path": f"src/mod_{rng.randrange(500)}.py", "line": rng.randrange(900)})
        call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": args}}
        return [
            {"role": "user", "content": cut(prose, 80, 300)},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": cut(code, 2000, 4000)},
            {"role": "assistant", "content": cut(prose, 200, 800)},
        ]

    return [turn() for _ in range(count)]


def fresh_turns(count: int) -> list[Turn]:
    """Each text is numbered, so that no cache in this process that is keyed by content has it."""
    turns = make_turns(count, next(_serial))
    for message in flatten(turns):
        if message["content"]:
            message["content"] = f"{next(_serial)} {message['content']}"
    return turns


def fresh_conversations(count: int, length: int = LENGTH) -> dict[str, list[Turn]]:
    """The turns of each, under a key that this process has not used."""
    return {f"chat/{next(_serial)}": fresh_turns(length) for _ in range(count)}


def flatten(turns: Iterable[Turn]) -> list[Message]:
    return [message for turn in turns for message in turn]


def gist(message: Message) -> str:
    """What every contender's form of a message must preserve: its text, or its call's id."""
    return str(message["content"] or message["tool_calls"][0]["id"])


async def record_call(
    store: Store, key: str, *, last: int = 0, ending: CallOutcome | None = None, **about: Any
) -> None:
    """Record a model call that was sent the `last` messages, in a turn that is then discarded."""
    attempt = await store.drafts.admit(
        key, [{"role": "user", "content": ""}], advancement_key=uuid.uuid4().hex
    )
    window = await store.window(key, last=last)
    about = {"engine": "legacy", "model": None, "tokens": 1000, "budget": BUDGET} | about
    bodies = [each.body for each in window.stored]
    await attempt.start_call(window, bodies, range(len(bodies)), **about)
    if ending:
        await attempt.end_call(ending)
    await attempt.discard()
