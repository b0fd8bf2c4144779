import asyncio

import pytest
from pydantic import ValidationError

from engines import (
    CACHE_BOUNDARY,
    AssembleParams,
    AssembleResult,
    EngineError,
    EngineInfo,
    EngineTool,
    Host,
    HostRequirement,
    MemoryPlugin,
    TranscriptSemantics,
    UnmetRequirements,
    build_memory_system_prompt_addition,
)
from engines.testing import ScriptedModel, tool_call
from examples.thread_backend import EpochEngine, ThreadBackend
from tests.support.agents import Spy, bulky, chat, engine, remembered, run, shown
from tests.support.messages import exchange, reply, user
from tests.support.stores import fill, stored
from transcript import Replacement


async def test_one_instance_hears_each_step_in_order(store):
    spy = Spy()
    async with Host(store, lambda: spy) as host:
        await chat(host, 0)
        await chat(host, 1)

    turn = ["assemble", "commit_turn", "ingest_batch", "ingest", "ingest", "after_turn", "maintain"]
    assert spy.names() == ["bootstrap", "maintain", *turn, *turn, "dispose"]
    commit, after = spy.params("commit_turn")[1], spy.params("after_turn")[1]
    assert (commit.advancement_key, commit.messages) == ("turn-1", exchange(1))
    assert (commit.admission.raw_seq, commit.terminal.raw_seq) == (3, 4)
    assert (after.messages, after.pre_prompt_message_count) == (exchange(0) + exchange(1), 2)


async def test_an_engine_assembles_before_every_call_and_never_sees_the_turn_under_way(store):
    seen = []

    async def assemble(_, params):
        page = await params.runtime_context.read()
        seen.append((params.messages, [entry.message for entry in page.entries], params.prompt))
        return AssembleResult(messages=params.messages)

    await fill(store, 1)
    async with Host(store, engine(assemble=assemble)) as host:
        await run(host, "k", "go", ScriptedModel(tool_call("read"), "end"))

    assert seen == [(exchange(0), exchange(0), "go")] * 2


async def test_an_engine_catches_up_with_turns_that_came_without_it(store):
    await fill(store, 2)
    async with Host(store) as host:
        await chat(host, 2)
    async with Host(store, Spy) as host:
        await host.assemble("chat")
        assert len(await remembered(store)) == 6
        await chat(host, 3)

    assert await remembered(store) == [message["content"] for message in await stored(store)]


async def test_two_hosts_deliver_each_turn_once_between_them(store, other):
    async with Host(store, Spy) as one, Host(other, Spy) as two:
        await asyncio.gather(*(chat((one, two)[n % 2], n) for n in range(8)))

    assert await remembered(store) == [message["content"] for message in await stored(store)]


async def test_a_heartbeat_is_marked_even_when_it_is_delivered_later(store):
    async with Host(store) as host:
        await chat(host, 0, heartbeat=True)
    spy = Spy()
    async with Host(store, lambda: spy) as host:
        await chat(host, 1)

    assert [params.is_heartbeat for params in spy.params("ingest")] == [True, True, False, False]
    assert [params.is_heartbeat for params in spy.params("after_turn")] == [True, False]


@pytest.mark.parametrize("mode", ["foreground", "background"])
async def test_maintenance_can_rewrite_and_use_the_model(store, mode):
    async def summariser(request):
        return f"short for {request.prompt}"

    async def maintain(_, params):
        context = params.runtime_context
        assert context.allow_deferred_compaction_execution == (mode == "background")
        replacements = [
            Replacement(entry.id, reply((await context.llm.complete([entry.message])).text))
            for entry in (await context.read()).entries
            if entry.role == "assistant" and entry.revision == 1
        ]
        return await context.rewrite_transcript_entries(replacements)

    maintainer = engine(maintain=maintain, turn_maintenance_mode=mode)
    async with Host(store, maintainer, summariser=summariser, strict=True) as host:
        await chat(host, 0)
        await host.idle()
        assert (await chat(host, 1)).messages[1] == reply("short for answer 0")


async def test_only_maintenance_is_lent_the_rewrite_function(local):
    spy = Spy()
    async with Host(local, lambda: spy) as host:
        await chat(host, 0)
    lent = {
        name
        for name, params in spy.calls
        if getattr(getattr(params, "runtime_context", 0), "rewrite_transcript_entries", 0)
    }
    assert lent == {"maintain"}


