from engines import Host
from engines.testing import ScriptedModel
from tests.engines.host.test_refusals import Picky, remember
from tests.support.agents import bulky, run
from tests.support.messages import user
from tests.support.stores import fill


async def test_a_repair_shows_in_its_call_and_can_be_cleared(store, call, ask):
    await remember(store)
    async with Host(store, model="m") as host:
        await run(host, "a", "And?", Picky("image_url", wording="No images."))
    assert "Repairs: no-media" in (await call("calls chat 2")).stdout
    assert "no-media" in (await call("repairs chat")).stdout
    assert [each["model"] for each in await ask("repairs chat --clear")] == ["m"]
    assert await ask("repairs chat") == []


async def test_learned_limits_are_listed_and_can_be_forgotten(store, call, ask):
    await fill(store, 12, make=bulky(400))
    async with Host(store, model="m") as host:
        await run(host, "k", "Go", ScriptedModel("ok", limit=8_000))
    assert await ask("limits") == [{"model": "m", "window": 8_000, "scale": 1.0}]
    assert "8,000" in (await call("limits")).stdout
    assert await ask("limits --forget m") == []


async def test_a_message_that_was_joined_to_another_is_not_called_left_out(store, ask):
    await store.commit_turn("chat", [user("First."), user("Second.")], advancement_key="a")
    async with Host(store) as host:
        await run(host, "b", "Third.", ScriptedModel("ok"))
    seen = await ask("calls chat 1")
    assert seen["sources"] == [1] and seen["omissions"]["gaps"] == seen["omissions"]["cuts"] == []
