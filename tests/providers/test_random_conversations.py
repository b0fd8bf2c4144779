"""Seeded conversations in which everything happens, between the host and the strict providers.

TRANSCRIPT_SEEDS=20 runs that many seeds in the slow test.
"""

import json
import os
import random
from functools import partial
from itertools import count

import pytest

from engines import Host, Pruning
from tests.support import providers_media as media
from tests.support.agents import words
from tests.support.providers import Say
from tests.support.providers_openai import text_only
from tests.support.providers_strict import (
    CLAUDE,
    DEEPSEEK,
    FAMILIES,
    RESPONSES,
    StrictProviders,
)
from tests.support.replay import Round, by_call_model, by_own_loop, play
from transcript import Store
from transcript.messages import DIALECTS, text_of

WINDOW = 12_000
SEEDS = int(os.environ.get("TRANSCRIPT_SEEDS") or 2)
ENGINES = "legacy", "lossless", "retrieval"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "part": {"type": "string"}}}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}

# Each conversation has all of these turns, in an order of its own, and plain ones between them.
EVENTS = (
    "edit",
    "abort before a reply",
    "abort in a tool",
    "abort after a tool",
    "cut-off call",
    "cut-off thought",
    "system message",
    "image",
    "image from a tool",
    "pdf",
    "long results",
    "compact",
    "another model",
    "another provider",
    "another system prompt",
    "restart",
)
CLAUDES = (
    "pause",
    "pause with a call",
    "abort in a pause",
    "cache marks",
    "provider's summary",
    "provider's signed summary",
)


class Conversation:
    """It stays with its `home` provider, but for visits to the others."""

    def __init__(self, store, engine, providers, home, seed, loop):
        self.store, self.providers, self.home, self.loop = store, providers, home, loop
        self.new_host = partial(Host, store, engine, context_window=WINDOW, strict=True)
        self.host = self.new_host()
        self.random, self.numbers = random.Random(f"{home.name} {seed}"), count()
        self.family, self.model, self.prompt = home, home.models[0], "Be brief."
        self.tools = [DIALECTS[home.dialect].tool("read", "Reads a file.", SCHEMA)]
        self.keys, self.long_results = [], {}

    async def run(self):
        events = [*EVENTS, *(CLAUDES if self.home is CLAUDE else ()), *["plain"] * 2]
        self.random.shuffle(events)
        try:
            for event in "plain", *events, "plain":
                await (self.visit() if event == "another provider" else self.turn(event))
        finally:
            await self.host.close()

    async def visit(self):
        self.family = self.random.choice([each for each in FAMILIES if each is not self.home])
        self.model = self.random.choice(self.family.models)
        await self.turn("another provider")
        await self.turn(self.random.choice(CLAUDES if self.family is CLAUDE else EVENTS))
        self.family, self.model = self.home, self.home.models[0]

    async def turn(self, event):
        number, options, first = next(self.numbers), {}, len(self.providers.requests)
        question = f"Question {number}: {self.words(20, 120)}"
        if event == "edit":
            at = self.random.randrange(max(0, len(self.keys) - 4), len(self.keys))
            options["replaces"], self.keys = self.keys[at], self.keys[:at]
        elif event == "compact":
            assert (await self.host.compact("chat", force=True)).ok
        elif event == "restart":
            await self.restart()
        elif event == "long results":  # as if the provider's cache lapsed, which starts a pruning
            await self.host.compact("chat", force=True)  # or they might be summarised first
            await self.restart(pruning=Pruning(ttl=0))
        elif event == "another model":
            self.model = next(each for each in self.family.models if each != self.model)
        elif event == "another system prompt":
            self.prompt = f"Be brief. It is day {number}."
        rounds, is_answered = self.rounds(event), not event.startswith("abort")
        if is_answered:
            rounds.append(self.round(f"Answer {number}: {self.words(20, 120)}"))
        self.keys.append(f"{number} {event}")

        turn = await play(
            self.host,
            self.providers,
            "chat",
            self.opening(event, question),
            rounds,
            model=self.model,
            loop=self.loop,
            advancement_key=self.keys[-1],
            system_prompt=self.prompt,
            tools=[*self.tools, *[WEB_SEARCH] * (self.family is CLAUDE)],
            **options,
        )

        assert (await self.store.window("chat")).entries[-1].aborted != is_answered
        assert not is_answered or text_of(turn.messages[-1]) == rounds[-1].say.text
        answered = [each for each in self.providers.requests[first:] if not each.rule]
        assert len(answered) == len(rounds)
        for request in answered[: 1 if "summary" in event else None]:
            assert question in json.dumps(request.messages)
        if event in ("image", "pdf") and self.family is not DEEPSEEK:
            kinds = media.IMAGES if event == "image" else media.DOCUMENTS
            assert media.found(answered[0].messages, kinds)
        if event == "system message":
            assert "A standing rule" in json.dumps(answered[0].body)
        if event == "edit":
            assert f"Question {options['replaces'].split()[0]}:" not in json.dumps(answered[0].body)
        if event == "long results":
            await self.restart()
        await self.host.idle()

    async def restart(self, **settings):
        await self.host.close()
        self.host = self.new_host(**settings)

    def opening(self, event, question):
        dialect = self.family.dialect
        if event == "system message":
            rule = {"role": "system", "content": f"A standing rule: {self.words(5, 20)}"}
            return [rule, {"role": "user", "content": question}]
        if event == "cache marks":
            marks = [{"type": "ephemeral", "ttl": life} for life in ("5m", "1h") * 3]
            blocks = [{"type": "text", "text": question, "cache_control": each} for each in marks]
            return {"role": "user", "content": blocks}
        if event in ("image", "pdf") and self.family is not DEEPSEEK:
            return media.showing(
                dialect, question, self.png() if event == "image" else media.pdf(1)
            )
        return question

    def rounds(self, event):
        """Those before the answer."""
        rounds = [self.calling() for _ in range(self.random.randint(0, 2))]
        match event:
            case "abort before a reply":
                return []
            case "abort in a tool":
                last = self.calling()
                last.results.pop()
            case "abort after a tool" | "plain":
                last = self.calling()
            case "cut-off call":
                last = self.calling(cut_short=True)
            case "cut-off thought" if self.family in (CLAUDE, RESPONSES):
                last = Round(Say(thinking="First I", cut_short=True))
                return [*rounds, last, self.calling()]
            case "long results":
                return [self.calling(size=n) for n in (1_400, 50, 50, 50, 1_400, 1_400, 1_400)]
            case "image from a tool" if self.family in (CLAUDE, RESPONSES):
                last = self.calling()
                last.results[0] = self.screenshot
            case "pause" | "abort in a pause":
                last = self.round("Searching.", pauses=True)
            case "pause with a call":
                last = self.calling(pauses=True)
            case "provider's summary":
                last = self.calling(summary=f"So far: {self.words(20, 60)}")
            case "provider's signed summary":
                last = Round(Say(summary=f"So far: {self.words(20, 60)}"))
            case _:
                return rounds
        return [*rounds, last]

    def round(self, text, **more):
        thinking = self.words(5, 30) if self.random.random() < 0.85 else ""
        is_plain = not more.keys() & {"cut_short", "summary"}  # stream helpers raise at the limit
        stream = is_plain and self.random.random() < 0.2
        return Round(Say(text, thinking=thinking, **more), stream=stream)

    def calling(self, size=None, **more):
        many = 1 if size else self.random.choice([1, 1, 2, 3])
        calls = [("read", {"path": self.words(1, 1), "part": "the rest"}) for _ in range(many)]
        asked = self.round(self.random.choice(["", "Reading."]), calls=calls, **more)
        asked.results = [self.words(0, 200) for _ in calls]
        if size:
            title = f"File {len(self.long_results)}"
            calls[0][1]["path"] = title
            asked.results = [self.long_results.setdefault(title, f"{title}: {words(size)}")]
        return asked

    def is_pruned(self, request):
        dialect = DIALECTS[request.dialect]
        calls = [call for message in request.messages for call in dialect.calls(message)]
        whole = [self.long_results.get(call.arguments.get("path"), "") for call in calls]
        return any(text not in json.dumps(request.messages) for text in whole if text)

    def screenshot(self, call):
        shown = [media.block(self.family.dialect, self.png())]
        if self.family is RESPONSES:
            return {"type": "function_call_output", "call_id": call.id, "output": shown}
        result = {"type": "tool_result", "tool_use_id": call.id, "content": shown}
        return {"role": "user", "content": [result]}

    def png(self):
        return media.png(self.random.randint(100, 600), self.random.randint(100, 600))

    def words(self, least, most):
        return words(self.random.randint(least, most), self.random.randrange(991))


