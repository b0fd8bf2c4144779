"""Recall by meaning, and the life of the vectors behind it."""

import asyncio
import sys
from functools import partial

import pytest

from engines import ConfigError, Host
from engines.builtin.retrieval import Retrieval, vectors
from engines.builtin.retrieval.vectors import CONSUMER, OWNER
from engines.testing import ScriptedModel
from tests.support.agents import run, shown
from tests.support.passages import essay, fill, recalled, say
from transcript import MissingExtra, Replacement, SessionTarget

PUPPY, ASKED = "We adopted a puppy last spring.", "Any dog?"


class Model:
    """It knows one pair of synonyms. With `turned`, it is another model of the same size."""

    def __init__(self, turned=False):
        self.texts, self.step = [], -1 if turned else 1

    def __call__(self, texts):
        self.texts += texts
        return [[float("puppy" in text or "dog" in text), 0.1][:: self.step] for text in texts]


def hosting(store, embed, **options):
    return Host(store, partial(Retrieval, embed=embed, **options), strict=True, token_budget=1_000)


async def finds(host, key="chat"):
    await host.idle()
    return PUPPY in recalled(await host.assemble(key, prompt=ASKED))


async def sources(store):
    state = store.consumers.state(SessionTarget("chat"), OWNER)
    return [each.source for each in await state.items("vectors/chunk/")]


@pytest.mark.parametrize("is_async", [False, True])
async def test_meaning_finds_what_words_do_not_and_each_text_is_embedded_once(store, is_async):
    model = Model()

    async def embed(texts):
        return model(texts)

    await say(store, PUPPY)
    await fill(store)
    async with hosting(store, None) as host:
        assert not await finds(host)
    async with hosting(store, embed if is_async else model) as host:
        assert await finds(host)
        await say(store, "Her dog bowl is red.")
        await fill(store, 80)
        assert await finds(host)
        assert "bowl is red" in recalled(await host.assemble("chat", prompt="Any puppy?"))
    async with hosting(store, embed if is_async else model) as host:
        assert await finds(host)
    assert model.texts.count(PUPPY) == 1
    assert await sources(store) == [(1, 64), (65, 128), (129, 192), (193, 256), (257, 282)]


async def test_meaning_finds_the_passage_in_the_middle_of_a_long_message(local):
    await say(
        local, "Go on.", "".join([*map(essay, range(4)), PUPPY, " ", *map(essay, range(4, 8))])
    )
    await fill(local)
    async with hosting(local, Model(), recall_tokens=200) as host:
        assert await finds(host)


async def test_a_huge_message_is_embedded_by_its_ends_and_a_call_has_at_most_128_texts(local):
    calls = []

    def embed(texts):
        calls.append(texts)
        return Model()(texts)

    await say(local, *[f"First. {essay(n) * 100}Last." for n in range(5)])
    async with hosting(local, embed) as host:
        await host.catch_up("chat")
    assert [len(texts) for texts in calls] == [1, 128, 32]
    assert calls[2][0].startswith("First.") and calls[2][-1].endswith("Last.")


async def test_vectors_of_an_earlier_format_are_made_again(local, monkeypatch):
    await say(local, PUPPY)
    await fill(local)
    model = Model()
    for number in (1, 2):
        monkeypatch.setattr(vectors, "_FORMAT", number)
        async with hosting(local, model) as host:
            assert await finds(host)
    assert model.texts.count(PUPPY) == 2


async def test_a_rewrite_drops_one_chunk_and_it_is_made_again(store):
    model = Model()
    [entry] = (await say(store, "Hello.")).entries
    await fill(store, 100)
    async with hosting(store, model) as host:
        assert not await finds(host)
        change = Replacement(entry.id, {"role": "user", "content": PUPPY})
        await store.rewrite_transcript_entries("chat", [change])
        assert await sources(store) == [(65, 128), (129, 192), (193, 201)]
        assert await finds(host)
    assert sum("about topic 90" in text for text in model.texts) == 1


@pytest.mark.parametrize("change", ["retract", "reset", "delete"])
async def test_what_is_gone_is_not_found_by_meaning(store, change):
    [entry] = (await say(store, PUPPY)).entries
    await fill(store)
    async with hosting(store, Model()) as host:
        assert await finds(host)
        if change == "retract":
            await store.retract("chat", from_entry_id=entry.id)
            assert await sources(store) == []
        else:
            await getattr(store, change)("chat")
        await fill(store, 10)
        await say(store, "A second puppy came.")
        await fill(store)
        assert not await finds(host)
        assert "second puppy" in recalled(await host.assemble("chat", prompt=ASKED))


