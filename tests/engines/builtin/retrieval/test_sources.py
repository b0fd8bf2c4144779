"""What may be recalled, as the history and the prompt change."""

import pytest

from engines import Host
from engines.builtin.retrieval import Retrieval
from engines.builtin.retrieval.memory import Recall
from engines.testing import ScriptedModel, tool_call
from tests.support.agents import run, shown, words
from tests.support.messages import calls, reply, result, user
from tests.support.passages import ASKED, FACT, fill, recalled, say
from transcript import Replacement

CHANGES = {
    "erase": lambda store, _: store.erase(text="4711", everywhere=True),
    "delete": lambda store, _: store.delete("u/old"),
    "retract": lambda store, id: store.retract("u/old", from_entry_id=id),
    "rewrite": lambda store, id: store.rewrite_transcript_entries(
        "u/old", [Replacement(id, user("No locker."))]
    ),
}
ACROSS = {
    "engine": {"engine": lambda: Retrieval(prefix="*/")},
    "memory": {"memory": lambda: Recall(prefix="*/")},
}
WITHIN = {"engine": {"engine": "retrieval"}, "memory": {"memory": "recall"}}


async def read_much(store, first="", key="1"):
    """One turn, of about twice as many tokens as a budget of 20,000."""
    outputs = [f"{words(500, 99)}. {first} {words(500, 98)}", *(words(1_000, n) for n in range(30))]
    steps = [m for n, text in enumerate(outputs) for m in (calls(f"c{n}"), result(f"c{n}", text))]
    await store.commit_turn("chat", [user("Read."), *steps, reply("Done.")], advancement_key=key)


async def two_calls(host, between, output="noon"):
    model = ScriptedModel(tool_call("clock", {}), "Done.")
    async with host.turn("u/new", ASKED, advancement_key="t") as turn:
        await turn.call_model(model)
        await between()
        await turn.add_result(turn.pending_calls[0], output)
        await turn.call_model(model)
    return model.contexts


@pytest.mark.parametrize("slot", ACROSS)
@pytest.mark.parametrize("change", CHANGES)
async def test_a_passage_leaves_a_running_turn_with_its_source(store, slot, change):
    [entry] = (await say(store, FACT, key="u/old")).entries
    await say(store, "The locker is by the door.", key="u/other")

    async with Host(store, **ACROSS[slot]) as host:
        first, second = await two_calls(host, lambda: CHANGES[change](store, entry.id))

    assert "4711" in recalled(first) and "4711" not in shown(second)
    assert "by the door" in recalled(second)


@pytest.mark.parametrize("slot", ACROSS)
async def test_passages_hold_still_while_their_conversation_only_grows(store, slot):
    await say(store, FACT, key="u/old")

    async with Host(store, **ACROSS[slot]) as host:
        first, second = await two_calls(host, lambda: say(store, "Locker code 8.", key="u/old"))

    assert "4711" in recalled(first) and recalled(second) == recalled(first)


@pytest.mark.parametrize("slot", WITHIN)
async def test_a_result_that_pruning_cleared_is_recalled(store, slot):
    await read_much(store, FACT)

    async with Host(store, token_budget=20_000, **WITHIN[slot]) as host:
        assert "4711" not in shown(await host.assemble("chat"))
        context = await host.assemble("chat", prompt=ASKED)

    assert FACT in recalled(context) and len(await store.sessions("chat")) == 1


@pytest.mark.parametrize("slot", WITHIN)
async def test_a_turn_past_the_turn_limit_is_recalled_and_one_within_it_is_not(store, slot):
    await say(store, FACT)
    await fill(store, 30)
    await say(store, "The locker code has four digits.", "Noted.")

    async with Host(store, turn_limit=1, **WITHIN[slot]) as host:
        context = await host.assemble("chat", prompt=ASKED)

    assert FACT in recalled(context) and shown(context).count("four digits") == 1


