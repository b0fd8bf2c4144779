"""What gives way when a tool loop outgrows the budget, and what stays."""

import json
from itertools import pairwise

import pytest

from engines import AssembleResult, Host, Pruning
from engines.testing import ScriptedModel
from tests.support.agents import chat, engine, run, shown, words
from tests.support.messages import calls, reply, result, user
from tests.support.providers import faults
from tests.support.stores import stored
from transcript import Replacement
from transcript.messages import DIALECTS, dialect_of, text_of

BUDGET = 20_000
ENGINES = "legacy", "lossless", "retrieval"


def code(name, lines=100):
    """About eleven tokens a line."""
    return "\n".join(f"{name}_{n} = compute({name!r}, {n})" for n in range(lines))


def step(call_id, name, output="done", **arguments):
    return [calls(call_id, name=name, arguments=json.dumps(arguments)), result(call_id, output)]


def looks(numbers, lines=100):
    return [
        each for n in numbers for each in step(f"c{n}", "look", code(f"f{n}", lines), at=f"f{n}")
    ]


async def commit(store, *steps, key="work"):
    turn = [user(f"Do the {key}."), *steps, reply("Done.")]
    return await store.commit_turn("chat", turn, advancement_key=key)


def holds(context, text):
    return json.dumps(text)[1:-1] in shown(context) or any(
        text in call.arguments.values()
        for message in context.messages
        for call in dialect_of(message).calls(message)
    )


def whole(context, numbers, lines=100):
    return [n for n in numbers if holds(context, code(f"f{n}", lines))]


async def assembled(store, choice="legacy", **options):
    async with Host(store, choice, **{"token_budget": BUDGET} | options) as host:
        context = await host.assemble("chat")
    assert faults("openai-chat", context.messages) == []
    return context


async def play(host, steps, key="work"):
    """One turn that takes these steps. Returns what the model saw."""
    outputs = {each["tool_call_id"]: each["content"] for each in steps[1::2]}
    model = ScriptedModel(*steps[::2], "Done.")
    await run(host, key, f"Do the {key}.", model, tool=lambda call: outputs[call.id])
    for context in model.contexts if not any("reasoning_content" in s for s in steps) else ():
        assert faults("openai-chat", context.messages) == []
    return model.contexts


async def whole_window(_, params):
    return AssembleResult(messages=params.messages)


@pytest.mark.parametrize("choice", ["legacy", engine(assemble=whole_window)])
async def test_the_oldest_results_go_in_one_round_that_any_host_repeats(store, choice):
    await commit(store, *looks(range(24)))
    before, first = await stored(store), await assembled(store, choice)
    await commit(store, *looks([30, 31]), key="rest")  # a new round would now reach further
    second = await assembled(store, choice)

    kept = whole(first, range(24))
    assert kept == list(range(kept[0], 24)) and 5 < len(kept) < 12
    assert 0.4 * BUDGET < first.estimated_tokens <= 0.5 * BUDGET
    assert second.messages[: len(first.messages)] == first.messages
    assert (await stored(store))[: len(before)] == before and len(await store.sessions("chat")) == 1


async def test_a_result_stays_while_later_calls_name_its_subject(local):
    source = step("a", "look", code("main"), at="main.py")
    await commit(local, *source, *looks(range(22)), *step("b", "check", file="main.py"))
    context = await assembled(local)
    assert holds(context, code("main")) and not whole(context, range(10))


async def test_a_setting_that_every_call_has_is_no_subject(local):
    steps = [step(f"c{n}", "ab"[n % 2], code(f"f{n}"), at=f"f{n}", cwd="/src") for n in range(24)]
    await commit(local, *(each for pair in steps for each in pair))
    assert (await assembled(local)).estimated_tokens <= 0.5 * BUDGET


