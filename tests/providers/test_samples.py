"""Real conversations, said again by each strict provider under each engine.

Each provider replays a fifth of every sample's turns, on top of the earlier ones as they were
recorded. So each engine sends every turn once. TRANSCRIPT_REPLAY=all gives each provider them all.
"""

import os

import pytest

from engines import Host
from tests.support import replay
from tests.support.providers_strict import CLAUDE, FAMILIES, StrictProviders
from transcript import Store
from transcript.messages import DIALECTS

WINDOW = 12_000
ENGINES = "legacy", "lossless", "retrieval"


@pytest.fixture(scope="module")
def conversations(samples):
    """One chat of the four for each airline task is enough. They are joined, to compact."""
    *airline, repair = replay.chat_conversations(samples)
    sessions = {
        "pi": replay.pi_messages(samples),
        "claude-code": replay.claude_code_messages(samples),
        "codex": replay.codex_messages(samples),
        "airline": [*airline[0], *(message for chat in airline[1:10] for message in chat[1:])],
        "repair": repair,
    }
    return {key: replay.turns_of(messages) for key, messages in sessions.items()}


def share(turns, part):
    if os.environ.get("TRANSCRIPT_REPLAY") == "all":
        return 0, len(turns)
    return len(turns) * part // len(FAMILIES), len(turns) * (part + 1) // len(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
@pytest.mark.parametrize("engine", ENGINES)
async def test_every_request_of_the_samples_is_accepted(sqlite_path, conversations, engine, family):
    part = (FAMILIES.index(family) + 2 * ENGINES.index(engine)) % len(FAMILIES)
    tools = [DIALECTS[family.dialect].tool("read", "Reads a file.", {"type": "object"})]
    settings = {"context_window": WINDOW, "system_prompt": "Be brief.", "tools": tools}
    async with (
        Store.open(sqlite_path) as store,
        StrictProviders(limit=WINDOW) as providers,
        Host(store, engine, strict=True, **settings) as host,
    ):
        for key, turns in conversations.items():
            start, end = share(turns, part)
            if start == end:
                continue
            if before := [each for opening, steps in turns[:start] for each in opening + steps]:
                await store.commit_turn(key, before, advancement_key="before")
            for number, (opening, steps) in enumerate(turns[start:end], start):
                rounds = replay.rounds_of(steps)
                options = {"model": family.models[0], "advancement_key": str(number)}
                await replay.play(host, providers, key, opening, rounds, **options)
        assert len(await store.sessions("pi")) > 1

    assert [request.refusal for request in providers.refused] == []
    assert len(providers.requests) > 50
    if family is CLAUDE:
        thought = ["'type': 'thinking'" in str(each.messages) for each in providers.requests]
        assert sum(thought) > len(thought) // 2


@pytest.mark.parametrize(
    ("engine", "target"), [("legacy", 0.9), ("lossless", 0.9), ("retrieval", 0.87)]
)
async def test_claude_reads_most_of_a_coding_session_from_its_cache(
    sqlite_path, conversations, engine, target
):
    async with (
        Store.open(sqlite_path) as store,
        StrictProviders(limit=32_000) as providers,
        Host(store, engine, strict=True, context_window=32_000) as host,
    ):
        for number, (opening, steps) in enumerate(conversations["pi"]):
            options = {"model": CLAUDE.models[0], "advancement_key": str(number)}
            await replay.play(host, providers, "pi", opening, replay.rounds_of(steps), **options)

    assert [request.refusal for request in providers.refused] == []
    cached = sum(request.cached for request in providers.requests)
    share = cached / sum(request.tokens for request in providers.requests)
    print(f"{share:.1%} of the tokens in {len(providers.requests)} requests were cached")
    assert share >= target
