from itertools import pairwise

import pytest

from engines import AssembleResult, ContextOverflow, Host
from engines.testing import ScriptedModel
from tests.support.agents import bulky, chat, engine, run, shown, words
from tests.support.messages import calls, exchange, reply, result, user
from tests.support.providers import faults
from tests.support.stores import fill, stored
from transcript import Store
from transcript.messages import count_text, count_tokens

RULE = {"role": "system", "content": "Never delete files."}


def size(context):
    return sum(map(count_tokens, context.messages)) + count_text(context.system_prompt or "")


def newest(count):
    async def assemble(_, params):
        return AssembleResult(messages=params.messages[-count:])

    return engine(assemble=assemble)


@pytest.mark.parametrize("count", range(1, 7))
async def test_a_request_is_valid_wherever_an_engine_cuts(local, count):
    turn = [user("go"), calls("a", "b"), result("a"), result("b"), reply("end")]
    await fill(local, 2, make=lambda _: turn)
    async with Host(local, newest(count)) as host:
        assert faults("openai-chat", (await chat(host, 2)).messages) == []


@pytest.mark.parametrize("choice", ["legacy", "lossless", "retrieval"])
async def test_calls_and_results_stay_or_go_together_at_every_budget(local, choice):
    def turn(n):
        return [user(f"q{n}"), calls("a", "b"), result("a", words(30)), result("b"), reply("end")]

    await fill(local, 6, make=turn)
    async with (
        Store.open(local.backend.path, read_only=True) as reader,
        Host(reader, choice) as host,
    ):
        for budget in range(150, 1400, 25):
            context = await host.assemble("chat", prompt="next", token_budget=budget)
            assert size(context) <= budget and faults("openai-chat", context.messages) == []
            assert "No result was recorded" not in shown(context)
            assert user("next") in context.messages[-2:]
            assert context.messages.count(calls("a", "b")) == context.messages.count(result("b"))


@pytest.mark.parametrize("choice", ["legacy", "lossless", "retrieval"])
async def test_unanswered_calls_are_marked_alike_on_every_read_and_stay_as_stored(local, choice):
    steps = [user("go"), calls("a", "b", "c"), result("b")]
    async with Host(local, choice) as host:
        async with host.turn("chat", steps[0], advancement_key="cut") as turn:
            await turn.add(steps[1:])
            await turn.abort()
        sent = (await chat(host, 1)).messages
    async with Host(local, choice) as host:
        again = (await host.assemble("chat")).messages

    assert faults("openai-chat", sent) == [] and again[:-1] == sent
    assert ["No result was recorded" in each["content"] for each in sent[2:5]] == [
        True,
        False,
        True,
    ]
    assert await stored(local) == steps + exchange(1)


@pytest.mark.parametrize("choice", ["legacy", newest(2)])
async def test_system_and_pinned_messages_are_there_once_through_compactions(store, choice):
    async with Host(store, choice, context_window=4000) as host:
        await run(host, "rule", [RULE, user("hello")], ScriptedModel("hi"))
        await run(host, "pin", "My ticket is T-77.", ScriptedModel("noted"), pin=True)
        for round in range(3):
            await fill(store, 6, make=bulky(100), start=round * 6)
            assert (await host.compact("chat", force=True)).compacted
            messages = (await chat(host, 100 + round)).messages
            assert messages[0] == RULE
            assert messages.count(RULE) == 1
            assert messages[1]["content"].startswith("My ticket is T-77.")
            assert not any("T-77" in each["content"] for each in messages[2:] if each["content"])
        await store.reset("chat")
        assert (await chat(host, 200)).messages == [user("question 200")]


async def test_a_system_message_on_every_turn_cannot_fill_the_window(local):
    def turn(n):
        return [{"role": "system", "content": f"Clock {n}. {words(100, n)}"}, *exchange(n)]

    await fill(local, 200, make=turn)
    async with Host(local, context_window=4000) as host:
        context = await chat(host, 200)
    assert size(context) <= 3000 and "Clock 0." in shown(context) and "Clock 199." in shown(context)