async def test_no_turn_waits_for_background_maintenance_but_disposal_does(store):
    events, started, release = [], asyncio.Event(), asyncio.Event()

    async def maintain(_, params):
        started.set()
        await release.wait()
        events.append(params.session_target.head.partition("-")[0])

    async def dispose(_):
        events.append("disposed")

    slow = engine(maintain=maintain, dispose=dispose, turn_maintenance_mode="background")
    await fill(store, 1)
    async with Host(store, slow) as host:
        await host.assemble("chat")
        await started.wait()
        for n in (1, 2, 3):
            await chat(host, n)
        assert events == []
        asyncio.get_running_loop().call_later(0.05, release.set)

    assert events == ["2", "8", "disposed"]  # three requests merged into one rerun


async def test_an_addition_goes_before_the_system_prompt_or_after_its_cache_boundary(local):
    async def assemble(_, params):
        return {"messages": [], "systemPromptAddition": "Extra.", "estimatedTokens": 7}

    async with Host(local, engine(assemble=assemble)) as host:
        plain = await host.assemble("chat", system_prompt="Base.")
        cached = await host.assemble("chat", system_prompt=f"Base.\n{CACHE_BOUNDARY}\nToday.")

    assert plain.system_prompt == "Extra.\n\nBase." and plain.engine_tokens == 7
    assert cached.system_prompt == "Base.\n\nExtra.\n\nToday."
    assert plain.request() == {"messages": [{"role": "system", "content": "Extra.\n\nBase."}]}


async def test_the_host_counts_for_an_engine_that_gives_no_estimate(local):
    await fill(local, 3)
    async with Host(local, Spy) as host:
        assert (await host.assemble("chat")).engine_tokens == (await local.window("chat")).tokens


async def test_an_engine_gets_only_the_host_parameters_that_it_accepts(local):
    await fill(local, 8, make=bulky(100))
    spy = Spy(accepted_host_params=["sessionKey", "unknown"])
    async with Host(local, lambda: spy, strict=True) as host:
        await chat(host, 8)
        assert (await host.compact("chat", force=True)).compacted

    [assemble], [compact] = spy.params("assemble"), spy.params("compact")
    assert assemble.session_key == "chat" and assemble.session_id and assemble.token_budget
    withheld = assemble.prompt, assemble.runtime_settings, assemble.runtime_context
    assert withheld == (None, None, None)
    assert compact.abort_signal and spy.params("maintain")[0].abort_signal is None


async def test_parameters_are_read_only_and_cross_the_wire_in_camel_case(local):
    spy = Spy()
    async with Host(local, lambda: spy, context_window=40_000, model="m") as host:
        await chat(host, 0)

    [params] = spy.params("assemble")
    for target, name in ((params, "prompt"), (params.runtime_settings.limits, "max_output_tokens")):
        with pytest.raises(ValidationError):
            setattr(target, name, 1)
    wire = params.to_wire()
    settings = wire["runtimeSettings"]
    assert (settings["schemaVersion"], settings["limits"]["promptTokenBudget"]) == (1, 30_000)
    assert settings["contextEngineSelection"] == {"selectedId": "spy", "source": "configured"}
    assert settings["model"]["resolved"] == "m" and wire["runtimeContext"]["tokenBudget"] == 30_000
    assert AssembleParams.model_validate(wire).session_target.session_key == "chat"


class Undeclared:
    """Has the mandatory methods, and nothing of the base class."""

    info = EngineInfo(id="old", name="Old")
    ingest = assemble = compact = print


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (Undeclared, "transcript_semantics"),
        (lambda: Spy(transcript_semantics=None), "transcript_semantics"),
        (lambda: Spy(transcript_semantics=TranscriptSemantics()), "transcript_semantics"),
        (engine(commit_turn=None), "commit_turn"),
    ],
)
async def test_an_engine_that_is_not_durable_is_passed_over_with_the_reason(local, factory, reason):
    async with Host(local, factory) as host:
        context = await chat(host, 0)
    assert context.engine == "legacy" and reason in context.fallback_reason
    assert await local.notices.list("quarantine") == []


async def test_an_engine_that_was_passed_over_is_tried_again_and_has_missed_nothing(local):
    spy = Spy(transcript_semantics=None)
    async with Host(local, lambda: spy) as host:
        await chat(host, 0)
        spy.info = Spy().info
        assert (await chat(host, 1)).engine == "spy"
    assert len(await remembered(local)) == 4


