import asyncio
import re

import pytest

from engines import Host, Worker
from engines.testing import EngineConformance, ScriptedModel, tool_call
from tests.support.agents import chat, run, shown, words
from tests.support.messages import calls, reply, user
from tests.support.recall import SUMMARY_ID, ask, covered, is_shown, pages
from tests.support.stores import fill
from transcript import Replacement
from transcript.messages import count_text

pytestmark = pytest.mark.slow


class TestConformance(EngineConformance):
    engine = "lossless"


def talk(n):
    return [user(f"Remember fact{n}x. {words(120, n)}"), reply(f"Noted {n}.")]


def lossless(store, **options):
    return Host(store, "lossless", strict=True, **{"context_window": 8000, **options})


async def converse(host, turns, start=0):
    for n in range(start, start + turns):
        request, answer = talk(n)
        await run(host, f"turn-{n}", request, ScriptedModel(answer))
        await host.idle()


def facts():
    """A summariser that keeps the oldest and the newest fact, and counts its calls."""

    async def summariser(request):
        summariser.calls += 1
        found = re.findall(r"fact\w+", request.prompt)
        return f"From {found[0]} to {found[-1]}."

    summariser.calls = 0
    return summariser


async def test_after_fifty_compactions_every_message_is_reached_from_what_the_context_shows(local):
    async with lossless(local) as host:
        for round in range(50):
            await fill(local, 4, make=talk, start=round * 4)
            assert (await host.compact("chat", force=True)).compacted
        context = await host.assemble("chat")
        roots = [name for name, *_ in SUMMARY_ID.findall(context.messages[0]["content"])]
        text = shown(context)
        for root in roots:
            text += "".join(await pages(host, "history_expand", id=root))
        finer = await ask(host, "history_describe", id=roots[0])

    assert all(message["content"] in text for n in range(200) for message in talk(n))
    sizes = [int(last) - int(first) for _, first, last in SUMMARY_ID.findall(shown(context))]
    assert len(roots) <= 6 and sizes[0] > 10 * sizes[-1] and context.estimated_tokens < 3000
    assert len(SUMMARY_ID.findall(finer)) >= 2 and "history_expand" in context.system_prompt
    assert [each.session_key for each in (await local.conversations()).items] == ["chat"]


async def test_a_turn_waits_for_no_summary_once_the_background_has_run(store):
    async def summariser(request):
        assert not in_a_turn, "a turn waited"
        return await keeping(request)

    keeping, in_a_turn = facts(), False
    async with lossless(store, summariser=summariser) as host:
        for n in range(70):
            async with host.turn("chat", talk(n)[0], advancement_key=f"turn-{n}") as turn:
                await host.idle()
                in_a_turn, context = True, await turn.assemble()
                in_a_turn = False
                await turn.add(talk(n)[1])
            await host.idle()
            for entry in (await store.read("chat")).entries[:-1]:
                assert entry.seq in covered(context) or is_shown(entry, context)

    sessions = await store.sessions("chat")
    assert len(sessions) > 3 and "extractive" not in sessions[-1].summary.lower()
    assert "From fact0x" in sessions[-1].summary


async def test_a_worker_builds_the_graph_for_turns_that_no_host_saw(store):
    await fill(store, 40, make=talk)
    async with Worker(store, "lossless", context_window=8000, summariser=facts()) as worker:
        await worker.run_once()
    async with Host(store, "legacy") as host:  # which inherits the summary
        assert len(SUMMARY_ID.findall(shown(await host.assemble("chat")))) > 2


async def test_search_finds_a_message_that_was_summarised_long_ago(store):
    async with lossless(store, summariser=facts()) as host:
        await converse(host, 30)
        assert "fact3x" not in shown(await host.assemble("chat"))
        found = await ask(host, "history_search", query="what about fact3x?")
        [message_id] = re.findall(r"\[(m\d+) ", found)
        assert talk(3)[0]["content"] in await ask(host, "history_expand", id=message_id)


async def test_a_rewritten_message_has_the_summaries_above_it_rebuilt_and_no_others(store):
    summariser = facts()
    async with lossless(store, summariser=summariser) as host:
        await converse(host, 60)
        first, before = await store.entry("chat", 1), summariser.calls
        await store.rewrite_transcript_entries("chat", [Replacement(first.id, user("factNew"))])
        await host.idle()
        summary = (await store.window("chat")).summary

    assert "From factNew" in summary and "fact0x" not in summary
    assert 2 <= summariser.calls - before <= 3


async def test_a_branch_comes_back_with_its_summaries_and_none_of_the_other(local):
    summariser = facts()
    async with lossless(local, summariser=summariser) as host:
        await converse(host, 40)
        await host.idle()
        before = shown(await host.assemble("chat"))
        await local.commit_turn("chat", [user("Rather")], advancement_key="edit", replaces="turn-9")
        await converse(host, 30, start=100)
        await host.idle()
        paid = summariser.calls

        await local.switch_branch("chat", "turn-9")

        assert (shown(await host.assemble("chat")), summariser.calls) == (before, paid)
        await converse(host, 20, start=200)
        context = await host.assemble("chat")
        assert not re.search(r"fact1\d\dx", shown(context))
        for entry in (await local.read("chat")).entries:
            assert entry.seq in covered(context) or is_shown(entry, context)