async def test_the_newest_request_stays_word_for_word_and_the_summary_is_marked_as_history(local):
    task = "Drop that. Now rename the billing tables."
    steps = [each for n in range(30) for each in (calls(f"c{n}"), result(f"c{n}", words(150, n)))]
    await local.commit_turn(
        "chat", [user("Fix the login page."), reply("On it.")], advancement_key="a"
    )
    await local.commit_turn("chat", [user(task), *steps], advancement_key="b")
    async with Host(local, context_window=4000) as host:
        for _ in range(2):
            messages = (await host.assemble("chat")).messages
            assert "history, not a new request" in messages[0]["content"]
            assert messages[0]["content"].endswith(f"\n\n{task}") and messages[-1] == steps[-1]


@pytest.mark.parametrize(
    "message",
    [
        user("请把这份报告翻译成英文，并且保留所有的数字。" * 12),
        user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
        {**calls("a", arguments=f'{{"text": "{words(300)}"}}'), "content": "writing"},
    ],
    ids=["chinese", "images", "arguments"],
)
async def test_everything_that_is_sent_is_counted(local, message):
    await fill(local, 60, make=lambda n: [user("go"), message, result("a"), reply("end")])
    tools = [{"type": "function", "function": {"name": "t", "description": words(400)}}]
    async with Host(local, context_window=8000, system_prompt=words(400), tools=tools) as host:
        context = await chat(host, 60)
    assert size(context) + 800 <= context.estimated_tokens <= 6000


async def test_a_stores_own_counter_decides_what_fits(sqlite_path):
    async with Store.open(sqlite_path, token_counter=lambda _: 100) as store, Host(store) as host:
        await fill(store, 10)
        context = await host.assemble("chat", token_budget=450, compact=False)
    assert context.estimated_tokens == 100 * len(context.messages) <= 450


