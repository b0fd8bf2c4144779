import asyncio

import pytest

from engines import AssembleResult, Compaction, EngineError, EngineInfo, EngineTool, Host
from engines.testing import ScriptedModel, tool_call
from tests.support.agents import Spy, bulky, chat, engine, remembered, run, shown
from tests.support.messages import exchange, reply, user
from tests.support.stores import fill, stored
from transcript import Replacement, Unavailable

IN_A_TURN = ["bootstrap", "maintain", "assemble", "commit_turn", "ingest_batch", "ingest"]
IN_A_TURN += ["after_turn", "compact", "dispose"]


@pytest.mark.parametrize("fault", ["raises", "hangs"])
@pytest.mark.parametrize("method", IN_A_TURN)
async def test_a_broken_method_stops_no_reply_and_loses_no_turn_once_repaired(store, method, fault):
    await fill(store, 4, make=bulky(400))
    spy = Spy(**{fault: method}, owns_compaction=True)
    patience = 0.5 if fault == "hangs" else 30
    options = {"engine_timeout": patience, "compaction": Compaction(timeout=patience)}
    async with Host(store, lambda: spy, context_window=4000, **options) as host:
        contexts = [await chat(host, n) for n in (4, 5, 6)]
        notices = await store.notices.list("quarantine")

    assert (await stored(store))[16:] == exchange(4) + exchange(5) + exchange(6)
    assert "<summary>" in shown(contexts[-1]) and spy.names(method) == [method]
    if method != "dispose":
        assert contexts[-1].engine == "legacy" and "quarantined" in contexts[-1].fallback_reason
        assert [(notice.live, notice.details["engine_id"]) for notice in notices] == [(True, "spy")]
        assert ("is broken" if fault == "raises" else "no answer") in notices[0].details["reason"]
        assert not (await store.notices.list("quarantine"))[0].live

    async with Host(store, Spy, strict=True) as repaired:
        await chat(repaired, 7)
    assert await remembered(store) == [message["content"] for message in await stored(store)]


async def test_waiting_ends_on_time_and_later_writes_are_refused_if_an_engine_will_not_stop(local):
    [_, answer] = await fill(local, 1)
    outcome = asyncio.get_running_loop().create_future()

    async def maintain(_, params):
        with pytest.raises(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.sleep(0.05)
        rewrite = params.runtime_context.rewrite_transcript_entries
        [error] = await asyncio.gather(
            rewrite([Replacement(answer.id, reply("late"))]), return_exceptions=True
        )
        outcome.set_result((params.abort_signal.is_set(), type(error).__name__))

    async with Host(local, engine(maintain=maintain), engine_timeout=0.3) as host:
        await chat(host, 1)
        assert await outcome == (True, "LeaseLost")


def explode():
    raise OSError("no such model file")


class Nameless:
    info = EngineInfo(id=" ", name="")
    disposed = False

    def dispose(self):
        Nameless.disposed = True


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ("nowhere", "legacy"),
        (explode, "no such model file"),
        (lambda: None, "not an EngineInfo"),
        (
            Nameless,
            "info.id is blank; info.name is blank; it has no ingest(); it has no assemble()",
        ),
    ],
)
async def test_a_missing_or_invalid_engine_is_quarantined_or_in_strict_mode_refused(
    local, choice, reason
):
    async with Host(local, choice) as host:
        context = await chat(host, 0)
        assert (await host.status()).fault
    assert context.engine == "legacy" and reason in context.fallback_reason
    assert Nameless.disposed or choice is not Nameless

    with pytest.raises(EngineError):
        async with Host(local, choice, strict=True):
            pass


@pytest.mark.parametrize("answer", [None, {"messages": "text"}, AssembleResult(messages=[b"x"])])
async def test_a_malformed_assembly_is_a_failure_and_quotes_no_message(local, answer):
    async def assemble(_, params):
        params.messages.clear()
        return answer

    await fill(local, 1)
    async with Host(local, engine(assemble=assemble)) as host:
        context = await chat(host, 1)
    assert (context.engine, context.messages) == ("legacy", [*exchange(0), user("question 1")])


