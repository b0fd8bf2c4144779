"""The `recall` memory plugin, beside engines that recall nothing themselves."""

import pytest

from engines import EngineError, Host
from engines.testing import ScriptedModel
from tests.support.agents import run, shown
from tests.support.passages import ASKED, FACT, fill, recalled, say, unrecalled


def hosting(store, engine="legacy", **settings):
    config = {"plugins": {"entries": {"recall": {"config": settings}}}}
    return Host(store, engine, memory="recall", config=config, strict=True, token_budget=3_000)


@pytest.mark.parametrize("engine", ["legacy", "lossless"])
async def test_it_recalls_what_was_just_compacted_and_spares_the_cached_prefix(store, engine):
    await say(store, FACT)
    await fill(store, 100)
    model = ScriptedModel("It is 4711.", "Nothing.")
    async with hosting(store, engine) as host:
        await run(host, "first", ASKED, model)
        await run(host, "second", "And topic 30?", model)
    first, second = model.contexts
    assert FACT in recalled(first) and "about topic 30" in recalled(second)
    assert first.system_prompt == second.system_prompt
    assert unrecalled(second)[: len(unrecalled(first))] == unrecalled(first)


async def test_it_reaches_the_same_users_conversations_alone(store):
    await say(store, FACT, key="user-7/old")
    async with hosting(store, prefix="*/") as host:
        assert FACT in recalled(await host.assemble("user-7/new", prompt=ASKED))
        assert "4711" not in shown(await host.assemble("user-8/new", prompt=ASKED))


async def test_it_does_not_recall_the_turn_being_replaced(store):
    old = (await say(store, FACT)).entries[0].advancement_key
    model = ScriptedModel("Done.")
    async with hosting(store) as host:
        await run(host, "edit", ASKED, model, replaces=old)
    assert "4711" not in shown(model.contexts[0])


async def test_beside_the_retrieval_engine_nothing_is_recalled_twice(local):
    await say(local, FACT, key="user-7/old")
    await say(local, FACT, key="user-7/new")
    await fill(local, 200, key="user-7/new")
    async with hosting(local, "retrieval", prefix="*/") as host:
        assert shown(await host.assemble("user-7/new", prompt=ASKED)).count(FACT) == 1


async def test_it_refuses_a_model(local):
    with pytest.raises(EngineError, match=r"embed: .* The settings are prefix, recall_tokens"):
        await hosting(local, embed="a/model").__aenter__()