@pytest.mark.parametrize("operation", ["agent-run", "manual-compact", "subagent-spawn"])
async def test_a_host_that_lacks_a_capability_refuses_with_the_engines_own_message(
    local, operation
):
    needs = HostRequirement(
        required_capabilities=["assemble-before-prompt"], unsupported_message="Use a full host."
    )
    spy = Spy(host_requirements={operation: needs})
    async with Host(local, lambda: spy, capabilities=["bootstrap", "maintain"]) as host:
        with pytest.raises(UnmetRequirements, match=r"assemble-before-prompt.*Use a full host"):
            await {
                "agent-run": lambda: chat(host, 0),
                "manual-compact": lambda: host.compact("chat"),
                "subagent-spawn": lambda: host.spawn("chat", "child"),
            }[operation]()

    assert spy.names() == ["dispose"]
    assert await local.drafts.list() == [] and (await local.conversations()).items == []


async def test_such_a_host_can_degrade_instead_and_calls_only_what_it_declares(local):
    needs = {"agent-run": HostRequirement(required_capabilities=["compact"])}
    spy = Spy()
    options = {"capabilities": ["after-turn"], "if_unsupported": "degrade"}
    async with Host(local, lambda: Spy(host_requirements=needs), **options) as host:
        assert (await chat(host, 0)).engine == "legacy"
    async with Host(local, lambda: spy, **options) as host:
        await chat(host, 1)
    assert set(spy.names()) == {"commit_turn", "ingest_batch", "ingest", "after_turn", "dispose"}


async def test_the_host_answers_an_engines_own_tools(store):
    async def call_tool(_, params):
        return f"{params.name} found {params.arguments['what']} in {params.session_key}"

    tool = EngineTool(name="recall", description="Finds.", parameters={"type": "object"})
    model = ScriptedModel(tool_call("recall", {"what": "it"}), "end")
    async with Host(store, engine(tools=[tool], call_tool=call_tool)) as host:
        turn = await run(host, "k", "go", model, tool=pytest.fail)

    assert model.contexts[0].tools[0]["function"]["name"] == "recall"
    assert turn.messages[2]["content"] == "recall found it in chat"


class Notes(MemoryPlugin):
    taken = 0

    async def prepare(self, params):
        self.taken += 1
        return f"Snapshot {self.taken} for {params.prompt}."


async def test_memory_is_one_snapshot_a_turn_which_a_plugin_engine_places_itself(local):
    async def assemble(_, params):
        addition = f"<{build_memory_system_prompt_addition()}>"
        return AssembleResult(messages=params.messages, system_prompt_addition=addition)

    prompts = []
    for n, choice in enumerate(("legacy", engine(assemble=assemble), Spy)):
        model = ScriptedModel(tool_call("read"), "end")
        async with Host(local, choice, memory=Notes) as host:
            await run(host, f"k{n}", "go", model)
        prompts.append({context.system_prompt for context in model.contexts})

    assert prompts == [{"Snapshot 1 for go."}, {"<Snapshot 1 for go.>"}, {None}]
    assert build_memory_system_prompt_addition() is None


async def test_a_broken_memory_plugin_stops_no_reply_and_spares_the_engine(local):
    class Broken(Notes):
        def render(self, snapshot, **_):
            raise KeyError("gone")

    async with Host(local, Spy, memory=Broken) as host:
        assert (await chat(host, 0)).engine == "spy"
        assert "KeyError" in (await host.status()).memory_error
    async with Host(local, memory=Broken, strict=True) as host:
        with pytest.raises(EngineError):
            await chat(host, 1)


async def test_a_backend_with_its_own_thread_is_seeded_again_only_when_the_epoch_changes(local):
    await fill(local, 8, make=bulky(100))
    backend = ThreadBackend(lambda thread: reply(f"I hold {len(thread)} messages."))
    async with Host(local, EpochEngine) as host:
        for n in range(3):
            await run(host, f"a{n}", "more", backend)
        assert backend.seedings == 1 and len(backend.thread) == 38
        await host.compact("chat", force=True)
        for n in range(2):
            await run(host, f"b{n}", "more", backend)
        assert backend.seedings == 2
        await run(host, "c", "instead", backend, replaces="b1")
        context = await host.assemble("chat")

    assert backend.seedings == 3 and backend.thread == context.messages
    assert "<summary>" in shown(context) and user("instead") in backend.thread