async def test_strict_mode_raises_and_keeps_the_draft(local):
    async with Host(local, lambda: Spy(raises="assemble"), strict=True) as host:
        with pytest.raises(EngineError, match="assemble is broken"):
            await chat(host, 0)
    assert not (await local.drafts.get("chat")).running


async def test_cancellation_an_outage_and_a_refusal_do_not_quarantine(local):
    entered, script = asyncio.Event(), ["hang", "outage"]

    async def assemble(_, params):
        match script.pop(0) if script else None:
            case "hang":
                entered.set()
                await asyncio.Event().wait()
            case "outage":
                raise Unavailable("down")
        return AssembleResult(messages=params.messages)

    async def compact(*_):
        return {"ok": False, "compacted": False, "reason": "not today"}

    async with Host(local, engine(assemble=assemble, compact=compact)) as host:
        request = asyncio.create_task(chat(host, 0))
        await entered.wait()
        request.cancel()
        await asyncio.wait([request])
        assert (await chat(host, 0)).engine == "legacy"
        assert (await host.compact("chat", force=True)).reason == "not today"
        assert (await chat(host, 1)).engine == "test"


async def test_one_bad_turn_parks_its_conversation_and_quarantines_only_the_first_host(store):
    class Fussy(Spy):
        async def ingest(self, params):
            if params.message["content"] == "poison":
                raise ValueError("cannot digest it")
            await super().ingest(params)

    await store.commit_turn("chat", [user("poison")], advancement_key="bad")
    healthy = []
    for n in range(7):
        async with Host(store, Fussy) as host:
            context = await chat(host, n)
            assert context.engine == "legacy"
            healthy.append((await chat(host, n, conversation="other")).engine == "spy")

    assert healthy == [False] + [True] * 6 and "parked" in context.fallback_reason
    assert await remembered(store) == []
    await store.consumers.retry("chat", "engine:spy")
    async with Host(store, Spy) as host:
        await run(host, "after", "go", ScriptedModel("end"))
    assert await remembered(store) == [message["content"] for message in await stored(store)]


async def test_failing_background_maintenance_quarantines_and_stays_due(local):
    broken = Spy(raises="maintain", turn_maintenance_mode="background")
    async with Host(local, lambda: broken) as host:
        await chat(host, 0)
        await host.idle()
        assert (await chat(host, 1)).engine == "legacy"
    assert (await local.consumers.get("chat", "engine:spy/maintain")).lag == 4


async def test_an_engine_that_another_process_is_still_catching_up_does_not_assemble(store, other):
    await fill(store, 2)
    contexts = []

    async def meanwhile(*_):
        async with Host(store, Spy, engine_timeout=0.3) as host:
            contexts.append(await host.assemble("chat"))

    await other.consumers.run("chat", "engine:spy", meanwhile)
    assert contexts[0].engine == "legacy" and "catching up" in contexts[0].fallback_reason


async def test_a_tool_answer_that_is_not_text_stops_no_reply(local):
    async def call_tool(*_):
        return b"bytes"

    tool = EngineTool(name="find", description="Finds.", parameters={})
    async with Host(local, engine(tools=[tool], call_tool=call_tool)) as host:
        turn = await run(host, "k", "go", ScriptedModel(tool_call("find"), "end"))
    assert "not available" in turn.messages[2]["content"] and "bytes" in turn.fallback_reason


async def test_a_summariser_that_hangs_is_not_held_against_the_engine_that_was_lent_it(local):
    async def maintain(_, params):
        for _ in range(2):
            made.append(await params.runtime_context.summarise(exchange(0), max_tokens=100))

    made, options = [], {"summariser": lambda _: asyncio.Event().wait(), "engine_timeout": 3}
    async with Host(local, engine(maintain=maintain), strict=True, **options) as host:
        await host.assemble("chat")
    assert len(made) == 2