async def test_the_providers_higher_count_lowers_the_budget(local):
    def counted(context):
        usage = {"prompt_tokens": context.estimated_tokens * 5 // 4, "completion_tokens": 1}
        return {"choices": [{"message": reply("ok"), "finish_reason": "stop"}], "usage": usage}

    await fill(local, 10, make=bulky(100))
    async with Host(local, context_window=8000) as host:
        await run(host, "k", "go", ScriptedModel(counted))
        assert (await chat(host, 10)).token_budget == 4800


async def test_a_five_megabyte_result_is_sent_as_its_two_ends_and_a_reference(local):
    huge = "START " + "line of a log\n" * 380_000 + " END"
    model = ScriptedModel(calls("big"), "read", "again")
    async with Host(local, context_window=8000) as host:
        await run(host, "k", "go", model, tool=lambda _: huge)
        await run(host, "next", "more", model)

    text = model.contexts[1].messages[-1]["content"]
    assert text.startswith("START") and text.endswith("END") and "'big' of turn 'k'" in text
    assert model.contexts[2].messages[:3] == model.contexts[1].messages
    assert (await local.turn("chat", "k")).messages[2]["content"] == huge


async def test_one_turn_of_two_hundred_calls_fits_throughout_and_is_stored_whole(store):
    summaries = []

    async def summariser(request):
        summaries.append(request)
        return f"Progress report {len(summaries)}."

    model = ScriptedModel(*(calls(f"c{n}") for n in range(200)), "end")
    async with Host(store, context_window=8000, summariser=summariser) as host:
        await run(host, "k", "Check them all.", model, tool=lambda call: f"{call.id}: {words(100)}")
        after = await chat(host, 1)

    for number, context in enumerate(model.contexts):
        assert size(context) <= 6000 and context.messages[0]["content"].endswith("Check them all.")
        assert faults("openai-chat", context.messages) == []
        assert not number or context.messages[-1]["content"] == f"c{number - 1}: {words(100)}"
    assert "Progress report" in shown(model.contexts[-1]) and len(summaries) < 30
    assert len(await stored(store)) == 404 and size(after) <= 6000


async def test_five_hundred_parallel_results_are_shortened_until_they_fit(local):
    model = ScriptedModel(calls(*(f"c{n}" for n in range(500))), "end")
    async with Host(local, context_window=64_000) as host:
        await run(host, "k", "go", model, tool=lambda _: words(300))
    assert size(model.contexts[1]) <= 48_000 and len(model.contexts[1].messages) == 502


async def test_a_request_too_large_to_send_word_for_word_is_a_clear_error(local):
    async with Host(local, context_window=4000) as host:
        with pytest.raises(ContextOverflow, match="the budget is 3,000"):
            await run(host, "k", words(3000), ScriptedModel())
        assert size(await chat(host, 1)) <= 3000  # and the conversation is not stuck


async def test_each_request_begins_with_the_previous_one_except_at_rare_compactions(local):
    model = ScriptedModel()
    for n in range(40):
        model.replies += [calls("a"), f"answer {n}"]
        async with Host(local, context_window=16_000) as host:  # so that nothing is remembered
            await run(host, f"t{n}", f"question {n}", model, tool=lambda _, n=n: words(400, n))

    breaks = [
        before.target.session_id != after.target.session_id
        for before, after in pairwise(model.contexts)
        if after.messages[: len(before.messages)] != before.messages
    ]
    assert breaks and all(breaks) and len(breaks) <= 4


async def test_a_turn_limit_keeps_the_summary_and_the_newest_turns(local):
    entries = await fill(local, 12)
    await local.create_successor("chat", summary="Earlier.", first_kept_entry_id=entries[2].id)
    async with Host(local, turn_limit=2) as host:
        messages = (await host.assemble("chat")).messages
    assert "Earlier." in messages[0]["content"] and messages[-4:] == exchange(10) + exchange(11)
    assert len(messages) <= 7


async def test_changing_a_context_changes_no_later_one(local):
    await fill(local, 2, make=bulky(5))
    async with Host(local, tools=[{"name": "t", "input_schema": {}}]) as host:
        for _ in range(3):
            context = await host.assemble("chat")
            assert context.messages == await stored(local) and context.tools[0]["name"] == "t"
            context.messages[1]["tool_calls"][0]["id"] = context.tools[0]["name"] = "changed"


async def test_a_read_only_store_is_assembled_without_being_written(local, sqlite_path):
    await fill(local, 30, make=bulky(200))
    async with Store.open(sqlite_path, read_only=True) as reader, Host(reader) as host:
        context = await host.assemble("chat", token_budget=2000)
    assert size(context) <= 2000 and "[Cleared." in shown(context)


@pytest.mark.parametrize("role", ["user", "system"])
async def test_a_standing_input_that_was_refused_does_not_refuse_later_turns(local, role):
    async with Host(local, context_window=4000) as host:
        with pytest.raises(ContextOverflow):
            await run(host, "k", {"role": role, "content": words(3000)}, None, pin=role == "user")
        assert size(await chat(host, 1)) <= 3000


async def test_an_addition_that_leaves_no_room_gives_way_to_legacy(local):
    async def assemble(*_):
        return AssembleResult(messages=[], system_prompt_addition=words(3000))

    async with Host(local, engine(assemble=assemble), context_window=4000) as host:
        assert "no room" in (await chat(host, 0)).fallback_reason


@pytest.mark.parametrize("choice", ["legacy", "lossless"])
async def test_a_look_without_compaction_changes_nothing_even_in_the_background(local, choice):
    await fill(local, 30, make=bulky(200))
    async with Host(local, choice) as host:
        await host.assemble("chat", context_window=2700, compact=False)
    assert len(await local.sessions("chat")) == 1


@pytest.mark.parametrize("choice", ["legacy", "lossless", "retrieval"])
async def test_a_small_budget_for_one_assembly_shrinks_that_context_alone(local, choice):
    await fill(local, 30, make=bulky(200))
    async with Host(local, choice) as host:
        small = await host.assemble("chat", prompt="Which?", token_budget=5000)
        await host.idle()
        assert (await host.assemble("chat")).messages == await stored(local)
    assert size(small) <= 5000 and "[Cleared." in shown(small)

    async with Host(local, choice, token_budget=5000) as host:
        await host.assemble("chat", token_budget=5000)
    assert len(await local.sessions("chat")) > 1
