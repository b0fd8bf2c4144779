"""The real google-genai SDK, against a server that refuses what Gemini does."""

import base64
import json

import pytest
from google.genai import errors, types

from engines import Host
from tests.providers.test_random_conversations import ENGINES, WINDOW, Conversation
from tests.support import providers_gemini as gemini
from tests.support import providers_media as media
from tests.support.agents import words
from tests.support.providers import Say
from tests.support.providers_strict import CLAUDE, GEMINI, StrictProviders
from tests.support.replay import Round, by_call_model, by_own_loop, play
from transcript import InvalidMessage, Store
from transcript.messages import plain, read_reply

NEW, OLD = GEMINI.models
SCHEMA = types.Schema(type="OBJECT", properties={"city": types.Schema(type="STRING")})
TOOL = types.Tool(
    function_declarations=[
        types.FunctionDeclaration(name=name, description="Looks.", parameters=SCHEMA)
        for name in ("weather", "time")
    ]
)
CITIES = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]


@pytest.fixture
async def providers():
    async with StrictProviders() as providers:
        yield providers


@pytest.fixture
async def host(store):
    host = Host(store, "lossless", tools=[TOOL], system_prompt="Be brief.", strict=True)
    yield host
    await host.close()


def asked(host, providers, key, *rounds, model=NEW, opening="Well?"):
    return play(host, providers, "chat", opening, rounds, model=model, advancement_key=key)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", GEMINI.models)
async def test_a_plain_loop_finishes_its_turn(store, host, providers, model, stream):
    providers.script += [Say("Looking.", CITIES, "Hmm."), Say("Rain, and sun.")]
    opening = types.UserContent("Well?")

    async with host.turn("chat", opening, advancement_key="1") as turn:
        while not turn.done:
            for call in reversed(turn.pending_calls):
                await turn.add_result(call, f"Fine in {call.arguments['city']}")
            await turn.call_model(lambda c: providers.ask(model, stream=stream, **c.request()))

    assert (turn.reply, providers.refused) == ("Rain, and sun.", [])
    entries = (await store.read("chat")).entries
    assert [each.role for each in entries] == ["user", "assistant", "tool", "tool", "assistant"]
    last = providers.requests[-1]
    _, reply, results = last.messages
    assert [part.get("text") for part in reply["parts"]] == ["Hmm.", "Looking.", None, None]
    assert base64.urlsafe_b64decode(reply["parts"][2]["thoughtSignature"]) == gemini.signature(last)
    assert [part["functionResponse"]["response"] for part in results["parts"]] == [
        {"output": "Fine in Oslo"},
        {"output": "Fine in Rome"},
    ]
    assert last.body["systemInstruction"]["parts"][0]["text"].endswith("Be brief.")
    [tool] = last.body["tools"]
    assert [each["name"] for each in tool["functionDeclarations"]][:2] == ["weather", "time"]
    recorded = (await store.calls.list("chat"))[0]
    assert (recorded.model, recorded.input_tokens) == (model, last.tokens)


@pytest.mark.parametrize("model", GEMINI.models)
async def test_results_that_the_sdk_makes_without_ids_answer_their_calls(host, providers, model):
    def result(call):
        part = types.Part.from_function_response(name=call.name, response=call.arguments)
        return types.Content(role="tool", parts=[part])

    rounds = Round(Say(calls=CITIES), [result, result]), Round(Say("Done."))
    await asked(host, providers, "1", *rounds, model=model)

    parts = providers.requests[-1].messages[-1]["parts"]
    assert [p["functionResponse"]["response"] for p in parts] == [given for _, given in CITIES]
    assert providers.refused == []


async def test_another_models_calls_go_with_the_stand_in_for_a_signature(host, providers):
    providers.script += [Say(calls=CITIES, thinking="Hmm."), Say("Done.")]
    claude = CLAUDE.models[0]
    async with host.turn("chat", "Well?", advancement_key="1", dialect="anthropic") as turn:
        await turn.call_model(lambda context: providers.ask(claude, **context.request()))
        for call in turn.pending_calls:
            await turn.add_result(call, "Fine")
        await turn.add(
            await providers.ask(NEW, **(await turn.assemble(dialect="gemini")).request())
        )

    to_claude, to_gemini = providers.requests
    assert to_claude.body["tools"][1]["input_schema"]["properties"] == {"city": {"type": "string"}}
    signatures = [part.get("thoughtSignature") for part in to_gemini.messages[1]["parts"]]
    assert (signatures, turn.reply, providers.refused) == ([gemini.SKIP, None], "Done.", [])


