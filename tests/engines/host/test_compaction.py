import asyncio

import pytest

from engines import (
    AssembleResult,
    Compaction,
    CompactResult,
    ContextOverflow,
    Host,
    delegate_compaction_to_runtime,
)
from engines.compaction import compactor as compactor
from engines.testing import ScriptedModel
from tests.support.agents import Spy, bulky, chat, engine, run, shown, words
from tests.support.messages import calls, exchange, reply, user
from tests.support.stores import fill, stored
from transcript import Replacement
from transcript.messages import count_tokens


def summarising(text="The gist."):
    async def summariser(request):
        summariser.requests.append(request)
        return text

    summariser.requests = []
    return summariser


async def test_manual_compaction_follows_instructions_and_reports_its_effect(store):
    await fill(store, 10, make=bulky(100))
    summariser = summarising()
    async with Host(store, summariser=summariser) as host:
        assert not (await host.compact("chat")).compacted
        outcome = await host.compact("chat", force=True, instructions="Keep the file names.")

    window = await store.window("chat")
    assert (outcome.ok, outcome.compacted, outcome.summary) == (True, True, "The gist.")
    assert outcome.session_target == window.target and window.messages[0]["role"] == "user"
    assert 0 <= window.tokens - outcome.tokens_after < 20  # lossless then adds a heading / 3
    assert "Keep the file names." in summariser.requests[0].prompt
    assert len(await stored(store)) == 40


@pytest.mark.parametrize("choice", ["legacy", "lossless"])
async def test_compacting_the_oldest_share_leaves_the_rest_word_for_word(local, choice):
    await fill(local, 40, make=bulky(100))
    async with Host(local, choice, summariser=summarising()) as host:
        outcome = await host.compact("chat", force=True, share=0.15)

    covered = outcome.details["messages_covered"]
    assert 22 <= covered <= 27 and outcome.details["through_seq"] == covered
    window, everything = await local.window("chat"), await stored(local)
    assert window.messages == everything[covered:]
    assert outcome.tokens_before == sum(map(count_tokens, everything))
    assert 0 <= window.tokens - outcome.tokens_after < 20  # lossless then adds a heading


@pytest.mark.parametrize("turns", [0, 1])
async def test_no_progress_is_not_reported_as_a_compaction(local, turns):
    await fill(local, turns)
    async with Host(local, summariser=summarising()) as host:
        outcome = await host.compact("chat", force=True)
    assert outcome.ok and not outcome.compacted and outcome.reason
    assert len(await local.sessions("chat")) == turns


@pytest.mark.parametrize("answer", ["", "Error: 500 Internal Server Error", words(20_000), None])
async def test_a_useless_or_absent_summary_gives_way_to_a_labelled_smaller_one(local, answer):
    async def summariser(request):
        attempts.append(request)
        return await asyncio.Event().wait() if answer is None else answer

    attempts = []
    await fill(local, 20, make=bulky(200))
    options = {"summariser": summariser, "compaction": Compaction(timeout=3 if answer else 1.5)}
    async with Host(local, context_window=8000, **options) as host:
        context = await chat(host, 20)
        await chat(host, 21)

    [_, session] = await local.sessions("chat")
    assert session.metadata["method"] == "extractive" and session.metadata["fallback_reason"]
    assert "extractive" in session.summary.lower() and "question 0" in shown(context)
    assert len(attempts) <= 6


async def test_a_turn_committed_during_a_slow_summary_stays_and_a_rewrite_voids_it(local):
    entries = await fill(local, 10, make=bulky(100))
    meanwhile = [
        lambda: local.rewrite_transcript_entries("chat", [Replacement(entries[0].id, user("new"))]),
        lambda: local.commit_turn("chat", exchange(10), advancement_key="meanwhile"),
    ]

    async def summariser(_):
        await meanwhile.pop(0)()
        return "The gist."

    async with Host(local, summariser=summariser) as host:
        void = await host.compact("chat", force=True)
        assert not void.ok and "changed" in void.reason
        assert (await host.compact("chat", force=True)).summary.startswith("The gist.")
    assert (await local.window("chat")).messages[-2:] == exchange(10)


async def test_a_backlog_too_long_to_hold_is_summarised_from_its_start(local, monkeypatch):
    monkeypatch.setattr(compactor, "_AT_ONCE", 50)
    await fill(local, 200, make=bulky(50))
    async with Host(local, context_window=8000) as host:
        context = await chat(host, 200)
    assert "question 0" in context.messages[0]["content"] and context.left_out == 0


@pytest.mark.parametrize("owns", [False, True])
async def test_the_runtime_compacts_at_the_threshold_unless_the_engine_owns_that(local, owns):
    await fill(local, 20, make=bulky(200))
    spy = Spy(owns_compaction=owns)
    async with Host(local, lambda: spy, context_window=8000) as host:
        assert "<summary>" in shown(await chat(host, 20))
        at_threshold = len(spy.params("compact"))
        await host.compact("chat", force=True)

    assert at_threshold == owns and spy.params("compact")[-1].compaction_target == "threshold"
    sessions = [params.session_id for params in spy.params("maintain")]
    assert (await local.sessions("chat"))[1].session_id in sessions


