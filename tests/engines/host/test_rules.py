"""What providers are known to refuse never reaches them."""

import json

import pytest

from engines import Host
from tests.support.agents import shown, words
from tests.support.files import image, pdf
from tests.support.messages import calls, exchange, reply, result, user
from transcript.messages import DIALECTS, as_text, count_tokens, dialect_of, text_of, tool_name

SAY = {"type": "text", "text": "OK"}


@pytest.fixture
def send(local):
    async def send(messages, prompt="Next", **settings):
        key = str(len((await local.conversations()).items))
        await local.commit_turn(key, messages, advancement_key="k")
        async with Host(local, context_window=200_000) as host:
            return await host.assemble(key, prompt=prompt, **settings)

    return send


def images_in(context):
    return [len(dialect_of(each).images(each)) for each in context.messages]


async def test_chat_gets_one_system_message_and_then_each_side_in_turn(send):
    system = [{"role": "system", "content": text} for text in ("One.", "Two.")]
    stored = [system[0], reply("Hi"), user("a"), system[1], user("b"), calls("c"), result("c")]
    sent = (await send(stored, system_prompt="Own.")).request()["messages"]
    roles = ["system", "user", "assistant", "user", "assistant", "tool", "assistant", "user"]
    assert [each["role"] for each in sent] == roles
    assert (sent[0]["content"], sent[3]["content"]) == ("Own.\n\nOne.\n\nTwo.", "a\n\nb")


async def test_speakers_who_are_joined_stay_named(send):
    [sent] = (await send([user("a") | {"name": "x"}, user("b") | {"name": "y"}], None)).messages
    assert sent == user("x:\n\na\n\ny:\n\nb")


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses"])
@pytest.mark.parametrize("arguments", ['{"path": "no', "", "[1]", "null"])
async def test_arguments_are_an_objects_json_and_ids_are_short(send, dialect, arguments):
    long, item = "x" * 90, {"type": "function_call", "name": "read", "arguments": arguments}
    stored = {
        "openai-chat": [calls(long, arguments=arguments), result(long)],
        "openai-responses": [
            item | {"call_id": long},
            {"type": "function_call_output", "call_id": long, "output": "done"},
        ],
    }[dialect]
    _, asked, answered, *_ = (await send([user("Go"), *stored])).messages
    [call], [answer] = DIALECTS[dialect].calls(asked), DIALECTS[dialect].results(answered)
    written = asked.get("arguments") or asked["tool_calls"][0]["function"]["arguments"]
    assert isinstance(json.loads(written), dict)
    assert len(call.id) <= 40 and (answer.call_id, answer.text) == (call.id, "done")


async def test_a_models_maker_may_have_rules_of_its_own(send):
    stored = [user("Go"), calls("call_1", "call_2"), result("call_1"), result("call_2")]
    _, asked, *answers = (await send(stored, None, model="devstral-2")).messages
    ids = [call["id"] for call in asked["tool_calls"]]
    assert ids == [each["tool_call_id"] for each in answers] and len(set(ids)) == 2
    assert all(len(each) == 9 and each.isalnum() for each in ids)
    first, second = (await send(stored, model="google/gemini-3-pro")).messages[1]["tool_calls"]
    assert "thought_signature" in str(first) and "thought_signature" not in str(second)


@pytest.mark.parametrize(
    ("block", "tokens"),
    [
        (lambda: image(750, 200), 200),
        (lambda: image(200, 750, kind="jpeg"), 200),
        (lambda: image(750, 200, kind="webp"), 200),
        (lambda: image(750, 200, kind="gif"), 200),
        (lambda: image(15_680, 750), 157),
        (lambda: pdf(1, side=900, seed=1), 2_500),
        (lambda: pdf(30), 75_000),
    ],
)
def test_an_image_counts_by_its_size_and_a_pdf_by_its_pages(block, tokens):
    assert count_tokens(user([block()])) == 4 + tokens


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_oldest_images_give_way_in_steps(send, dialect):
    async def left(count):
        stored = [each for _ in range(count) for each in (user([image()]), reply("A dot."))]
        return images_in(await send(stored, dialect=dialect))[::2][:count]

    most = 100 if dialect == "anthropic" else 50
    gone = most // 4
    assert await left(most) == [1] * most
    assert await left(most + 1) == [0] * gone + [1] * (most + 1 - gone)
    assert await left(most + 5) == [0] * gone + [1] * (most + 5 - gone)


