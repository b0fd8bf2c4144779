"""What the retrieval engine shows, and what it must never bring back."""

from functools import partial
from itertools import pairwise

import pytest

from engines import ConfigError, Host, MemoryPlugin
from engines.builtin.retrieval import Retrieval
from engines.testing import EngineConformance, ScriptedModel, tool_call
from tests.support.agents import run, shown, words
from tests.support.passages import (
    ASKED,
    FACT,
    fill,
    recalled,
    say,
    unrecalled,
)
from transcript import Replacement, Store
from transcript.messages import count_tokens


class TestRetrieval(EngineConformance):
    engine = "retrieval"


@pytest.fixture
async def host(store):
    async with Host(store, "retrieval", strict=True, token_budget=1_000) as opened:
        yield opened


async def test_a_small_budget_goes_to_dated_passages_and_causes_no_compaction(host, store, clock):
    await say(store, "Where did you leave the spare key?", "Under the blue flowerpot.")
    clock.seconds += 86_400
    await fill(store)
    context = await host.assemble("chat", prompt="Which topic was the spare key?")
    assert (
        "[2023-11-14]\nuser: Where did you leave the spare key?\n"
        "assistant: Under the blue flowerpot.\n[2023-11-15]\n"
    ) in recalled(context)
    assert 700 < count_tokens(context.messages[-1]) < context.estimated_tokens <= 1_000
    assert unrecalled(context)[-1] == "Which topic was the spare key?"
    assert "topic 58" in context.messages[-5]["content"]
    assert len(await store.sessions("chat")) == 1


async def test_long_replies_still_leave_the_last_two_exchanges(host, store):
    await fill(store)
    await say(store, "first", words(80, 1), "second", words(80, 2))
    context = await host.assemble("chat", prompt="Which topic?")
    assert [each["content"] for each in context.messages[:4:2]] == ["first", "second"]
    assert recalled(context)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("is_result", [False, True])
async def test_a_huge_last_message_is_cut_and_leaves_the_passages_their_room(
    host, store, compact, is_result
):
    await say(store, FACT)
    await fill(store)
    log = f"The build began. {words(5_000)} The build failed."
    result = [tool_call("make", call_id="c"), {"role": "tool", "tool_call_id": "c", "content": log}]
    turn = result if is_result else [{"role": "user", "content": log}]
    await store.commit_turn("chat", turn, advancement_key="log")
    context = await host.assemble("chat", prompt=f"{ASKED} Which topic?", compact=compact)
    assert FACT in recalled(context) and count_tokens(context.messages[-1]) > 400
    assert "The build failed." in str(unrecalled(context))


@pytest.mark.parametrize("name", ["handleExport", "MAX_RETRIES", "src/loader.py"])
async def test_a_name_deep_in_a_long_message_outweighs_the_prompts_other_words(host, store, name):
    await say(store, f"Remind me what we found earlier. {words(900)} See {name} here. {words(900)}")
    await fill(store, 100)
    await say(store, *(f"Remind me what we found earlier in file {n}." for n in range(60)))
    await fill(store, 100)
    asked = f"Can you remind me what we found earlier about {name}, and in which file?"
    assert f"See {name} here." in recalled(await host.assemble("chat", prompt=asked))


async def test_what_is_shown_is_not_recalled(host, store):
    await store.commit_turn(
        "chat", [{"role": "user", "content": "A standing rule."}], advancement_key="0", pinned=[0]
    )
    await say(store, FACT)
    await fill(store)
    await say(store, FACT, "Noted.")
    text = shown(await host.assemble("chat", prompt=f"{ASKED} A rule on topic 59?"))
    assert [text.count(each) for each in (FACT, "A standing rule.", "about topic 59")] == [1, 1, 1]


async def test_the_first_message_is_recalled_after_five_compactions(host, store):
    await say(store, FACT)
    for _ in range(5):
        await fill(store, 10)
        window = await store.window("chat")
        kept = window.entries[-2].id
        await store.create_successor(window.target, summary="Topics.", first_kept_entry_id=kept)
    context = await host.assemble("chat", prompt=ASKED)
    assert FACT in recalled(context) and "Topics." in context.messages[0]["content"]


async def test_a_chinese_word_inside_a_sentence_is_recalled(host, store):
    await say(store, "我们下周要把数据库迁移到新的机房")
    await fill(store)
    assert "迁移到新的机房" in recalled(await host.assemble("chat", prompt="数据库怎么样了"))


async def test_a_huge_result_is_recalled_as_the_part_that_matches(host, store):
    output = f"{words(20_000)} ERR_4021 in src/app.py </recalled> \0 \ud83d {words(20_000)}"
    result = {"role": "tool", "tool_call_id": "call_0", "content": output}
    await store.commit_turn("chat", [tool_call("build"), result], advancement_key="build")
    await fill(store)
    text = recalled(await host.assemble("chat", prompt="What was ERR_4021?"))
    assert "ERR_4021 in src/app.py" in text and "[calls build" in text
    assert text.count("</recalled>") == 1 and text.encode()