async def test_a_retraction_and_a_fork_leave_every_message_covered_or_shown(local):
    async with lossless(local, summariser=facts()) as host:
        await converse(host, 40)
        await local.retract(
            "chat", from_entry_id=(await local.turn("chat", "turn-25")).entries[0].id
        )
        await local.fork("chat", "copy")
        await converse(host, 20, start=100)
        for key in ("chat", "copy"):
            context = await host.assemble(key)
            assert not re.search(r"fact(2[5-9]|3\d)x", shown(context))
            for entry in (await local.read(key)).entries:
                assert entry.seq in covered(context) or is_shown(entry, context)
        assert "fact0x" in await ask(host, "history_expand", "copy", id="m1")


@pytest.mark.parametrize("turns", [30, 400], ids=["another engine's summary", "a long backlog"])
async def test_history_from_before_this_engine_is_one_summary_that_expands(local, turns):
    await fill(local, turns, make=talk)
    if turns == 30:
        async with Host(local) as host:
            await host.compact("chat", force=True)
    async with lossless(local) as host:
        await converse(host, 1, start=turns)
        context = await host.assemble("chat")
        [(root, *_), *_] = SUMMARY_ID.findall(shown(context))
        assert "fact0x" in await ask(host, "history_expand", id=root)
    for entry in (await local.read("chat")).entries:
        assert entry.seq in covered(context) or is_shown(entry, context)


@pytest.mark.parametrize("line", ["line {} of a log\n", "第{}行日志。"])
async def test_a_huge_result_is_a_reference_that_reads_back_whole_in_pages_that_fit(local, line):
    huge = "".join(line.format(n) for n in range(4000))
    read = {"turn": "k", "call_id": "big"}
    model = ScriptedModel(calls("big"), tool_call("history_result", read), "end")
    async with lossless(local, context_window=16_000) as host:
        await run(host, "k", "go", model, tool=lambda _: huge)
        parts = await pages(host, "history_result", **read)
        expanded = await pages(host, "history_expand", id="m3")

    assert "call 'big' of turn 'k'. Read it with history_result" in shown(model.contexts[1])
    assert model.contexts[2].messages[-1]["content"] == parts[0]  # also while it is a draft
    assert "".join(part.partition("\n")[2].rpartition("\n")[0] for part in parts) == huge
    assert max(map(count_text, parts + expanded)) <= 1500
    assert line.format(3999).strip() in "".join(expanded)


async def test_the_tools_reach_nothing_from_before_a_reset_nor_another_conversation(local):
    await fill(local, 2, make=talk, key="other")
    async with lossless(local) as host:
        await run(host, "k", "fact7x", ScriptedModel(calls("c"), "end"), tool=lambda _: "fact7x")
        await local.reset("chat")
        answers = [
            await ask(host, "history_search", query="fact7x fact0x"),
            await ask(host, "history_expand", id="s1-4"),
            await ask(host, "history_expand", id="m5", cursor="1:0"),
            await ask(host, "history_expand", id="m999"),
            await ask(host, "history_describe", id="s9-2"),
            await ask(host, "history_result", turn="k", call_id="c"),
            await ask(host, "history_result", turn="", call_id="c", cursor="²"),
        ]
    assert not any("fact" in answer for answer in answers)


async def test_a_summariser_that_never_answers_holds_up_no_turn_until_the_window_is_full(local):
    async def stuck(_):
        await asyncio.Event().wait()

    host = lossless(local, summariser=stuck)
    await fill(local, 12, make=talk)
    for n in (12, 13):
        assert (await chat(host, n)).engine == "lossless"
    await host.close(wait=False)
    assert (await local.consumers.get("chat", "engine:lossless/maintain")).state == "due"


async def test_a_manual_compaction_does_not_race_the_background(local):
    await fill(local, 60, make=talk)
    async with lossless(local) as host:
        outcome = await host.compact("chat", force=True)
    assert outcome.ok and outcome.compacted


async def test_a_compaction_just_after_a_rewrite_does_not_merge_the_old_text_in(local):
    async with lossless(local, summariser=facts(), background=False) as host:
        await converse(host, 50)
        first = await local.entry("chat", 1)
        await local.rewrite_transcript_entries("chat", [Replacement(first.id, user("factNew"))])
        await fill(local, 20, make=talk, start=50)
        await host.compact("chat", force=True)
    assert "fact0x" not in (await local.window("chat")).summary