async def test_an_image_comes_back_to_gemini_and_goes_to_another_provider(host, providers):
    data = media.png(300, 200)
    opening = types.UserContent(["See?", types.Part.from_bytes(data=data, mime_type="image/png")])
    await asked(host, providers, "1", Round(Say("Yes.")), opening=opening)
    await asked(host, providers, "2", Round(Say("Yes.")), model=CLAUDE.models[0])

    to_gemini, to_claude = (each.messages[0] for each in providers.requests)
    assert base64.urlsafe_b64decode(to_gemini["parts"][1]["inlineData"]["data"]) == data
    assert to_claude["content"][1]["source"]["data"] == base64.b64encode(data).decode()


async def test_a_signature_that_is_refused_is_left_out_from_then_on(store, host, providers):
    reply = types.ModelContent([types.Part(text="Hi", thought_signature=b"from elsewhere")])
    await store.commit_turn("chat", [types.UserContent("Hello"), reply], advancement_key="0")
    for key in "12":
        await asked(host, providers, key, Round(Say("Fine.")))

    assert [each.refusal for each in providers.refused] == ["Corrupted thought signature."]
    assert [repair.kind for repair in await host.repairs("chat")] == ["no-reasoning"]


async def test_an_overflow_compacts_and_the_turn_goes_on(store, host, providers):
    for n in range(12):
        turn = [types.UserContent(words(600, n)), types.ModelContent(words(600, n + 20))]
        await store.commit_turn("chat", turn, advancement_key=f"old {n}")
    providers.limit = 10_000

    assert (await asked(host, providers, "1", Round(Say("Fine.")))).reply == "Fine."
    assert [each.rule for each in providers.refused] == [gemini.WINDOW]
    assert (await store.window("chat")).summary


async def test_a_stream_that_breaks_off_stores_no_reply(host, providers):
    providers.script.append(Say("Half of it", breaks=True))
    async with host.turn("chat", "Well?", advancement_key="1", dialect="gemini") as turn:
        with pytest.raises(InvalidMessage, match="cut off"):
            await turn.call_model(lambda c: providers.ask(NEW, stream=True, **c.request()))
        assert len(turn.messages) == 1


@pytest.mark.parametrize("reason", types.FinishReason)
def test_no_call_runs_unless_the_model_stopped_of_itself(reason):
    content = types.ModelContent([types.Part.from_function_call(name="weather", args={})])
    candidate = types.Candidate(content=content, finish_reason=reason)
    try:
        runs = not read_reply(types.GenerateContentResponse(candidates=[candidate])).broken
    except InvalidMessage as error:
        assert reason.value in str(error)
        runs = False
    assert runs == (reason == types.FinishReason.STOP)


def test_a_content_loads_again_as_it_was():
    part = types.Part(function_call={"name": "f", "args": {"a_b": None}}, thought_signature=b"\xff")
    content = types.ModelContent([part])
    assert types.Content.model_validate(plain(content)).model_dump() == content.model_dump()


QUESTION = {"role": "user", "parts": [{"text": "Well?"}]}
CALLING = {"role": "model", "parts": [{"functionCall": {"name": "f"}}]}
ANSWER = {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {}}}]}


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        ([QUESTION | {"role": "system"}], "valid role"),
        ([CALLING, ANSWER], "immediately after a user turn"),
        ([QUESTION, ANSWER], "immediately after a function call"),
        ([QUESTION, CALLING, QUESTION], "number of function response parts"),
        ([QUESTION, CALLING, json.loads(json.dumps(ANSWER).replace('"f"', '"g"'))], "not match"),
        ([QUESTION, CALLING, ANSWER], "missing a thought_signature"),
    ],
)
async def test_the_server_refuses_what_gemini_does(providers, contents, complaint):
    with pytest.raises(errors.ClientError, match=complaint):
        await providers.ask(NEW, contents=contents)


class WithoutFiles(Conversation):
    async def turn(self, event):
        await super().turn("plain" if event in ("image", "pdf") else event)


@pytest.mark.parametrize("loop", [by_call_model, by_own_loop])
@pytest.mark.parametrize("engine", ENGINES)
async def test_a_conversation_in_which_everything_happens_is_never_refused(
    sqlite_path, engine, loop
):
    async with Store.open(sqlite_path) as store, StrictProviders(limit=WINDOW) as providers:
        conversation = WithoutFiles(store, engine, providers, GEMINI, engine + loop.__name__, loop)
        await conversation.run()

    assert [each.refusal for each in providers.refused] == []
    assert any(map(conversation.is_pruned, providers.requests))