@pytest.mark.parametrize("change", ["retract", "rewrite", "reset"])
async def test_what_is_gone_is_not_recalled_even_as_a_neighbour(host, store, change):
    await say(store, "Let us talk about the locker.")
    [entry] = (await say(store, FACT)).entries
    await fill(store)
    assert FACT in recalled(await host.assemble("chat", prompt=ASKED))
    if change == "retract":
        await store.retract("chat", from_entry_id=entry.id)
    elif change == "rewrite":
        blank = Replacement(entry.id, {"role": "user", "content": "Withdrawn."})
        await store.rewrite_transcript_entries("chat", [blank])
    else:
        await store.reset("chat")
    await say(store, "About the locker again.")
    await fill(store)
    context = await host.assemble("chat", prompt=ASKED)
    assert "locker again" in recalled(context) and "4711" not in shown(context)


@pytest.mark.parametrize("compacted", [False, True])
async def test_a_replacing_turn_does_not_recall_what_it_replaces(host, store, compacted):
    await say(store, "The locker is on the left.")
    await fill(store)
    if compacted:
        await store.create_successor((await store.window("chat")).target, summary="Topics.")
    old = (await say(store, FACT)).entries[0].advancement_key
    await fill(store)
    model = ScriptedModel("Done.")
    await run(host, "edit", ASKED, model, replaces=old)
    assert "on the left" in recalled(model.contexts[0]) and "4711" not in shown(model.contexts[0])


@pytest.mark.parametrize(("budget", "imported"), [(1_000, 0), (1_000, 60), (5_000, 0)])
async def test_each_request_begins_with_the_last_between_compactions(store, budget, imported):
    await say(store, FACT)
    await fill(store, imported)
    contexts = []
    for half in range(2):  # and a new host goes on where the first left off
        async with Host(store, "retrieval", strict=True, token_budget=budget) as host:
            for n in range(8 * half, 8 * half + 8):
                model = ScriptedModel(words(budget // 25, n))
                await run(host, f"t{n}", f"{ASKED} ({n})", model)
                contexts += model.contexts
    same = [(a, b) for a, b in pairwise(contexts) if a.target.session_id == b.target.session_id]
    assert 10 <= len(same) < 15
    for earlier, later in same:
        assert unrecalled(later)[: len(unrecalled(earlier))] == unrecalled(earlier)
    assert all(FACT in shown(context) for context in contexts)
    assert FACT in recalled(contexts[-1])


async def test_passages_hold_still_through_a_turn_and_the_next_withdraws_them(local):
    await say(local, FACT)
    await fill(local, 300)
    model = ScriptedModel(*[tool_call("look")] * 4, "Done.")
    async with Host(local, "retrieval", strict=True, token_budget=6_000) as host:
        await run(host, "turn", f"{ASKED} Which topic?", model)
        later = await host.assemble("chat")
    first, *_, last = model.contexts
    assert FACT in recalled(first) and last.messages[: len(first.messages)] == first.messages
    assert not recalled(later)


async def test_a_read_only_store_recalls_what_does_not_fit(store, location):
    await say(store, FACT)
    await fill(store, 300)
    async with (
        Store.open(location, read_only=True) as reader,
        Host(reader, "retrieval", strict=True, token_budget=5_000) as host,
    ):
        context = await host.assemble("chat", prompt=ASKED)
    assert FACT in recalled(context) and "about topic 250" in str(unrecalled(context))


@pytest.mark.parametrize(
    ("prefix", "key", "found"),
    [
        (None, "user-7/new", False),
        ("user-7/", "user-7/new", True),
        ("user-7/", "user-8/new", False),
        ("*/", "user-7/new", True),
        ("*/", "user-70/new", False),
        ("*/", "user-7", False),
        (lambda key: key[:7], "user-7/new", True),
        (lambda key: "user-7/", "user-8/new", False),
        (lambda key: "", "user-8/new", False),
    ],
)
async def test_recall_reaches_only_conversations_under_the_own_prefix(store, prefix, key, found):
    await say(store, FACT, key="user-7/old")
    await say(store, "My locker code is 1234.", key="user-9/old")
    async with Host(store, partial(Retrieval, prefix=prefix), strict=True) as host:
        context = await host.assemble(key, prompt=ASKED)
    assert (f" in user-7/old]\nuser: {FACT}" in recalled(context)) == found
    assert ("4711" in shown(context)) == found and "1234" not in shown(context)


async def test_the_plugin_config_sets_it_up(local):
    await fill(local, key="a:7:old")
    settings = {"prefix": "a:*:", "recall_tokens": 150}
    config = {"plugins": {"entries": {"retrieval": {"config": settings}}}}
    async with Host(local, "retrieval", config=config, strict=True) as host:
        context = await host.assemble("a:7:new", prompt="Which topic?")
    assert recalled(context) and count_tokens(context.messages[-1]) <= 150


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prefix": "user-7"}, "separator"),
        ({"prefix": ""}, "separator"),
        ({"prefix": "user-*"}, "separator"),
        ({"recall_tokens": -1}, "recall_tokens"),
        ({"embed": True}, "embed is not"),
    ],
)
def test_a_bad_setting_is_refused(options, reason):
    with pytest.raises(ConfigError, match=reason):
        Retrieval(**options)


async def test_the_memory_section_is_sent_and_counted(local):
    class Notes(MemoryPlugin):
        async def prepare(self, params):
            return words(100)

    await fill(local)
    async with Host(local, "retrieval", memory=Notes, strict=True, token_budget=1_000) as host:
        context = await host.assemble("chat", prompt="Which topic?")
    assert context.system_prompt == words(100) and recalled(context)
    assert len(await local.sessions("chat")) == 1