@pytest.mark.parametrize(
    "later",
    [
        step("b", "look", code("new"), at="main.py"),
        step("b", "print", "\n".join(f"{n}\t{x}" for n, x in enumerate(code("old").split("\n")))),
    ],
    ids=["the same call", "the same lines"],
)
async def test_a_superseded_result_goes_before_older_ones(local, later):
    first = step("a", "look", code("old"), at="main.py")
    await commit(local, *looks(range(20)), *first, *later, *looks([20, 21], lines=1))
    context = await assembled(local)
    assert context.messages[42]["content"].startswith("[Cleared.") and whole(context, [18, 19])
    assert context.messages[43:45] == later


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "anthropic", "openclaw"])
async def test_old_arguments_are_shortened_and_stay_json(local, dialect):
    steps = [m for n in range(24) for m in step(f"c{n}", "put", at=f"f{n}", text=code(f"f{n}"))]
    family = DIALECTS[dialect]
    await commit(local, *(each for message in steps for each in family.portable(message)))
    async with Host(local, token_budget=BUDGET, dialect=dialect) as host:
        context = await host.assemble("chat")

    sent = [call.arguments for message in context.messages for call in family.calls(message)]
    assert [each["at"] for each in sent] == [f"f{n}" for n in range(24)]
    assert sent[0]["text"].startswith("f0_0 =") and "characters left out" in sent[0]["text"]
    assert [each["text"] for each in sent[-6:]] == [code(f"f{n}") for n in range(18, 24)]
    assert len(await local.sessions("chat")) == 1


async def test_an_argument_that_quotes_earlier_text_goes_before_what_replaced_it(local):
    change = step("b", "swap", old=code("old"), new=code("new"))
    await commit(
        local, *step("a", "look", code("old")), *looks(range(18)), *change, *looks([20, 21])
    )
    context = await assembled(local)
    assert holds(context, code("new")) and whole(context, [17]) and not holds(context, code("old"))


async def test_one_of_several_results_in_a_message_can_stay(local):
    family = DIALECTS["anthropic"]
    both = [*step("a", "look", code("main"), at="main.py"), *step("b", "look", code("other"))]
    both = [family.join([family.portable(m)[0] for m in both[n::2]]) for n in (0, 1)]
    rest = [*looks(range(22)), *step("z", "check", file="main.py")]
    await commit(local, *both, *(family.portable(message)[0] for message in rest))
    async with Host(local, token_budget=BUDGET) as host:
        kept, cleared = family.results((await host.assemble("chat")).messages[2])
    assert kept.text == code("main") and cleared.text.startswith("[Cleared.")


@pytest.mark.parametrize(("model", "shortened"), [("qwen", True), ("deepseek-v4-pro", False)])
async def test_old_unsigned_reasoning_is_shortened_first_unless_its_maker_needs_it(
    local, model, shortened
):
    steps = looks(range(14), lines=30)
    for n, message in enumerate(steps[::2]):
        message["reasoning_content"] = words(600, n)
    async with Host(local, token_budget=BUDGET, model=model) as host:
        last = (await play(host, steps))[-1]
        other = await host.assemble("chat", model="gpt-5")

    thoughts = [each["reasoning_content"] for each in last.messages if each.get("tool_calls")]
    assert any("left out" in each for each in thoughts) == shortened
    assert thoughts[-1] == words(600, 13) and "reasoning_content" not in shown(other)
    assert not shortened or len(whole(last, range(14), lines=30)) == 14


async def test_a_large_result_is_sent_whole_up_to_two_fifths_of_the_window(local):
    texts = code("large", 1_000), "报告的数字" * 8_000
    for key, text in zip("ab", texts, strict=True):
        async with Host(local, context_window=32_000) as host:
            model = ScriptedModel(calls(key), "Done.")
            await run(host, key, "Read.", model, conversation=key, tool=lambda _, text=text: text)
        context = model.contexts[1]
        assert holds(context, text) == (key == "a") and 10_000 < context.estimated_tokens < 13_500


async def test_a_result_that_does_not_fit_whole_keeps_its_ends(local):
    await commit(local, *looks(range(8), lines=300))
    texts = [each["content"] for each in (await assembled(local)).messages[2::2]]
    assert any("_0 =" in t[:9] and t.endswith("299)") and len(t) <= 3_000 for t in texts)


async def test_pruning_that_is_not_needed_waits_until_the_cache_has_lapsed(local):
    await commit(local, *looks(range(14)))

    async def oldest(**pruning):
        async with Host(local, token_budget=BUDGET, pruning=Pruning(**pruning)) as host:
            return (await host.assemble("chat", compact=False)).messages[2]["content"]

    assert await oldest() == code("f0")
    assert (await oldest(ttl=0)).startswith("[Cleared.")
    for spared in ({"enabled": False}, {"deny": ["look"]}, {"allow": ["put"]}):
        assert await oldest(ttl=0, **spared) == code("f0")


