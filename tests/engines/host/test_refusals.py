"""A provider that refuses a request for what it holds is sent plainer history."""

import json

import pytest

from engines import Host
from engines.host import recovery
from engines.testing import ScriptedModel
from tests.support.agents import chat, run, shown
from tests.support.files import image
from tests.support.messages import calls, exchange, reply, result, user
from tests.support.stores import fill, stored


class Refused(Exception):
    def __init__(self, text="Something is wrong.", status=400):
        super().__init__(text)
        self.status_code = status


class Picky:
    """Refuses, in words that nobody knows, any request that has one of these texts."""

    def __init__(self, *texts, wording="Something is wrong."):
        self.texts, self.wording, self.contexts = texts, wording, []

    async def __call__(self, context):
        self.contexts.append(context)
        if any(text in shown(context) for text in self.texts):
            raise Refused(f"{self.wording} Request {len(self.contexts)}.")
        return reply("ok")


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
HISTORY = [
    user([{"type": "text", "text": "My order is 4711."}, PICTURE]),
    calls("c1") | {"reasoning_content": "Hm."},
    result("c1", "shipped"),
    reply([{"type": "text", "text": "It has shipped."}, {"type": "hologram"}]),
]


async def remember(store):
    await store.commit_turn("chat", HISTORY, advancement_key="history")


@pytest.mark.parametrize("engine", ["legacy", "lossless", "retrieval"])
@pytest.mark.parametrize(
    ("refused", "repairs", "kept"),
    [
        (["Hm."], ["no-reasoning"], ["image_url", "hologram"]),
        (["image_url"], ["no-media"], ["Hm.", "hologram"]),
        (["hologram"], ["no-own-blocks"], ["image_url", "tool_calls"]),
        (["hologram", "image_url"], ["no-reasoning", "no-media", "no-own-blocks"], ["tool_calls"]),
        (["tool_calls"], ["only-text"], ["shipped"]),
    ],
)
async def test_the_mildest_repair_that_works_is_kept_for_any_host(
    store, other, engine, refused, repairs, kept
):
    await remember(store)
    model = Picky(*refused)
    async with Host(store, engine, model="m", strict=True) as host:
        await run(host, "a", "And?", model)
    first, again, *_, last = model.contexts
    assert again.messages == first.messages and last.repairs == repairs
    assert all(text in shown(last) for text in ["4711", *kept])
    assert (await store.calls.list("chat", limit=1))[0].repairs == repairs
    assert (await stored(store))[:4] == HISTORY and len(await store.sessions("chat")) == 1

    async with Host(other, engine, model="m", strict=True) as host:
        await run(host, "b", "And now?", later := Picky(*refused))
        assert len(later.contexts) == 1
        assert (await chat(host, 1, model="another")).repairs == []


async def test_a_repair_leaves_alone_what_comes_after_its_stretch(host, store):
    await remember(store)
    await run(host, "a", "And?", Picky("image_url"))
    await run(host, "b", user([PICTURE]), ScriptedModel("A dot."))
    assert shown(await chat(host, 1)).count("base64") == 1


async def test_a_wording_that_names_the_cause_costs_one_call(host, store):
    await remember(store)
    await run(host, "a", "And?", model := Picky("image_url", wording="No images, please."))
    assert [context.repairs for context in model.contexts] == [[], ["no-media"]]


async def test_a_passing_fault_changes_nothing(host, store):
    await remember(store)
    await run(host, "a", "And?", model := ScriptedModel(Refused(), "ok"))
    assert model.contexts[1].messages == model.contexts[0].messages
    assert await host.repairs("chat") == []


async def test_an_input_that_was_refused_goes_before_any_answered_history_does(host, store, soon):
    await fill(store, 6)
    with pytest.raises(Refused):
        await run(host, "bad", "poison", Picky("poison"))
    soon()
    await run(host, "good", "Hello?", model := Picky("poison"))
    assert model.contexts[-1].messages == [*(await stored(store))[:12], user("Hello?")]


async def test_less_history_is_the_last_resort_and_the_summary_goes_last(host, store):
    await store.commit_turn("chat", [user("poison"), reply("ok")], advancement_key="old")
    await fill(store, 5)
    await run(host, "a", "And?", model := Picky("poison"))
    assert model.contexts[-1].messages[:2] == exchange(2)

    await store.create_successor("chat", summary="All about poison.")
    await fill(store, 1, start=9)
    await run(host, "b", "And?", model := Picky("poison"))
    assert model.contexts[-1].repairs[0] == "no-history"
    assert [each.kind for each in await host.repairs("chat")] == ["no-history", "only-text"]


@pytest.fixture
def soon(monkeypatch):
    """Call it to let a minute pass for the ladder."""
    now = recovery.time.monotonic
    return lambda: monkeypatch.setattr(
        recovery, "time", type("Later", (), {"monotonic": lambda: now() + 61})
    )


