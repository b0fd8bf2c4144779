"""Signed reasoning is sent only with the request that it was made from."""

import io
from itertools import count

import pytest

from engines import Host, Pruning
from engines.testing import ScriptedModel
from tests.support.agents import run, words
from tests.support.messages import calls, reply, result, user
from transcript import Store, exchange

_numbers = count()


def thought(*blocks, **fields):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": f"s{next(_numbers)}"}
    said = blocks or [{"type": "text", "text": "Done."}]
    return {"role": "assistant", "content": [thinking, *said], **fields}


def use(name):
    return {"type": "tool_use", "id": name, "name": "read", "input": {}}


def thinking(context):
    """For each reply, whether it has its reasoning."""
    replies = [each for each in context.messages if each["role"] == "assistant"]
    return ["'thinking'" in str(each) or "reasoning_content" in each for each in replies]


async def think(host, key, **options):
    await run(host, key, f"Question {key}", model := ScriptedModel(thought()), **options)
    return thinking(model.contexts[0])


async def test_it_holds_across_hosts_until_the_prefix_changes_and_then_stays_out(store, other):
    async with Host(store, dialect="anthropic") as one, Host(other, dialect="anthropic") as two:
        assert await think(one, "1", system_prompt="A") == []
        assert await think(two, "2", system_prompt="A") == [True]
        assert await think(one, "3", system_prompt="A") == [True, True]
        await run(two, "4", "No thought", ScriptedModel("Done."), system_prompt="B")
        assert await think(two, "5", system_prompt="A") == [False] * 4
        assert await think(one, "6", system_prompt="A") == [False] * 4 + [True]
    calls_made = await store.calls.list("chat")
    assert ["changed-prefix" in call.repairs for call in calls_made] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("change", [{"model": "b"}, {"tools": [{"name": "t", "input_schema": {}}]}])
async def test_another_model_or_tool_list_voids_it(local, change):
    async with Host(local, dialect="anthropic", model="a") as host:
        await think(host, "1")
        assert await think(host, "2", **change) == [False]


async def test_what_precedes_an_edit_keeps_its_reasoning(local):
    async with Host(local, dialect="anthropic") as host:
        for key in "123":
            await think(host, key)
        assert await think(host, "4", replaces="3") == [True, True]
        assert await think(host, "5") == [True] * 3


async def test_pruning_ends_signed_reasoning_and_later_replies_keep_theirs(local):
    model = ScriptedModel(*[thought(use(f"t{n}")) for n in range(5)], thought())
    async with Host(local, dialect="anthropic", context_window=40_000) as host:
        await run(host, "k", "Go", model, tool=lambda call: words(1_000))
    async with Host(local, dialect="anthropic", token_budget=15_000) as host:
        assert await think(host, "fits") == [True] * 6
    async with Host(
        local, dialect="anthropic", token_budget=15_000, pruning=Pruning(ttl=0)
    ) as host:
        assert await think(host, "next") == [False] * 7
        assert await think(host, "last") == [False] * 7 + [True]


async def test_old_signed_reasoning_goes_before_anything_is_summarised(local):
    def pondering(n):
        message = thought(use(f"t{n}"))
        message["content"][0]["thinking"] = words(1_000, n)
        return message

    model = ScriptedModel(*map(pondering, range(12)), thought())
    async with Host(local, dialect="anthropic", token_budget=20_000) as host:
        await run(host, "k", "Go", model)
    assert thinking(model.contexts[-1]) == [False] * 10 + [True] * 2


async def test_origins_survive_an_export(local, tmp_path):
    async with Host(local, dialect="anthropic", system_prompt="A") as host:
        await think(host, "1")
    await exchange.export(local, ["chat"], out := io.BytesIO())
    (path := tmp_path / "export.jsonl").write_bytes(out.getvalue())
    async with Store.open(tmp_path / "moved.db") as moved, Host(moved) as host:
        assert [each async for each in exchange.import_paths(moved, [path])]
        assert thinking(await host.assemble("chat", system_prompt="A")) == [True]
        assert thinking(await host.assemble("chat", system_prompt="B")) == [False]


@pytest.mark.parametrize(("model", "kept"), [("claude-x-4-0", True), ("claude-x-4-5", False)])
async def test_a_reply_with_no_origin_goes_by_its_model_and_by_compactions(local, model, kept):
    named = {"model": "claude-x-4-20250514"}
    history = [user("a"), thought(**named), user("b"), thought(use("t"), **named), result("t")]
    stored = await local.commit_turn("chat", history, advancement_key="k")
    async with Host(local, dialect="anthropic", model=model) as host:
        assert thinking(await host.assemble("chat")) == [kept, True]
        await local.create_successor("chat", summary="a", first_kept_entry_id=stored.entries[2].id)
        assert thinking(await host.assemble("chat")) == [False]


async def test_unsigned_reasoning_stays_with_its_reply_for_the_model_that_made_it(local):
    script = ScriptedModel(calls("c") | {"reasoning_content": "Hm."}, reply("Done."))
    async with Host(local, model="qwen") as host:
        turn = await run(host, "k", "Go", script)
        kept = turn.result.entries[0].id
        await local.create_successor("chat", summary="Before.", first_kept_entry_id=kept)
        assert thinking(await host.assemble("chat", system_prompt="New.")) == [True, False]
        assert thinking(await host.assemble("chat", model="gpt-5")) == [False, False]
        filled = await host.assemble("chat", model="deepseek-v4-pro")
    assert [each.get("reasoning_content") for each in filled.messages] == [None, " ", None, " "]
