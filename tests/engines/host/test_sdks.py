"""The host between the real SDKs and a mock that refuses what the providers refuse."""

import pytest

from engines import ContextOverflow, Host
from tests.support.agents import run, words
from tests.support.providers import SERVED, Provider, Say
from transcript import InvalidMessage
from transcript.messages import DIALECTS, dialect_of, text_of

pytestmark = pytest.mark.slow

each_provider = pytest.mark.parametrize("dialect", SERVED)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def host_for(store, dialect, **options):
    tools = [DIALECTS[dialect].tool("look", "Looks.", {"type": "object", "properties": {}})]
    return Host(store, dialect=dialect, system_prompt="Be brief.", tools=tools, **options)


def tool_turn():
    return [
        Say("Looking.", calls=[("look", {}), ("look", {})], thinking="hm"),
        Say("ok", thinking="so"),
    ]


@each_provider
@streamed_or_not
async def test_turns_with_tools_and_reasoning_are_accepted_through_compactions(
    local, dialect, stream
):
    async with Provider() as provider, host_for(local, dialect, context_window=4000) as host:
        for n in range(8):
            provider.script += tool_turn()
            model = provider.model(stream=stream)
            await run(host, f"t{n}", f"question {n}", model, tool=lambda _: words(200))

    assert [request.refusal for request in provider.requests] == [None] * 16
    assert len(await local.sessions("chat")) > 1
    assert all(call.input_tokens for call in await local.calls.list("chat"))


@each_provider
@streamed_or_not
async def test_a_prompt_that_the_provider_finds_too_long_is_compacted_and_sent_again(
    local, dialect, stream
):
    async with Provider(limit=3000) as provider, host_for(local, dialect) as host:
        ran = []
        for n in range(6):
            provider.script += tool_turn()
            model = provider.model(stream=stream)
            await run(host, f"t{n}", "go on", model, tool=lambda c: ran.append(c) or words(200))

    refused = [request for request in provider.requests if request.refusal]
    assert refused and all(request.tokens > 3000 for request in refused)
    assert len(ran) == 12 and len(await local.sessions("chat")) > 1
    assert sum(bool(call.error) for call in await local.calls.list("chat")) == len(refused)


@each_provider
async def test_a_request_that_can_never_fit_ends_in_a_clear_error_after_a_few_tries(local, dialect):
    async with Provider(limit=100) as provider, host_for(local, dialect) as host:
        with pytest.raises(ContextOverflow, match="context_window"):
            await run(host, "k", words(500), provider.model(stream=False))

    assert len(provider.requests) <= 5 and await local.drafts.get("chat")


@each_provider
async def test_a_conversation_goes_on_after_an_abort_an_empty_result_and_half_an_emoji(
    local, dialect
):
    async with Provider(tool_turn()[0]) as provider, host_for(local, dialect) as host:
        model = provider.model(stream=False)
        system = DIALECTS[dialect].system_message("A standing rule.")
        async with host.turn(
            "chat", [system, DIALECTS[dialect].user_message("half \ud83d")], advancement_key="a"
        ) as turn:
            await turn.call_model(model)
            await turn.add_result(turn.pending_calls[0], "")
            await turn.abort()
        await run(host, "b", "and now?", model)

    assert [request.refusal for request in provider.requests] == [None, None]
    assert str(provider.requests[-1].body).count("A standing rule.") == 1


@pytest.mark.parametrize("dialect", ["anthropic", "openai-responses"])
async def test_reasoning_from_before_a_compaction_is_left_out_and_stays_stored(local, dialect):
    def signed(messages):
        return sum(len(dialect_of(message).signed(message)) for message in messages)

    async with Provider() as provider, host_for(local, dialect) as host:
        for n in range(4):
            provider.script += tool_turn()
            await run(host, f"t{n}", "go", provider.model(stream=False), tool=lambda _: words(100))
        assert signed((await host.assemble("chat", prompt="more")).messages) == 8
        assert (await host.compact("chat", force=True)).compacted

        assert signed((await host.assemble("chat", prompt="more")).messages) == 0
        assert signed((await local.window("chat")).messages) == 2


async def test_a_host_that_streams_by_itself_uses_assemble_add_and_recover(local):
    async with Provider(limit=600) as provider, Host(local) as host:
        for n in range(4):
            async with host.turn("chat", words(120, n), advancement_key=f"t{n}") as turn:
                while not turn.done:
                    request = (await turn.assemble()).request()
                    try:
                        async with provider.openai.chat.completions.stream(
                            model="m", **request
                        ) as s:
                            await turn.add(await s.get_final_completion())
                    except Exception as error:
                        if not await turn.recover(error):
                            raise

    assert any(request.refusal for request in provider.requests)
    assert (await local.conversation("chat")).turns == 4


@each_provider
async def test_a_stream_that_ends_early_leaves_the_turn_for_its_retry(local, dialect):
    script = Say("Half", breaks=True), "Whole."
    async with Provider(*script) as provider, host_for(local, dialect) as host:
        with pytest.raises((InvalidMessage, RuntimeError), match=r"cut off|response\.completed"):
            await run(host, "k", "go", provider.model(stream=True))
        turn = await run(host, "k", "go", provider.model(stream=True))
    assert list(map(text_of, turn.messages)) == ["go", "Whole."]


@each_provider
@streamed_or_not
async def test_the_model_function_of_the_turns_also_writes_the_summaries(local, dialect, stream):
    async with Provider() as provider:
        model = provider.model(stream=stream)
        async with host_for(local, dialect, summariser=model) as host:
            provider.script += [*[Say("Noted.")] * 4, Say("The gist.", thinking="hm")]
            for n in range(4):
                await run(host, f"t{n}", words(200, n), model)
            outcome = await host.compact("chat", force=True)

    assert (outcome.summary, outcome.details["method"]) == ("The gist.", "model")
    assert [request.refusal for request in provider.requests] == [None] * 5