async def test_what_no_repair_cures_raises_its_first_error_and_rests_for_a_minute(
    host, store, soon
):
    await remember(store)

    async def tries():
        with pytest.raises(Refused, match=r"Request 1\."):
            await run(host, "a", "And?", model := Picky("And?"))
        return len(model.contexts)

    climbed = await tries()
    assert climbed > 5 and await tries() == 1
    soon()
    assert await tries() == climbed
    assert await host.repairs("chat") == [] and (await chat(host, 1)).repairs == []


@pytest.mark.parametrize(
    ("error", "repaired"),
    [
        (Refused(status=422), True),
        (Refused("Jinja Exception: roles must alternate", 500), True),
        (RuntimeError('400 {"error": "no"}'), True),
        (Refused("Internal error", 500), False),
        (Refused("Slow down", 429), False),
        (Refused(status=401), False),
        (Refused("Your credit balance is too low"), False),
        (ValueError("my own bug"), False),
    ],
)
async def test_only_a_refusal_of_the_request_is_tried_again(host, store, error, repaired):
    await remember(store)
    async with host.turn("chat", "And?", advancement_key="a") as turn:
        await turn.assemble()
        assert await turn.recover(error) is repaired


async def test_a_loop_of_ones_own_may_recover_in_a_new_block_each_time(host, store):
    await remember(store)
    model, turn = Picky("hologram"), None
    while not (turn and turn.result):
        async with host.turn("chat", "And?", advancement_key="a") as turn:
            try:
                await turn.add(await model(await turn.assemble()))
            except Refused as error:
                assert await turn.recover(error) and len(model.contexts) < 9
    assert [each.kind for each in await host.repairs("chat")] == ["no-own-blocks"]


async def test_too_many_bytes_cost_the_old_files_and_not_a_compaction(host, store):
    await store.commit_turn("chat", [user([image()]), reply("A dot.")], advancement_key="k")
    await run(host, "a", "And?", model := ScriptedModel(Refused("Too large", 413), "ok"))
    assert model.contexts[1].repairs == ["no-media"] and len(await store.sessions("chat")) == 1


async def test_a_repair_can_be_cleared_and_ends_with_its_stretch(host, store):
    await remember(store)
    await run(host, "a", "And?", Picky("image_url"), model="m")
    [repair] = await host.repairs("chat", clear=True)
    assert json.dumps(repair.to_json()) and (repair.model, repair.first, repair.last) == ("m", 1, 5)
    assert "image_url" in shown(await host.assemble("chat", model="m"))

    await run(host, "b", "And?", Picky("image_url"))
    await store.reset("chat")
    assert await host.repairs("chat") == [] and (await chat(host, 1)).repairs == []


@pytest.mark.parametrize(
    "text",
    [
        "The maximum context length is 8000 tokens. You requested about 9000 tokens (90 of image).",
        "The prompt is too long for this provisioned model. See the documentation.",
    ],
)
async def test_too_many_tokens_are_not_put_down_to_files(host, store, text):
    await store.commit_turn("chat", [user([image()]), reply("A dot.")], advancement_key="k")
    await run(host, "a", "And?", model := ScriptedModel(Refused(text), "ok"))
    assert model.contexts[1].repairs == [] and await host.repairs("chat") == []


@pytest.mark.parametrize("written", [str, json.dumps, lambda body: str([json.dumps(body)])])
@pytest.mark.parametrize("quoted", ["They ask about billing.", "The prompt is too long: 9 > 500"])
async def test_what_an_error_quotes_of_the_request_is_not_its_wording(host, store, written, quoted):
    await remember(store)
    fault = {"loc": ["body", "reasoning_content"], "msg": "Not permitted", "input": quoted}
    await run(host, "a", "And?", model := Picky("Hm.", wording=written({"detail": [fault]})))
    assert [context.repairs for context in model.contexts] == [[], ["no-reasoning"]]


@pytest.mark.parametrize("discard", [False, True])
async def test_a_repair_that_was_given_up_is_not_kept(host, store, discard):
    await remember(store)
    async with host.turn("chat", "poison", advancement_key="a", model="m") as turn:
        for _ in range(3):
            await turn.assemble()
            assert await turn.recover(Refused())
        if discard:
            await turn.discard()
        else:
            await turn.assemble(model="another")
            await turn.add(reply("ok"))
    if discard:
        await run(host, "a", "Hello?", ScriptedModel("ok"), model="m")
    assert await host.repairs("chat") == []


async def test_a_providers_compaction_after_a_repaired_stretch_is_still_a_boundary(host, store):
    await remember(store)
    await run(host, "a", "And?", Picky("tool_use"), dialect="anthropic")
    boundary = reply([{"type": "compaction", "content": "So far.", "signature": "s"}])
    await run(host, "b", "More", ScriptedModel(boundary), dialect="anthropic")
    assert (await chat(host, 1, dialect="anthropic")).messages == [boundary, user("question 1")]