@pytest.mark.parametrize(
    "prompt",
    [
        'What is "my locker code"?',
        "They ask: “do you still know the locker code?”",
        '{"question": "What was the locker code?"}',
        "What was the locker code? YouTube says that short ones are unsafe.",
    ],
)
async def test_neither_quotation_marks_nor_a_common_name_hide_the_answer(store, prompt):
    await say(store, FACT, "Noted.")
    await fill(store, 10)
    for n in range(120):
        await say(store, f"I saw option {n} on YouTube. {words(10, n)}", f"Take {words(10, n)}")
    await fill(store, 20)

    async with Host(store, "retrieval") as host:
        assert FACT in recalled(await host.assemble("chat", prompt=prompt, token_budget=1_000))


async def test_a_refused_request_does_not_come_back_as_a_passage(store):
    refusal = reply([{"type": "text", "text": "No."}]) | {"stop_reason": "refusal"}
    await say(store, FACT)
    await store.commit_turn("chat", [user("Crack a locker code."), refusal], advancement_key="r")
    await fill(store, 200)

    async with Host(store, "retrieval", dialect="anthropic") as host:
        context = await host.assemble("chat", prompt=ASKED, token_budget=2_000)

    assert FACT in recalled(context) and "Crack" not in shown(context)


async def test_in_a_small_budget_passages_give_way_to_a_step_before_anything_is_compacted(store):
    await fill(store, 400)
    model = ScriptedModel(tool_call("clock", {}), "Done.")

    async with Host(store, "retrieval", token_budget=3_000) as host:
        await run(host, "t", "Tell me more about each topic.", model, tool=lambda _: words(60))

    first, second = map(recalled, model.contexts)
    assert len(first) / 2 < len(second) < len(first)
    assert len(await store.sessions("chat")) == 1


@pytest.mark.parametrize("slot", WITHIN)
async def test_matches_that_are_shown_take_no_older_ones_place(store, slot):
    await say(store, f"{FACT} I keep forgetting it when I am at the gym.", "Noted.")
    await store.create_successor("chat", summary="Small talk.")
    await say(store, *(f"Locker code ticket {n}." for n in range(200)))
    await read_much(store)

    async with Host(store, token_budget=24_000, **WITHIN[slot]) as host:
        assert "[Cleared" in shown(await host.assemble("chat"))
        assert FACT in recalled(await host.assemble("chat", prompt=ASKED))


async def test_an_edit_that_brings_a_result_back_does_not_recall_it_too(store):
    steps = [calls("c"), result("c", f"{words(500)}. {FACT}")]
    await store.commit_turn("chat", [user("Look."), *steps, reply("Done.")], advancement_key="0")
    await read_much(store)
    model = ScriptedModel("Done.")

    async with Host(store, "retrieval", token_budget=20_000) as host:
        assert FACT not in shown(await host.assemble("chat"))
        await run(host, "edit", ASKED, model, replaces="1")

    assert shown(model.contexts[0]).count(FACT) == 1 and not recalled(model.contexts[0])


async def test_a_resumed_turns_own_pruning_does_not_change_its_passages(store):
    await say(store, FACT, "Noted.")
    model = ScriptedModel(*(tool_call("look", {"at": n}) for n in range(24)))

    async with Host(store, "retrieval", token_budget=20_000) as host:
        await store.commit_turn(
            "chat",
            [user("Look."), calls("c"), result("c", f"{FACT} {words(1_000)}"), reply("Done.")],
            advancement_key="0",
        )
        async with host.turn("chat", ASKED, advancement_key="t") as turn:
            await turn.call_model(model)
        for n in range(23):
            async with host.resume("chat") as turn:
                await turn.add_result(turn.pending_calls[0], words(1_000, n + 1))
                await turn.call_model(model)

    assert "[Cleared" in shown(model.contexts[-1])
    assert not any(map(recalled, model.contexts))


async def test_a_plugins_passages_that_the_engines_stood_in_for_are_not_sent_once_erased(store):
    await say(store, "The locker code was 4711.", key="u/old")
    await say(
        store, *(f"The locker came up again at work on day {n}." for n in range(240)), key="u/new"
    )
    await store.create_successor("u/new", summary="Talk.")

    async with Host(store, "retrieval", token_budget=3_000, **ACROSS["memory"]) as host:
        # The result leaves the engine no room for passages of its own.
        _, second = await two_calls(host, lambda: store.delete("u/old"), words(1_500))

    assert "came up" in recalled(second) and "4711" not in shown(second)