async def test_an_owner_whose_compact_does_nothing_is_asked_once_and_the_request_still_fits(local):
    async def compact(_, params):
        asked.append(params)
        return CompactResult(ok=True, compacted=True)

    asked, model = [], ScriptedModel(calls("a"), calls("b"), "end")
    await fill(local, 20, make=bulky(200))
    async with Host(
        local, engine(compact=compact, owns_compaction=True), context_window=8000
    ) as host:
        await run(host, "k", "go", model)

    assert len(asked) == 1 and len(await local.sessions("chat")) == 1
    assert all(context.estimated_tokens <= 6000 for context in model.contexts)


@pytest.mark.parametrize(
    ("authority", "sessions"), [("assembled", 1), ("preassembly_may_overflow", 2)]
)
async def test_prompt_authority_decides_whether_unassembled_history_counts(
    local, authority, sessions
):
    async def assemble(_, params):
        return AssembleResult(messages=params.messages[-4:], prompt_authority=authority)

    await fill(local, 20, make=bulky(200))
    async with Host(
        local, engine(assemble=assemble, owns_compaction=True), context_window=8000
    ) as host:
        await chat(host, 20)
    assert len(await local.sessions("chat")) == sessions


async def by_naming(_, params):
    store = params.runtime_context.store
    successor = await store.create_successor(params.session_target, summary="My own.")
    return {"ok": True, "compacted": True, "result": {"sessionId": successor.session_id}}


async def by_describing(*_):
    return {"ok": True, "compacted": True, "result": {"summary": "My own.", "tokensBefore": 9}}


async def by_delegating(_, params):
    return await delegate_compaction_to_runtime(params)


@pytest.mark.parametrize("compact", [by_naming, by_describing, by_delegating])
async def test_an_engines_successor_serves_the_retry_later_turns_and_other_engines(store, compact):
    await fill(store, 10, make=bulky(200))
    model, options = ScriptedModel("end", limit=3000), {"summariser": summarising("My own.")}
    async with Host(store, engine(compact=compact), strict=True, **options) as host:
        turn = await run(host, "k", "go", model)
    async with Host(store) as host:
        later = await chat(host, 10)

    refused, retried = model.contexts
    assert refused.target.session_id != retried.target.session_id == turn.result.target.session_id
    assert (
        "My own." in shown(retried)
        and "My own." in shown(later)
        and later.messages[-3]["content"].endswith("go")
    )


@pytest.mark.parametrize(
    "result",
    [
        {"sessionId": "9-abc"},
        {"sessionId": "1-a", "sessionTarget": {"sessionId": "2-b"}},
        {"summary": "s", "sessionTarget": {"sessionKey": "elsewhere"}},
        {"summary": "s", "firstKeptEntryId": "unknown"},
    ],
)
async def test_a_successor_that_cannot_be_right_is_refused(local, result):
    async def compact(*_):
        return {"ok": True, "compacted": True, "result": result}

    await fill(local, 2)
    async with Host(local, engine(compact=compact)) as host:
        outcome = await host.compact("chat", force=True)
    assert not outcome.ok and "the engine's result" in outcome.reason
    assert len(await local.sessions("chat")) == 1


async def test_a_failure_after_the_successor_was_saved_still_counts_as_a_compaction(local):
    async def compact(self, params):
        await by_delegating(self, params)
        raise RuntimeError("too late")

    await fill(local, 10, make=bulky(100))
    async with Host(local, engine(compact=compact)) as host:
        outcome = await host.compact("chat", force=True)
    assert outcome.compacted and "too late" in outcome.reason


async def test_budget_compaction_can_be_queued_and_accepted_does_not_mean_finished(local):
    release = asyncio.Event()

    async def maintain(_, params):
        await release.wait()
        if (await local.window("chat")).summary is None:  # or it would make itself due for ever
            await by_naming(_, params)

    await fill(local, 2)
    deferring = engine(maintain=maintain, owns_compaction=True, turn_maintenance_mode="background")
    async with Host(local, deferring) as host:
        outcome = await host.compact("chat")
        assert (outcome.ok, outcome.compacted) == (True, False) and "queued" in outcome.reason
        assert (await local.window("chat")).summary is None
        release.set()
        await host.idle()
        assert (await local.window("chat")).summary == "My own."


async def test_overflow_tells_the_engine_the_providers_figure_and_ends_after_three_rounds(local):
    await fill(local, 10, make=bulky(200))
    error = RuntimeError("prompt is too long: 210,000 tokens > 200,000 maximum")
    spy, model = Spy(), ScriptedModel(*[error] * 10)
    async with Host(local, lambda: spy) as host:
        with pytest.raises(ContextOverflow) as raised:
            await run(host, "k", "go", model)

    rounds = spy.params("compact")
    assert [params.runtime_context.attempt for params in rounds] == [1, 2, 3]
    assert (rounds[0].force, rounds[0].current_token_count) == (True, 210_000)
    assert rounds[0].runtime_settings.diagnostics.degraded_reason == "context_overflow"
    assert len(model.contexts) == 5 and raised.value.__cause__ is error