async def test_large_images_and_many_bytes_have_lower_limits(send):
    wide = [each for _ in range(21) for each in (user([image(2_001, 1)]), reply("A line."))]
    assert sum(images_in(await send(wide, dialect="anthropic"))) == 16
    assert sum(images_in(await send([user([image(8_001, 1)])], dialect="anthropic"))) == 0
    heavy = [user([image(1_000, 1_000, seed=1)]), calls("c"), result("c", "")] * 5
    context = await send(heavy, dialect="anthropic")
    assert sum(images_in(context)) == 3 and context.repairs == ["media-limit"]


async def test_the_newest_request_keeps_its_files(send):
    context = await send(exchange(0), user([image()] * 60), dialect="openai-chat")
    assert images_in(context) == [0, 0, 60]


@pytest.mark.parametrize("source", ["openai-chat", "openai-responses", "anthropic", "pydantic-ai"])
@pytest.mark.parametrize("target", ["openai-chat", "openai-responses", "anthropic", "pydantic-ai"])
async def test_tools_and_documents_follow_a_change_of_provider(send, source, target):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tool = DIALECTS[source].tool("read", "Reads.", schema)
    stored = DIALECTS[source].sendable(user([pdf(3)]))
    context = await send([*stored, reply("Read.")], dialect=target, tools=[tool])
    assert context.tools == [DIALECTS[target].tool("read", "Reads.", schema)]
    assert dialect_of(context.messages[0]).name == target
    assert count_tokens(context.messages[0]) == 4 + 7_500


async def test_a_tool_that_another_provider_runs_is_left_out(send):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"type": "file_search"}]
    for dialect, names in ("anthropic", ["web_search"]), ("openai-responses", ["file_search"]):
        context = await send(exchange(0), dialect=dialect, tools=tools)
        assert [*map(tool_name, context.tools)] == names


@pytest.mark.parametrize(
    ("boundary", "dialect"),
    [
        (reply([{"type": "compaction", "content": "So far.", "signature": "s"}]), "anthropic"),
        ({"type": "compaction", "id": "c", "encrypted_content": "abcd"}, "openai-responses"),
    ],
)
async def test_what_precedes_a_providers_compaction_is_neither_sent_nor_counted(
    send, boundary, dialect
):
    stored = [user(words(5_000)), boundary, *exchange(1), boundary, *exchange(2)]
    context = await send(stored, dialect=dialect, token_budget=1_000)
    first, *rest = context.messages
    assert first == boundary and [*map(text_of, rest)] == ["question 2", "answer 2", "Next"]
    assert context.estimated_tokens < 100 and context.repairs == ["provider-compaction"]
    assert "word1" in shown(await send(stored, dialect="openai-chat"))


async def test_a_paused_tool_of_the_providers_stays_until_the_user_speaks(send):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    paused = [user("Search"), reply([SAY, search])]
    assert (await send(paused, None)).messages == paused
    assert (await send(paused)).messages[1] == reply([SAY])
    assert (await send([*paused, reply([found])])).messages[1] == reply([SAY, search, found])
    assert (await send([user("Search"), reply([found, SAY])])).messages[1] == reply([SAY])


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_last_result_of_a_running_call_is_sent(send, dialect):
    def results(*blocks):
        return user([{"type": "tool_result", **block} for block in blocks])

    stored = [
        *(
            user("Build"),
            calls("t"),
            results({"tool_use_id": "t", "status": "running"}),
            calls("w"),
        ),
        results({"tool_use_id": "w"}, {"tool_use_id": "t", "content": "FINAL"}),
        reply("Built."),
    ]
    texts = [*map(text_of, (await send(stored, dialect=dialect)).messages)]
    assert "FINAL" in texts[-3]


@pytest.mark.parametrize("case", ["many", "heavy", "wide"])
async def test_files_that_no_request_could_hold_cost_the_older_ones_nothing(send, case):
    heavy = {"type": "image", "source": image()["source"] | {"data": "A" * 19_000_000}}
    upload = {"many": [image()] * 101, "heavy": [heavy], "wide": [image(8_001, 1)]}[case]
    stored = [user([image()] * 30), reply("Dots."), user(upload)]
    assert images_in(await send(stored, dialect="anthropic")) == [30, 0, 0]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "odd",
    [
        [{"type": "note", "content": "a"}, {"type": "note", "content": "b"}],
        [{"role": "critic", "content": "a"}, {"role": "judge", "content": "b"}],
        [{"role": "assistant", "text": "a"}, {"role": "assistant", "text": "b"}],
    ],
)
async def test_messages_of_an_unfamiliar_shape_are_not_joined(send, dialect, odd):
    sent = (await send([user("Go"), *odd], dialect=dialect)).messages
    if dialect in ("langchain", "gemini"):  # their SDKs would raise, so these go as text
        assert all(as_text(each) in "".join(map(text_of, sent)) for each in odd)
    else:
        assert sent[1:3] == odd
