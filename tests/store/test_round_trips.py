import asyncio

from anthropic.types import TextBlock, ThinkingBlock
from openai.types.chat import ChatCompletionMessage

from tests.support.messages import calls, reply, result, user
from tests.support.stores import messages_of, stored
from transcript import Replacement

AWKWARD = {
    "z": "first",
    "role": "user",
    "content": "NUL \0, its spelling \\u0000, 中文 😀 \u2028 '\"; --",
    "\0": {"b": 1, "a": [None, True, {}, []]},
    "integers": [0, -1, 2**53 + 1, 2**64, -(10**400)],
    "floats": [1.0, -0.0, 0.1, 1e22, 5e-324, 1.7976931348623157e308],
}
TORN = {**AWKWARD, "content": "half an emoji \ud83d", "\udc00": "\0"}


async def every_reading(store, key="chat"):
    yield await stored(store, key)
    for _ in range(3):  # decoded, then copied from the cache
        yield (await store.window(key, token_budget=10_000_000)).messages
    yield (await store.turn(key, "k")).messages


async def assert_exact(store, turn):
    for status in ("committed", "duplicate"):
        done = await store.commit_turn("chat", turn, advancement_key="k")
        assert (done.status, done.differs, repr(done.messages)) == (status, False, repr(turn))
    await store.fork("chat", "copy")
    for key in ("chat", "copy"):
        async for messages in every_reading(store, key):
            assert repr(messages) == repr(turn)


async def test_nul_key_order_and_numbers_come_back_exactly(store):
    await assert_exact(store, [AWKWARD, calls("a"), result("a", "\0")])


async def test_a_lone_surrogate_comes_back_exactly(store):
    await assert_exact(store, [TORN, reply("\ude00")])


async def test_signed_reasoning_keeps_its_blocks_order_and_unknown_fields(store):
    blocks = [
        {"type": "thinking", "thinking": "first", "signature": "c2ln+/==", "novel": [1]},
        {"type": "text", "text": "so"},
        {"type": "redacted_thinking", "data": "b3BhcXVl"},
        {"type": "tool_use", "id": "a", "name": "read", "input": {"z": 1, "a": 2}},
    ]
    await assert_exact(store, [user("go"), {"role": "assistant", "content": blocks}])


async def test_an_unfamiliar_shape_is_stored_counted_and_passed_through(store):
    await assert_exact(store, [{}, {"speaker": "me", "words": ["a"]}, {"role": ["odd"]}])
    assert (await store.window("chat")).tokens > 0


async def test_awkward_text_survives_wherever_json_is_kept(store):
    attempt = await store.drafts.admit("chat", [TORN], advancement_key="k", metadata=TORN)
    draft = await store.drafts.get("chat")
    [entry] = (await attempt.commit()).entries
    await store.rewrite_transcript_entries("chat", [Replacement(entry.id, AWKWARD)])
    await store.update_metadata("chat", TORN)
    note = await store.add_note("chat", TORN)
    session = await store.create_successor("chat", summary="\0 \ud83d", metadata=TORN)

    kept = [
        draft.messages[0],
        draft.metadata,
        (await store.turn("chat", "k")).metadata,
        (await store.revisions("chat", entry.id))[0].message,
        (await store.conversation("chat")).metadata,
        note.message,
        session.metadata,
    ]
    assert {repr(each) for each in kept} == {repr(TORN)}
    assert (await store.window("chat", token_budget=100)).summary == "\0 \ud83d"


async def test_sdk_objects_are_dumped_as_the_sdks_do_also_when_nested(store):
    blocks = [
        ThinkingBlock(type="thinking", thinking="hm", signature="c2ln"),
        TextBlock(type="text", text="hi", novel=1),
    ]
    whole = ChatCompletionMessage(role="assistant", content="hi", refusal=None)

    await store.commit_turn("chat", iter([whole, reply(blocks)]), advancement_key="k")

    assert await stored(store) == [
        {"role": "assistant", "content": "hi", "refusal": None},
        reply(
            [
                {"type": "thinking", "thinking": "hm", "signature": "c2ln"},
                {"type": "text", "text": "hi", "novel": 1},
            ]
        ),
    ]


async def test_changing_a_message_while_its_commit_waits_changes_nothing(store):
    turn = [user("as sent")]
    waiting = asyncio.create_task(store.commit_turn("chat", turn, advancement_key="k"))
    await asyncio.sleep(0)
    turn[0]["content"] = "changed"

    assert (await waiting).messages == await stored(store) == [user("as sent")]


async def test_a_five_megabyte_result_is_ordinary(store):
    turn = [user("go"), calls("a"), result("a", "line é\n" * 700_000), reply("done")]

    done = await store.commit_turn("chat", turn, advancement_key="k")

    assert done.messages == await stored(store) == (await store.window("chat")).messages == turn


async def test_a_turn_of_two_thousand_messages_is_ordinary(store):
    turn = [message for n in range(1000) for message in (calls("a"), result("a", str(n)))]

    await store.commit_turn("chat", turn, advancement_key="k")
    retry = await store.commit_turn("chat", turn, advancement_key="k")

    assert (retry.status, retry.differs, messages_of(retry.entries)) == ("duplicate", False, turn)
    assert (await store.window("chat", last=401)).messages == turn[-400:]
