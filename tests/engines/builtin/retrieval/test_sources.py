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


async def two_calls(host, between):
    model = ScriptedModel(tool_call("clock", {}), "Done.")
    async with host.turn("u/new", ASKED, advancement_key="t") as turn:
        await turn.call_model(model)
        await between()
        await turn.add_result(turn.pending_calls[0], "noon")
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
    outputs = [f"{words(500, 99)}. {FACT} {words(500, 98)}", *(words(1_000, n) for n in range(30))]
    steps = [m for n, text in enumerate(outputs) for m in (calls(f"c{n}"), result(f"c{n}", text))]
    await store.commit_turn("chat", [user("Read."), *steps, reply("Done.")], advancement_key="1")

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
    await say(store, FACT, "Noted.")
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
