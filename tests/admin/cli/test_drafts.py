from tests.support.messages import user
from tests.support.stores import stored


async def test_a_running_draft_is_ended_only_with_interrupt(store, call, ask):
    for key in ("a", "b"):
        await store.drafts.admit(key, [user("hi")], advancement_key="k", lease=600)
    assert [each["session_key"] for each in await ask("drafts")] == ["a", "b"]
    assert (await call("drafts a --abort --yes")).exit_code == 4

    await ask("drafts a --abort --yes --interrupt")
    await ask("drafts b --discard --yes --interrupt")

    assert [entry.aborted for entry in (await store.read("a")).entries] == [True]
    assert (await stored(store, "b"), await ask("drafts")) == ([], [])