def reasoning_in(request):
    shown = json.dumps(request.messages)
    return sum(
        map(shown.count, ['"type": "thinking"', '"type": "reasoning"', '"reasoning_content"'])
    )


async def converse(path, engine, home, seed, loop):
    async with Store.open(path) as store, StrictProviders(limit=WINDOW) as providers:
        conversation = Conversation(store, engine, providers, home, seed, loop)
        await conversation.run()
        entries = (await store.read("chat", kinds="all", limit=10_000)).entries

    # Nothing tells the host that a model takes no images, so it learns that from a refusal.
    refused = [each for each in providers.refused if each.rule is not text_only]
    assert [(each.body["model"], each.refusal) for each in refused] == []
    assert len(providers.refused) <= 6
    assert any(entry.kind == "compaction" for entry in entries)
    assert any(entry.retracted for entry in entries)
    assert any(map(conversation.is_pruned, providers.requests))
    at_home = [each for each in providers.requests if each.body["model"] in home.models]
    if home in (CLAUDE, RESPONSES, DEEPSEEK):
        # Withdrawing a turn's recalled passages voids the signed reasoning that followed them.
        least = 0.25 if engine == "retrieval" else 0.5
        assert sum(reasoning_in(each) > 0 for each in at_home) > least * len(at_home)
        assert max(map(reasoning_in, at_home)) >= 2
    if home is CLAUDE:
        assert any(each.cached for each in at_home)


def cases(seeds):
    """Each engine with each provider. The two loops take turns."""
    return [
        pytest.param(engine, home, seed, loop, id=f"{engine}-{home.name}-{seed}-{loop.__name__}")
        for seed in seeds
        for n, engine in enumerate(ENGINES)
        for m, home in enumerate(FAMILIES)
        for loop in [(by_call_model, by_own_loop)[(seed + n + m) % 2]]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "home", "seed", "loop"), [cases([0])[n] for n in (0, 4, 7, 8, 10, 11)]
)
async def test_every_turn_is_answered_and_no_call_is_refused(sqlite_path, engine, home, seed, loop):
    await converse(sqlite_path, engine, home, seed, loop)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "home", "seed", "loop"), cases(range(1, SEEDS + 1)))
async def test_so_it_is_for_each_engine_provider_and_loop(sqlite_path, engine, home, seed, loop):
    await converse(sqlite_path, engine, home, seed, loop)
