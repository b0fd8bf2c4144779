"""What a provider shows of a model's limits is remembered for that model."""

from contextlib import suppress

import pytest

from engines import ContextOverflow, Host
from engines.host.limits import learned
from engines.testing import ScriptedModel
from tests.support.agents import bulky, chat, run, shown, words
from tests.support.messages import reply
from tests.support.stores import fill


def counting(count, **more):
    def answer(context):
        usage = {"prompt_tokens": count(context)}
        return {"choices": [{"message": reply("ok")}], "usage": usage, **more}

    return answer


async def test_a_window_that_an_overflow_names_serves_other_conversations_and_hosts(store, other):
    await fill(store, 12, make=bulky(400))
    async with Host(store, model="small") as host:
        await run(host, "k", "Go", model := ScriptedModel("ok", limit=8_000))
    assert len(model.contexts) == 2
    async with Host(other) as host:
        assert (await host.assemble("another", model="small")).token_budget == 6_000
        assert (await host.assemble("another", model="large")).token_budget == 108_000
        assert (await host.assemble("x", model="small", token_budget=99)).token_budget == 99


@pytest.mark.parametrize(("ratio", "budget"), [(0.5, 6_000), (1.5, 4_000), (40, 3_000)])
async def test_the_ratio_of_the_counts_is_remembered_and_capped(store, other, ratio, budget):
    answer = counting(lambda context: int(context.estimated_tokens * ratio))
    async with Host(store, model="m", context_window=8_000) as host:
        await run(host, "k", words(1_000), ScriptedModel(answer))
    async with Host(other, model="m", context_window=8_000) as host:
        assert (await host.assemble("another")).token_budget == budget


async def test_a_model_that_was_not_named_goes_by_the_name_in_its_replies(local):
    answer = counting(lambda context: 2 * context.estimated_tokens, model="m")
    async with Host(local, context_window=8_000) as host:
        await run(host, "k", words(1_000), ScriptedModel(answer))
        assert (await host.assemble("another")).token_budget == 3_000
        assert (await host.assemble("chat", model="other")).token_budget == 6_000


async def converse(store, count):
    """The size of each request whose reply was kept, and the budget afterwards."""
    sizes = []
    async with Host(store, model="m") as host:
        for n in range(30):
            await run(host, str(n), words(100, n), model := ScriptedModel(*[counting(count)] * 4))
            sizes.append(model.contexts[-1].estimated_tokens)
        return sizes, (await host.assemble("another")).token_budget


async def test_a_server_that_cuts_the_prompt_without_a_word_is_noticed(local):
    sizes, budget = await converse(local, lambda context: min(context.estimated_tokens, 2_000))
    assert budget == 1_500 and max(sizes) < 2_500 and max(sizes[15:]) <= 2_000


async def test_a_server_that_counts_fewer_or_only_uncached_tokens_is_not(local):
    seen = []

    def uncached(context):
        seen.append(context.estimated_tokens)
        return seen[-1] - (0 if len(seen) % 7 < 3 else seen[-2])  # its cache lapses at times

    assert (await converse(local, uncached))[1] == 108_000
    await local.delete("chat")
    assert (await converse(local, lambda context: context.estimated_tokens * 7 // 10))[1] == 108_000


@pytest.mark.parametrize("engine", ["legacy", "lossless", "retrieval"])
@pytest.mark.parametrize("settings", [{"context_window": 8_000}, {}])
async def test_a_turn_that_was_too_large_costs_the_next_one_nothing(local, engine, settings):
    """Whether it was the host or the provider that found it so."""
    async with Host(local, engine, strict=True, **settings) as host:
        await fill(local, 3, make=bulky(300))
        await run(host, "order", "My order is 4711.", ScriptedModel("Noted."))
        with pytest.raises(ContextOverflow):
            await run(host, "huge", words(9_000), ScriptedModel(limit=8_000))
        context = await chat(host, 9)
    assert '"My order is 4711."' in shown(context) and context.estimated_tokens < 6_000


async def test_it_is_noticed_in_a_conversation_that_was_too_long_from_the_start(local):
    await fill(local, 12, make=bulky(400))
    sizes, budget = await converse(local, lambda context: min(context.estimated_tokens, 2_000))
    assert budget == 1_500 and max(sizes[2:]) <= 2_000


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens 9000 exceeds the limit of 8192",
        "Input validation error: `max_new_tokens` must be <= 1024. Given: 2000",
        "The input image exceeds the limit of 2,048 pixels",
        "Request payload size exceeds the limit: 20971520 bytes.",
    ],
)
async def test_a_limit_on_something_else_is_no_window(local, text):
    async with Host(local, model="m") as host:
        with suppress(RuntimeError):
            await run(host, "k", "Go", ScriptedModel(RuntimeError(f"400 {text}"), "ok"))
    assert await learned(local) == {}


@pytest.mark.parametrize("earlier", [None, "large"])
async def test_an_unnamed_models_window_goes_by_the_reply_that_follows(local, earlier):
    await fill(local, 12, make=bulky(400))
    async with Host(local) as host:
        await run(host, "a", "Go", ScriptedModel(counting(lambda _: 0, model=earlier)))
        small = ScriptedModel(counting(lambda _: 0, model="small"), limit=8_000)
        await run(host, "b", "Go", small)
    assert {name: each.window for name, each in (await learned(local)).items()} == {"small": 8_000}


@pytest.mark.parametrize("count", [100, 5_000])
async def test_a_fixed_count_that_cannot_be_a_window_is_not_taken_for_one(local, count):
    async with Host(local, model="m") as host:
        for n in range(12):
            await run(host, str(n), "Go on", ScriptedModel(counting(lambda _: count)))
    assert await learned(local) == {}
