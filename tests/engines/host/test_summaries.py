"""Summaries that could not be finished at once, and model functions as summarisers."""

import io
import re

import pytest

from engines import Compaction, Host, Worker
from engines.testing import ScriptedModel, tool_call
from tests.support.agents import chat, run, shown, words
from tests.support.messages import calls, reply, result, user
from tests.support.secrets import SECRET, holders
from tests.support.stores import fill
from transcript import SUMMARISER
from transcript.exchange import export, import_paths
from transcript.messages.extractive import LABEL


def talk(n):
    return [user(f"Remember fact{n}x. {words(120, n)}"), reply(f"Noted {n}.")]


class Reader:
    """A summariser that notes which facts it has read in their own messages."""

    def __init__(self):
        self.calls, self.facts, self.is_down = 0, [], False

    async def __call__(self, request):
        self.calls += 1
        if self.is_down:
            raise ConnectionError
        self.facts += map(int, re.findall(r"<user>Remember fact(\d+)x", request.prompt))
        return "The gist."


async def covered(store):
    first_kept = (await store.session("chat")).first_kept_seq
    entries = [one for one in (await store.read("chat")).entries if one.seq < first_kept]
    return [*map(int, re.findall(r"fact(\d+)x", str(entries)))]


@pytest.mark.parametrize("choice", ["legacy", "lossless"])
async def test_every_turn_of_a_long_backlog_is_read_by_the_summariser_or_kept(local, choice):
    await fill(local, 400, make=talk)
    reader = Reader()
    async with Host(local, choice, context_window=8000, summariser=reader) as host:
        await host.compact("chat", force=True)

    assert sorted(reader.facts) == await covered(local) and 4 < reader.calls <= 32
    assert (await local.sessions("chat"))[1].metadata["method"] == "model"