async def test_without_hard_clear_every_result_keeps_its_ends(local):
    await commit(local, *looks(range(8), lines=300))
    async with Host(local, token_budget=24_000, pruning=Pruning(hard_clear=False)) as host:
        context = await host.assemble("chat", compact=False)
    assert "[Cleared." not in shown(context) and context.messages[2]["content"].startswith("f0_0")
    assert len(context.messages[2]["content"]) <= 3_000


async def test_what_was_cleared_comes_back_when_a_compaction_has_made_room(local):
    entries = (await commit(local, *looks(range(24)))).entries
    assert not whole(await assembled(local), [12])
    await local.create_successor("chat", summary="Earlier.", first_kept_entry_id=entries[25].id)
    assert whole(await assembled(local), range(24)) == list(range(12, 24))


async def test_a_new_result_is_sent_whole_although_the_same_one_was_cleared(local):
    async with Host(local, token_budget=BUDGET) as host:
        async with host.turn("chat", "Go", advancement_key="k") as turn:
            await turn.add(looks(range(24)))
            assert not whole(await turn.assemble(), [0])
            await turn.discard()
        assert whole((await play(host, looks([0])))[-1], [0])


def long_task(count=90):
    """The plan is written first, and named again every few steps."""
    steps = step("plan", "put", at="plan.md", text=code("plan", 200))
    for n in range(count):
        named = step(f"t{n}", "tick", file="plan.md", item=n)
        steps += looks([n], lines=60) + named * (n % 4 == 3)
    for message in steps[::2]:
        message["content"] = words(30)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("choice", ENGINES)
@pytest.mark.parametrize("per_turn", [10, 1_000], ids=["many turns", "one turn"])
async def test_a_text_in_use_outlasts_the_summaries_that_cover_it(local, choice, per_turn):
    steps, contexts = long_task(), []
    async with Host(local, choice, token_budget=BUDGET, strict=True) as host:
        for at in range(0, len(steps), per_turn):
            contexts += await play(host, steps[at : at + per_turn], key=f"part {at}")

    assert "<summary>" in shown(contexts[-1]) and not whole(contexts[-1], range(40), lines=60)
    assert all(holds(context, code("plan", 200)) for context in contexts[1:])
    assert all(context.estimated_tokens > 0.4 * BUDGET for context in contexts[20:])
    changes = [a for a, b in pairwise(contexts) if b.messages[:9] != a.messages[:9]]
    assert len(changes) < 20


async def carried_plan(store):
    steps = long_task(60)
    async with Host(store, token_budget=BUDGET) as host:
        for at in range(0, len(steps), 20):
            last = (await play(host, steps[at : at + 20], key=f"part {at}"))[-1]
    assert holds(last, code("plan", 200)) and len(await store.sessions("chat")) > 1
    return last, await store.entry("chat", 2)


async def test_any_host_carries_the_same_steps_and_the_record_has_them(store, other):
    last, _ = await carried_plan(store)
    assert (await assembled(other)).messages[: len(last.messages)] == last.messages
    [call] = await store.calls.list("chat", limit=1)
    assert (await store.calls.request("chat", call.number)).messages == last.messages


@pytest.mark.parametrize("change", ["rewrite", "erase", "reset", "compact"])
async def test_a_carried_step_follows_the_log(store, change):
    _, entry = await carried_plan(store)
    async with Host(store, token_budget=BUDGET) as host:
        assert "plan_99 =" in shown(await host.assemble("chat"))
        if change == "rewrite":
            new = step("plan", "put", at="plan.md", text=code("other", 200))[0]
            await store.rewrite_transcript_entries("chat", [Replacement(entry.id, new)])
        elif change == "erase":
            await store.erase(text="plan_99 =", conversation="chat")
        elif change == "reset":
            await store.reset("chat")
        else:
            await host.compact("chat", force=True)
        assert "plan_99 =" not in shown(await host.assemble("chat"))


async def test_a_repair_reaches_carried_steps(local):
    await carried_plan(local)

    def no_tools(context):
        if any(message["role"] == "tool" for message in context.messages):
            raise RuntimeError("400 This model takes no tool results.")
        return "Fine."

    async with Host(local, token_budget=BUDGET) as host:
        await run(host, "k", "Go on.", ScriptedModel(*[no_tools] * 11))
        assert [repair.kind for repair in await host.repairs("chat")] == ["only-text"]