async def test_an_erasure_drops_the_vectors_and_they_are_made_from_what_is_left(store):
    model = Model()
    await say(store, PUPPY)
    await fill(store)
    async with hosting(store, model) as host:
        assert await finds(host)
        await store.erase(text="puppy", conversation="chat")
        assert await sources(store) == []
        model.texts.clear()
        await host.idle()
        assert "last spring" not in shown(await host.assemble("chat", prompt=ASKED))
    assert "last spring" in str(model.texts) and "puppy" not in str(model.texts)


@pytest.mark.parametrize("other", [Model(turned=True), lambda t: [[*v, 0] for v in Model()(t)]])
async def test_another_model_makes_vectors_of_its_own(store, other):
    await say(store, PUPPY)
    await fill(store, 70)
    await say(store, "A second puppy came.")
    await fill(store)
    async with hosting(store, Model()) as host:
        assert await finds(host)
    async with hosting(store, other) as host:
        assert await finds(host)
        await say(store, "Thanks.")
        await host.idle()
        assert "second puppy" in recalled(await host.assemble("chat", prompt=ASKED))


async def test_no_turn_waits_for_a_backlog(store):
    gate = asyncio.Event()

    async def embed(texts):
        if len(texts) > 1:
            await gate.wait()
        return Model()(texts)

    await say(store, PUPPY)
    await fill(store)
    model = ScriptedModel("Noted.")
    async with hosting(store, embed) as host:
        await run(host, "turn", "And topic 30?", model)
        assert "about topic 30" in recalled(model.contexts[0]) and await sources(store) == []
        gate.set()
        assert await finds(host)


async def test_only_conversations_that_the_engine_has_served_are_embedded(store):
    model = Model()
    await say(store, PUPPY)
    await fill(store)
    await say(store, "An earlier secret.", key="theirs")
    async with hosting(store, model) as host, Host(store, "legacy") as another:
        await host.idle()
        assert model.texts == []
        assert PUPPY in recalled(await host.assemble("chat", prompt=ASKED))
        await run(
            another, "turn", "A later secret.", ScriptedModel("Noted."), conversation="theirs"
        )
        await host.idle()
    assert "secret" not in str(model.texts)


async def test_a_conversation_that_was_empty_when_first_assembled_is_embedded(store):
    async with hosting(store, Model()) as host:
        assert not await finds(host)
        await say(store, PUPPY)
        await fill(store)
        assert await finds(host)


async def test_a_first_assembly_goes_by_words_once_its_wait_for_vectors_is_over(local):
    gate = asyncio.Event()

    async def embed(texts):
        await gate.wait()
        return Model()(texts)

    await say(local, PUPPY)
    await fill(local)
    async with hosting(local, embed) as host:
        (await host.engine()).warm_up = 0.01
        assert "about topic 30" in recalled(await host.assemble("chat", prompt="And topic 30?"))
        gate.set()
        assert await finds(host)


async def test_while_the_model_fails_words_serve_and_an_operator_can_see_why(store):
    broken = False

    def embed(texts):
        return [] if broken else Model()(texts)

    await fill(store)
    async with hosting(store, embed) as host:
        await host.catch_up("chat")
        broken = True
        await say(store, PUPPY)
        await fill(store)
        await host.idle()
        assert "about topic 30" in recalled(await host.assemble("chat", prompt="And topic 30?"))
        assert "one vector for each text" in (await store.consumers.get("chat", CONSUMER)).error
        broken = False
        await say(store, "Thanks.")
        assert await finds(host)


async def test_meaning_reaches_the_same_users_conversations_alone(store):
    await say(store, PUPPY, "How nice.", key="user-7/old")
    async with hosting(store, Model(), prefix="*/") as host:
        await host.catch_up("user-7/old")
        assert await finds(host, "user-7/new")
        assert "puppy" not in shown(await host.assemble("user-8/new", prompt=ASKED))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(MissingExtra, match=r"onnxruntime.*\[vectors\]"):
        Retrieval(embed="Xenova/all-MiniLM-L6-v2")


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"has no tokenizer\.json"):
        Retrieval(embed=tmp_path)


@pytest.mark.slow
async def test_the_local_model_finds_a_paraphrase(local):
    await fill(local, 30)
    await say(local, PUPPY, "NUL \0 and half \ud83d")
    await fill(local, 30)
    entry = {"config": {"embed": "Xenova/all-MiniLM-L6-v2", "recall_tokens": 100}}
    config = {"plugins": {"entries": {"retrieval": entry}}}
    async with Host(local, "retrieval", config=config, strict=True, token_budget=1_000) as host:
        await host.catch_up("chat")
        await host.idle()  # a download can outlast the wait of a first `assemble`
        assert await finds(host)