@pytest.mark.parametrize("choice", ["legacy", "lossless"])
async def test_what_the_limit_left_out_is_made_up_as_the_conversation_goes_on(local, choice):
    await fill(local, 250, make=talk)
    reader, options = Reader(), {"context_window": 8000, "compaction": Compaction(max_calls=6)}
    async with Host(local, choice, summariser=reader, **options) as host:
        await host.compact("chat", force=True)
        await host.idle()
        made = (await local.session("chat")).metadata
        assert (
            reader.calls <= 6 and made["method"] == "mixed" and "limit" in made["fallback_reason"]
        )
        [(first, last)] = made["extractive"]
        assert (first, (last + 1) // 2) == (1, min(reader.facts))
        assert LABEL in (await local.window("chat")).summary

        for n in range(4):
            before = reader.calls
            await chat(host, 1000 + n)
            await host.idle()
            assert reader.calls - before <= 6

    assert sorted(reader.facts) == await covered(local)  # each is paid for once
    assert LABEL not in (await local.window("chat")).summary
    assert await local.work.due([SUMMARISER]) == []


async def test_each_forced_compaction_makes_up_more_of_it(local):
    await fill(local, 250, make=talk)
    reader, options = Reader(), {"context_window": 8000, "compaction": Compaction(max_calls=4)}
    async with Host(local, summariser=reader, background=False, **options) as host:
        outcomes = [await host.compact("chat", force=True) for _ in range(7)]
    methods = [each.details["method"] for each in outcomes if each.compacted]
    assert methods[:2] == ["mixed"] * 2 and methods[-1] == "model"
    assert sorted(reader.facts) == await covered(local)


async def test_a_summary_made_during_an_outage_is_made_again_by_a_worker(store):
    await fill(store, 20, make=talk)
    reader = Reader()
    reader.is_down = True
    async with Host(store, summariser=reader) as host:
        outcome = await host.compact("chat", force=True, instructions="Keep the facts.")
        await host.idle()
    assert outcome.details["extractive"] == [[1, outcome.details["through_seq"]]]
    [failing] = await store.consumers.failing()
    assert failing.name == SUMMARISER and "ConnectionError" in failing.error
    kept = (await store.window("chat")).entries

    model = ScriptedModel("The gist.")
    await store.consumers.retry("chat", SUMMARISER)
    async with Worker(store, summariser=model) as worker:
        await worker.run_once()

    window, [request] = await store.window("chat"), model.contexts
    assert (window.summary, window.entries, worker.failed) == ("The gist.", kept, 0)
    assert "Remember fact0x" in request.prompt and request.instructions == "Keep the facts."
    assert await store.consumers.failing() == [] and (await store.verify()).problems == []


@pytest.mark.parametrize("choice", ["legacy", "lossless"])
async def test_the_summariser_makes_an_erased_summary_again_from_the_erased_log(store, choice):
    async def rewording(request):
        return f"The key is {SECRET[::-1] if SECRET in request.prompt else 'gone'}."

    await store.commit_turn("chat", [user(SECRET), reply("Noted.")], advancement_key="leak")
    await fill(store, 12, make=talk)
    async with Host(store, choice, summariser=rewording) as host:
        assert SECRET[::-1] in (await host.compact("chat", force=True)).summary
        await host.idle()
        await store.erase(text=SECRET, conversation="chat")
        await host.idle()

    summary = (await store.window("chat")).summary
    assert "The key is gone." in summary and LABEL not in summary
    assert await holders(store, SECRET[::-1]) == []


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_model_function_is_a_summariser_in_its_own_dialect(local, dialect):
    await fill(local, 12, make=talk)
    model = ScriptedModel("The gist.")
    async with Host(local, summariser=model, dialect=dialect) as host:
        assert (await host.compact("chat", force=True)).summary == "The gist."

    [request] = model.contexts
    sent = request.request()
    assert request.dialect == dialect and "tools" not in sent and "cache_control" not in str(sent)
    assert "Remember fact0x" in str(sent["input" if "responses" in dialect else "messages"])
    assert "You summarise" in str(
        sent.get("system") or sent.get("instructions") or sent["messages"][0]
    )


async def test_a_worker_asks_in_the_dialect_that_the_conversation_shows(local):
    claude = {"role": "assistant", "content": "Noted.", "stop_reason": "end_turn"}
    await fill(local, 40, make=lambda n: [talk(n)[0], claude])
    model = ScriptedModel(*["The gist."] * 20)
    async with Worker(local, "lossless", context_window=8000, summariser=model) as worker:
        await worker.run_once()
    assert {request.dialect for request in model.contexts} == {"anthropic"}


@pytest.mark.parametrize(
    "answer",
    [{"choices": [{"message": reply("The gi"), "finish_reason": "length"}]}, tool_call("read")],
)
async def test_a_reply_that_was_cut_off_or_calls_a_tool_is_no_summary(local, answer):
    await fill(local, 12, make=talk)
    async with Host(local, summariser=ScriptedModel(*[answer] * 3), background=False) as host:
        outcome = await host.compact("chat", force=True)
    assert outcome.details["method"] == "extractive" and outcome.reason


@pytest.mark.parametrize("choice", ["legacy", "lossless"])
async def test_a_host_with_no_background_makes_it_again_when_asked(local, choice):
    await fill(local, 12, make=talk)
    await local.create_successor("chat", summary="They talked.")
    await local.erase(text="fact3x", conversation="chat")
    async with Host(local, choice, summariser=Reader(), background=False) as host:
        await (host.compact if choice == "legacy" else host.catch_up)("chat")
    assert (await local.window("chat")).summary.endswith("The gist.")


async def test_a_provisional_summary_is_due_whenever_it_comes_into_use(store, tmp_path):
    async def due():
        return sorted(key for key, _ in await store.work.due([SUMMARISER]))

    await store.commit_turn("chat", talk(0), advancement_key="first")
    stand_in = {"method": "extractive", "fallback_reason": "the summariser timed out"}
    assert (await store.create_successor("chat", summary="Cut.", metadata=stand_in)).provisional
    await store.commit_turn("chat", talk(1), advancement_key="second")
    await store.create_successor("chat", summary="A model's.")
    assert await due() == []

    await store.commit_turn("chat", talk(2), advancement_key="edit", replaces="second")
    assert await due() == ["chat"]
    await store.switch_branch("chat", "second")
    assert await due() == []
    await store.switch_branch("chat", "edit")
    await store.fork("chat", "fork")
    await export(store, ["chat"], out := io.BytesIO())
    (path := tmp_path / "chat.jsonl").write_bytes(out.getvalue())
    assert len([done async for done in import_paths(store, [path], key="imported")]) == 1
    assert await due() == ["chat", "fork", "imported"]

    await store.reset("chat")
    assert await due() == ["fork", "imported"]
    async with Worker(store, summariser=Reader()) as worker:
        await worker.run_once()
    assert (await store.window("fork")).summary == "The gist." and await due() == []


@pytest.mark.parametrize("choice", ["legacy", "lossless"])
async def test_an_erasure_leaves_no_work_for_a_summariser_that_there_never_was(local, choice):
    await fill(local, 12, make=talk)
    async with Host(local, choice) as host:
        assert (await host.compact("chat", force=True)).compacted
        assert (await local.erase(text="fact0x", conversation="chat")).records["summaries"]
        await host.idle()
    assert await local.work.list() == []


async def test_the_summariser_reads_calls_and_results_as_far_as_a_model_was_sent_them(local):
    middle = f"{words(2000)} {{}} {words(2000)}".format
    turn = [
        user("Go."),
        tool_call("write", {"text": middle("asked")}),
        result("call_0", middle("told")),
    ]
    turn += [calls("a"), result("a", "huge " * 400_000), reply("Done.")]
    await local.commit_turn("chat", turn, advancement_key="work")
    await fill(local, 60, make=talk)
    model = ScriptedModel("The gist.")
    async with Host(local, summariser=model, background=False) as host:
        assert (await host.compact("chat", force=True)).details["method"] == "model"

    [request] = model.contexts
    assert middle("asked") in request.prompt and middle("told") in request.prompt


@pytest.mark.parametrize("choice", ["legacy", "lossless"])
async def test_an_edit_summarises_once_the_history_that_it_cannot_send(store, choice):
    for n in range(40):
        await store.commit_turn("chat", talk(n), advancement_key=f"k{n}")
    reader, model = Reader(), ScriptedModel(tool_call("look", {}), "Done.")
    async with Host(store, choice, context_window=8000, summariser=reader) as host:
        async with host.turn("chat", "Instead.", advancement_key="e", replaces="k35") as turn:
            await turn.call_model(model)
        async with host.resume("chat") as turn:
            await turn.add_result(turn.pending_calls[0], "Seen.")
            await turn.call_model(model)
        # `lossless` also summarises the live session, in the background.
        read = sorted(reader.facts if choice == "legacy" else set(reader.facts))

    first, second = model.contexts
    sent = [*map(int, re.findall(r"fact(\d+)x", shown(first)))]
    assert "The gist." in shown(first) and sent == [*range(sent[0], 35)]
    assert read[: sent[0]] == [*range(sent[0])]
    assert second.messages[: len(first.messages)] == first.messages


async def test_an_erasure_reaches_the_summary_of_a_waiting_edit(local):
    await local.commit_turn("chat", [user(f"Keep {SECRET}."), reply("Kept.")], advancement_key="s")
    for n in range(40):
        await local.commit_turn("chat", talk(n), advancement_key=f"k{n}")

    async def summariser(request):
        knows = SECRET in request.prompt or reworded in request.prompt
        return f"They kept {reworded if knows else 'nothing'}."

    model, reworded = ScriptedModel(tool_call("look", {}), "Done."), SECRET[::-1]
    async with Host(local, context_window=8000, summariser=summariser) as host:
        async with host.turn("chat", "Instead.", advancement_key="e", replaces="k35") as turn:
            await turn.call_model(model)
        await local.erase(text=SECRET, conversation="chat")
        async with host.resume("chat") as turn:
            await turn.add_result(turn.pending_calls[0], "Seen.")
            await turn.call_model(model)

    records = [await local.calls.request("chat", c.number) for c in await local.calls.list("chat")]
    assert [reworded in shown(each) for each in model.contexts] == [True, False]
    assert reworded not in str(records) and await holders(local, reworded) == []


async def test_an_edit_is_not_sent_the_steps_that_a_later_summary_carries(local):
    async with Host(local, token_budget=16_000) as host:
        n = 0
        while n < 2 or len(await local.sessions("chat")) < 3:
            model = ScriptedModel(tool_call("read", {"at": n}, call_id=f"c{n}"), words(700, n))
            await run(host, f"k{n}", words(700, n), model, tool=lambda c: f"{c.id} {words(100)}")
            n += 1
        windows = {n: await local.window("chat", before_key=f"k{n}") for n in range(1, n)}
        edited = next(n for n, window in windows.items() if not window.messages)
        context = await chat(host, "edit", replaces=f"k{edited}")

    sent = [int(each["tool_call_id"][1:]) for each in context.messages if each["role"] == "tool"]
    assert all(n < edited for n in sent)