async def test_steps_that_nothing_names_any_more_are_left_to_the_summary(local):
    await carried_plan(local)
    async with Host(local, token_budget=BUDGET) as host:
        for n in range(90):
            await run(host, f"talk {n}", words(100, n), ScriptedModel(words(100, n + 1)))
        assert not any(each["role"] == "tool" for each in (await chat(host, 0)).messages)


@pytest.mark.parametrize("choice", ENGINES)
async def test_a_placeholder_says_where_a_result_is_only_if_a_tool_can_read_it(local, choice):
    async with Host(local, choice, token_budget=BUDGET) as host:
        context = (await play(host, looks(range(24))))[-1]
    note = next(text for text in map(text_of, context.messages) if text.startswith("[Cleared."))
    if choice == "lossless":
        assert "'c0' of turn 'work'" in note and "history_result" in note
        assert "history_result" in json.dumps(context.tools)
    else:
        assert note == "[Cleared. Left out to save room.]"


@pytest.mark.parametrize("given", [False, True])
async def test_a_caller_that_sends_only_its_own_tools_decides_what_the_model_is_told(local, given):
    await commit(local, *looks(range(24)))
    async with Host(local, "lossless", token_budget=BUDGET, engine_tools=False) as host:
        tools = [{"name": tool.name} for tool in await host.tools()] * given
        context = await host.assemble("chat", tools=tools, compact=False)
    assert context.tools == tools and "[Cleared." in shown(context)
    assert ("history_result" in json.dumps(context.messages)) == given
    assert ("history_result" in (context.system_prompt or "")) == given


async def test_what_was_cleared_comes_back_once_an_edit_has_made_room(store):
    await commit(store, *looks(range(3)), key="one")
    await commit(store, *looks(range(3, 26)), key="two")
    assert whole(await assembled(store), range(3)) == []

    async with Host(store, token_budget=BUDGET) as host:
        model = ScriptedModel("It computes.")
        await run(host, "edit", "Explain f2 instead.", model, replaces="two")

    assert whole(model.contexts[0], range(3)) == [0, 1, 2]
    assert whole(await assembled(store), range(3)) == [0, 1, 2]


async def test_what_was_cleared_comes_back_in_a_far_larger_budget_only(store):
    await commit(store, *looks(range(26)))
    first = await assembled(store)

    assert (await assembled(store, token_budget=BUDGET + 4_000)).messages == first.messages
    assert whole(await assembled(store, token_budget=5 * BUDGET), range(26)) == [*range(26)]


async def test_images_among_parallel_results_go_by_themselves(store):
    def results(n):
        image = {"type": "image", "source": {"type": "url", "url": f"https://example.com/{n}.png"}}
        contents = {f"a{n}": [image], f"b{n}": code(f"f{n}", 20), f"c{n}": "exit 0"}
        uses = [{"type": "tool_use", "id": id, "name": "t", "input": {"k": id}} for id in contents]
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": content}
            for id, content in contents.items()
        ]
        return [{"role": "assistant", "content": uses}, {"role": "user", "content": blocks}]

    await commit(store, *(message for n in range(30) for message in results(n)))
    async with Host(store, token_budget=30_000, dialect="anthropic") as host:
        context = await host.assemble("chat", compact=False)

    sent = [each for message in context.messages for each in dialect_of(message).results(message)]
    assert context.left_out == 0 and context.estimated_tokens < 20_000
    assert [each.text for each in sent[2::3]] == ["exit 0"] * 30
    assert all(bool(each.images) != ("image left out" in each.text) for each in sent[::3])


@pytest.mark.parametrize("row", ["2024-03-{day:02},{price},USD", "{day} | {price} | open"])
async def test_tables_that_differ_only_in_their_numbers_are_no_repeats(store, row):
    tables = ["\n".join(row.format(day=d, price=100 * n + d) for d in range(30)) for n in range(5)]
    steps = [each for n, t in enumerate(tables) for each in step(f"t{n}", "prices", t, ticker=n)]
    await commit(store, *looks(range(24)), *steps, *looks([30, 31], 1))

    context = await assembled(store)

    assert all(holds(context, table) for table in tables) and 0 not in whole(context, range(24))