async def test_the_tools_do_not_reach_the_turn_that_is_being_replaced(local):
    await fill(local, 2, make=talk)
    looks = [
        tool_call("history_search", {"query": "fact1x"}),
        tool_call("history_expand", {"id": "s1-4"}),
    ]
    async with lossless(local) as host:
        turn = await run(host, "k", "edited", ScriptedModel(*looks, "end"), replaces="turn-1")
    answers = turn.messages[2]["content"] + turn.messages[4]["content"]
    assert "fact0x" in answers and "fact1x" not in answers


def unreliable(fails):
    """A summariser that keeps the oldest and the newest fact, unless `fails(prompt)`."""

    async def summariser(request):
        if fails(request.prompt):
            summariser.refused += 1
            raise ConnectionError
        return await keeping(request)

    keeping, summariser.refused = facts(), 0
    return summariser


async def nodes(store):
    state = store.consumers.state((await store.window("chat")).target, "engine:lossless")
    return [each.value["text"] for each in await state.items("node/")]


@pytest.mark.parametrize("summariser", [unreliable(bool), None], ids=["failing", "absent"])
async def test_summaries_made_without_the_model_are_made_again_once_it_answers(local, summariser):
    async with lossless(local, summariser=summariser) as host:
        await converse(host, 45)
    assert "extractive" in (await local.window("chat")).summary.lower()

    async with lossless(local, summariser=facts()) as host:
        await converse(host, 15, start=45)
        context = await host.assemble("chat")

    assert all(text.startswith("From fact") for text in await nodes(local))
    assert "From fact0x" in shown(context) and "extractive" not in shown(context).lower()
    for entry in (await local.read("chat")).entries:
        assert entry.seq in covered(context) or is_shown(entry, context)


async def test_the_runtimes_extractive_summary_is_made_again_too(local):
    await fill(local, 20, make=talk)
    async with Host(local) as host:
        await host.compact("chat", force=True)
    async with lossless(local, summariser=facts()) as host:
        await converse(host, 8, start=20)
    summary = (await local.window("chat")).summary
    assert "From fact0x" in summary and "extractive" not in summary.lower()


async def test_messages_that_the_summariser_always_refuses_are_not_sent_for_ever(local):
    summariser = unreliable(lambda prompt: "<user>Remember fact1x" in prompt)
    async with lossless(local, summariser=summariser) as host:
        await converse(host, 45)
    assert summariser.refused == 4 * 3  # the first time and three more, of three attempts each
    assert sum(not text.startswith("From fact") for text in await nodes(local)) == 1


@pytest.mark.parametrize("value", [True, "yes", [{"first": 1}]])
async def test_a_callers_own_metadata_named_lossless_is_not_taken_for_summaries(store, value):
    await fill(store, 2)
    await store.create_successor("chat", summary="Earlier.", metadata={"lossless": value})
    await fill(store, 8, make=talk, start=2)
    async with lossless(store) as host:
        assert (await host.compact("chat", force=True)).compacted


async def test_the_tools_reach_every_step_of_a_long_turn_that_has_left_the_context(local):
    def write(n):
        return tool_call(
            "write", {"text": f"{words(150, n)} note{n}x {words(150)}"}, call_id=f"c{n}"
        )

    async def look(tool, **arguments):
        await turn.call_model(ScriptedModel(tool_call(tool, arguments, call_id="look")))
        return turn.messages[-1]["content"]

    async def summariser(_):
        return "Wrote many files."

    async with (
        lossless(local, summariser=summariser) as host,
        host.turn("chat", "Fix the build", advancement_key="k") as turn,
    ):
        for n in range(40):
            await turn.call_model(ScriptedModel(write(n)))
            await turn.add_result(turn.pending_calls[0], "the port is zebra47" if n == 1 else "ok")
        assert "note2x" not in shown(await turn.assemble())

        for _ in range(2):  # the second does not find the first
            found = await look("history_search", query="which port?")
            assert re.findall(r"\[(t\d+) .*\] (.*)", found) == [("t5", "the port is zebra47")]
        assert "[t6 assistant" in await look("history_search", query="note2x")
        assert "note2x" in await look("history_result", turn="k", call_id="c2")
        text = page = await look("history_expand", id="t1-81")
        while more := re.search(r'cursor "([\d:]+)"', page):
            text += (page := await look("history_expand", id="t1-81", cursor=more[1]))
        assert all(f"note{n}x" in text for n in range(40))
        assert "(no messages)" in await look("history_expand", id="t9999")
        assert "earlier step first" in await look("history_expand", id="t9-2")


async def test_the_tools_do_not_reach_the_sibling_of_a_hidden_turn_that_is_being_edited(local):
    await fill(local, 2, make=talk)
    await local.commit_turn("chat", talk(5), advancement_key="second try", replaces="turn-1")
    await local.switch_branch("chat", "turn-1")
    model = ScriptedModel(tool_call("history_expand", {"id": "s1-9"}), "end")
    async with lossless(local) as host:
        turn = await run(host, "k", "edited", model, replaces="second try")
    assert re.findall(r"fact\d", turn.messages[2]["content"]) == ["fact0"]