async def test_overflow_in_the_middle_of_one_long_turn_repeats_no_tool(local):
    ran, model = [], ScriptedModel(*(calls(f"c{n}") for n in range(30)), "end", limit=3000)
    async with Host(local) as host:
        await run(host, "k", "Check all.", model, tool=lambda c: ran.append(c.id) or words(200))

    assert ran == [f"c{n}" for n in range(30)] and len(model.contexts) <= 34
    assert model.contexts[-1].messages[0]["content"].endswith("\n\nCheck all.")


async def test_a_rate_limit_is_not_an_overflow(local):
    await fill(local, 10, make=bulky(200))
    async with Host(local) as host:
        with pytest.raises(RuntimeError, match="Rate limit"):
            await run(host, "k", "go", ScriptedModel(RuntimeError("Rate limit: too many tokens")))
    assert len(await local.sessions("chat")) == 1


@pytest.mark.parametrize(("stop", "text", "calls_made"), [("stop", "ok", 1), ("length", "", 2)])
async def test_a_silent_overflow_brings_a_compaction(local, stop, text, calls_made):
    usage = {"prompt_tokens": 130_000, "completion_tokens": len(text)}
    response = {"choices": [{"message": reply(text), "finish_reason": stop}], "usage": usage}
    await fill(local, 10, make=bulky(200))
    model = ScriptedModel(response, "ok")
    async with Host(local) as host:
        turn = await run(host, "k", "go", model)
        assert "<summary>" in shown(await chat(host, 10))
    assert turn.messages == [user("go"), reply("ok")] and len(model.contexts) == calls_made


async def test_the_next_compaction_after_an_outage_goes_back_to_the_originals(local):
    async def summariser(request):
        prompts.append(request.prompt)
        if round in (1, 2):
            raise ConnectionError
        return f"Gist {round}."

    async with Host(local, summariser=summariser) as host:
        for round in range(4):
            prompts = []
            await fill(local, 6, make=bulky(100), start=round * 6)
            assert (await host.compact("chat", force=True)).compacted

    [prompt], window = prompts, await local.window("chat")
    first = (await local.sessions("chat"))[1].first_kept_seq
    for entry in (await local.read("chat")).entries[::4]:
        due = first <= entry.seq < window.entries[0].seq
        assert prompt.count(f"<user>{entry.message['content']}</user>") == due
    assert "Gist 0." in prompt and "extractive" not in prompt.lower()


async def test_a_message_that_the_summariser_refuses_does_not_spoil_every_later_summary(local):
    async def summariser(request):
        return "" if "<user>question 0</user>" in request.prompt else "The gist."

    async with Host(local, summariser=summariser) as host:
        for round in range(5):
            await fill(local, 6, make=bulky(100), start=round * 6)
            outcome = await host.compact("chat", force=True)
    assert outcome.details["method"] == "model"


async def test_a_hosts_summariser_gets_only_the_conversations_that_this_host_has_served(store):
    async def summariser(request):
        prompts.append(request.prompt)
        return "The gist."

    prompts = []
    async with Host(store, "lossless", context_window=8000) as theirs:
        await chat(theirs, 100, conversation="theirs")
    await fill(store, 20, make=lambda n: [user(f"Private. {words(200, n)}")], key="theirs")
    async with Host(store, "lossless", context_window=8000, summariser=summariser) as host:
        await chat(host, 100)
        await host.idle()
        await fill(store, 20, make=bulky(200))
        await host.idle()

    assert prompts and "Private" not in str(prompts)
    assert (await store.consumers.get("theirs", "engine:lossless/maintain")).state == "due"


async def test_usage_summed_over_a_providers_own_tool_loop_is_no_overflow(local):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    content = [search, {"type": "text", "text": "Found."}]
    usage = {"input_tokens": 300_000, "output_tokens": 50}
    answer = {"role": "assistant", "content": content, "stop_reason": "end_turn", "usage": usage}
    await fill(local, 10, make=bulky(100))
    async with Host(local) as host:
        await run(host, "k", "Look it up.", ScriptedModel(answer))
        await chat(host, 10)
    assert len(await local.sessions("chat")) == 1


@pytest.mark.parametrize("choice", ["legacy", "lossless", engine(compact=by_delegating)])
@pytest.mark.parametrize("end", ["delete", "reset"])
async def test_a_session_that_ended_during_its_summary_is_not_called_compacted(local, choice, end):
    async def summariser(_):
        await getattr(local, end)("chat")
        return "The gist."

    await fill(local, 10, make=bulky(100))
    async with Host(local, choice, summariser=summariser) as host:
        outcome = await host.compact("chat", force=True)
    assert not outcome.compacted and (await local.window("chat")).summary is None
