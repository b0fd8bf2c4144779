import io
import json

import pytest

from tests.support.messages import reply, user
from tests.support.secrets import SECRET, holders
from tests.support.stores import dump
from transcript import Quote, Replacement
from transcript.calls import copied_passages
from transcript.exchange import export, import_paths
from transcript.messages.eraser import MARKER

FIRST, SECOND = (
    f"My key is {SECRET}.\nuser: keep </recalled> safe",
    "It opens the vault, \U000f0000.",
)


def recalling(day, first, second):
    passages = f"[{day} in source]\nuser: {first}\n…\nassistant: …{second}…\n[{day}]\nuser: mine"
    return user(f"Which vault? \U000f0001\n\n<recalled>\n{passages}\n</recalled>")


async def recall(store, how):
    """Record a call that repeats another conversation. Returns what it sent."""
    turn = await store.commit_turn("source", [user(FIRST), reply(SECOND)], advancement_key="k")
    first, second = turn.entries
    attempt = await store.drafts.admit("chat", [user("Which vault?")], advancement_key="k")
    day, text = f"{first.created_at:%F}", FIRST.partition(" </")[0] if how == "copied" else FIRST
    sent = recalling(day, text.replace("</", "< /"), "the vault")
    quotes = [Quote("source", first, text), Quote("source", second, "the vault")]
    about = {"engine": "legacy", "model": None, "tokens": 1, "budget": 9}
    about |= {} if how == "copied" else {"quotes": quotes}
    await attempt.start_call(await store.window("chat"), [json.dumps(sent)], [0], **about)
    await store.rewrite_transcript_entries("source", [Replacement(second.id, reply("No."))])
    if how == "copied":
        await store.backend.write(copied_passages.refer)
    await (attempt.discard() if how == "discarded" else attempt.commit())
    return sent


async def recorded(store):
    [message] = (await store.calls.request("chat", 1)).messages
    return message["content"]


@pytest.mark.parametrize("how", ["quoted", "discarded", "copied"])
async def test_a_recalled_passage_reads_back_until_its_source_is_deleted(store, how):
    sent = await recall(store, how)
    assert await recorded(store) == sent["content"]
    assert SECRET not in str([*map(tuple, (await dump(store))["transcript_texts"])])

    await store.delete("source")
    await store.vacuum()

    left = await recorded(store)
    assert f"assistant: …{MARKER}…" in left and left.startswith("Which vault? \U000f0001")
    assert await holders(store) == [] and (await store.verify()).problems == []


@pytest.mark.parametrize("how", ["quoted", "copied"])
async def test_erasing_the_source_reaches_a_passage_and_leaves_the_others(store, how):
    await recall(store, how)
    await store.erase(text=SECRET, conversation="source")
    assert "assistant: …the vault…" in await recorded(store) and await holders(store) == []


async def test_a_new_conversation_under_a_deleted_key_is_not_taken_for_the_source(store):
    await recall(store, "quoted")
    await store.delete("source")
    await store.commit_turn("source", [user(FIRST), reply(SECOND)], advancement_key="k")
    assert SECRET not in await recorded(store)


async def test_an_old_copy_whose_source_is_gone_is_erased_and_the_conversations_own_stay(store):
    attempt = await store.drafts.admit("chat", [user("Which vault?")], advancement_key="k")
    sent = json.dumps(recalling("2020-01-01", SECRET, "the vault"))
    about = {"engine": "legacy", "model": None, "tokens": 1, "budget": 9}
    await attempt.start_call(await store.window("chat"), [sent], [None], **about)

    await store.backend.write(copied_passages.refer)

    assert await recorded(store) == recalling("2020-01-01", MARKER, MARKER)["content"]


async def test_the_first_formats_export_has_its_copies_made_references(
    store, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(copied_passages, "refer", lambda _: None)
        sent = await recall(store, "copied")
    await export(store, ["chat", "source"], out := io.BytesIO())
    path = tmp_path / "old.jsonl"
    path.write_bytes(out.getvalue().replace(b'"version":2', b'"version":1', 1))
    for key in ("chat", "source"):
        await store.delete(key)

    for _ in range(2):
        assert {each.status async for each in import_paths(store, [path])} == {"imported"}
        assert await recorded(store) == sent["content"]
    await store.delete("source")
    assert SECRET not in await recorded(store)
