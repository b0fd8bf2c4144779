import io
import json
import random
import zipfile

import pytest

from tests.exchange.files import check_settled, log, run, sent, title, window
from tests.support.messages import exchange
from transcript.exchange import batches
from transcript.messages import dialect_of

SITES = ["chatgpt", "claude-ai"]


def chatgpt(parents, current, name="c", **changes):
    """`parents` has each message's parent. `changes` has further fields for a message."""
    nodes = {"root": {"parent": None, "message": None}}
    for number, (own, parent) in enumerate(parents.items()):
        message = {
            "author": {"role": {"a": "assistant", "t": "tool"}.get(own[0], "user")},
            "create_time": 1_700_000_000.5 + number,
            "content": {"content_type": "text", "parts": [own]},
        }
        nodes[own] = {"parent": parent or "root", "message": message | changes.get(own, {})}
    return {
        "title": "Trip",
        "id": name,
        "mapping": dict(reversed(nodes.items())),
        "current_node": current,
    }


def claude_ai(parents, current, name="c", **changes):
    messages = [
        {"uuid": own, "sender": "assistant" if own[0] == "a" else "human", "text": own}
        | {"parent_message_uuid": parent or "00000000-0000-4000-8000-000000000000"}
        | changes.get(own, {})
        for own, parent in parents.items()
    ]
    return {
        "name": "Trip",
        "uuid": name,
        "chat_messages": messages,
        "current_leaf_message_uuid": current,
    }


MAKE = dict(zip(SITES, (chatgpt, claude_ai), strict=True))


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in members.items():
            archive.writestr(name, value if isinstance(value, bytes) else json.dumps(value))
    return data.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "export.zip"


@pytest.fixture
def export(store, path):
    async def imported(*conversations):
        path.write_bytes(zipped({"user.json": {}, "conversations.json": conversations}))
        return await run(store, path)

    return imported


@pytest.mark.parametrize("site", SITES)
async def test_the_shown_branch_is_live_and_the_others_can_be_switched_to(store, export, site):
    parents = {"u1": None, "a1": "u1", "u2": "a1", "a2": "u2", "u3": "a1", "a3": "u3"}
    key = f"{site}/c"
    result, empty = await export(MAKE[site](parents, "a2"), MAKE[site]({}, None, "d"))
    assert (result.format, result.messages, result.retracted, empty.status) == (
        site,
        6,
        2,
        "skipped",
    )
    assert (await window(store, key), await title(store, key)) == (["u1", "a1", "u2", "a2"], "Trip")

    await store.switch_branch(key, "import:u3")
    await export(MAKE[site](parents, "a2"))
    assert await window(store, key) == ["u1", "a1", "u3", "a3"]


@pytest.mark.parametrize("site", SITES)
async def test_later_exports_add_each_message_once_on_whatever_branch(
    store, export, path, monkeypatch, site
):
    monkeypatch.setattr(batches, "_STEPS", 2)
    chance, parents, paths, leaf = random.Random(site), {}, {None: []}, None
    for number in range(40):
        parent = chance.choice(list(paths)) if chance.random() < 0.3 else leaf
        leaf = f"{chance.choice('ua')}{number}"
        parents[leaf], paths[leaf] = parent, [*paths[parent], leaf]
        if number % 5 == 4:
            current = chance.choice(list(parents))
            [result] = await export(MAKE[site](parents, current) | {"update_time": number})
            assert (result.status, result.messages, result.problems) == ("imported", 5, [])
            assert await window(store, f"{site}/c") == paths[current]
    await check_settled(store, path)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize(("parent", "cause"), [("gone", "missing"), ("a2", "circle")])
async def test_a_broken_link_is_reported(export, site, parent, cause):
    [result] = await export(MAKE[site]({"u1": None, "a1": "u1", "u2": parent, "a2": "u2"}, "a2"))
    assert [cause in each["reason"] for each in result.problems] == [True]


async def test_a_later_export_never_hides_turns_that_were_added_here(store, export):
    await export(chatgpt({"u1": None, "a1": "u1"}, "a1"))
    await store.commit_turn("chatgpt/c", exchange(1), advancement_key="mine")
    [result] = await export(chatgpt({"u1": None, "a1": "u1", "a2": "u1"}, "a2"))
    assert (result.status, len(await window(store, "chatgpt/c"))) == ("conflict", 4)


async def test_an_export_is_the_same_in_shards_in_a_portals_zip_and_unpacked(store, tmp_path):
    one, two = (chatgpt({"u1": None}, "u1", name) for name in "12")
    shards = {"conversations-000.json": [one], "conversations-001.json": [two], "file-1.json": b"{"}
    (folder := tmp_path / "downloads").mkdir()
    (folder / "a.zip").write_bytes(zipped({"Activity/Conversations__1.zip": zipped(shards)}))
    (folder / "conversations.json").write_text(json.dumps([one, two], indent=2))
    (folder / "photos.zip").write_bytes(zipped({"a.jpg": b""}))
    found = [(each.session_key or each.status, each.messages) for each in await run(store, folder)]
    assert found == [
        ("chatgpt/1", 1),
        ("chatgpt/2", 1),
        ("chatgpt/1", 0),
        ("chatgpt/2", 0),
        ("skipped", 0),
    ]


async def test_a_download_that_broke_off_is_named(store, path):
    path.write_bytes(zipped({"conversations.json": [chatgpt({"u1": None}, "u1")]})[:-30])
    [result] = await run(store, path)
    assert result.status == "refused" and "Download it again" in result.reason


async def test_chatgpts_kinds_of_content_are_read_and_an_unknown_one_is_reported(store, export):
    def content(kind, **fields):
        return {"content": {"content_type": kind, **fields}}

    picture = {"content_type": "image_asset_pointer", "asset_pointer": "sediment://file_1"}
    changes = {
        "u0": content("user_editable_context", user_profile="A baker.")
        | {"metadata": {"is_visually_hidden_from_conversation": True}},
        "u1": content("multimodal_text", parts=[picture, "Count them"]),
        "a1": content("thoughts", thoughts=[{"summary": "Counting", "content": "Use Python."}]),
        "a2": content("reasoning_recap", content="Thought for 2s"),
        "a3": content("code", text="len(buns)") | {"recipient": "python.run"},
        "t1": content("execution_output", text="12"),
        "a4": content("hologram", frames=["Words"]),
        "a5": {},
    }
    parents = dict(zip(changes, [None, *changes], strict=False))
    [result] = await export(chatgpt(parents, "a5", **changes))

    asked = "[Not imported: image sediment://file_1]\n\nCount them"
    assert await window(store, "chatgpt/c") == ["A baker.", asked, "", "", "12", "a5"]
    thought = (await log(store, "chatgpt/c", "message"))[2].message
    assert dialect_of(thought).thinking(thought) == "Counting\n\nUse Python."
    assert [("hologram" in each["reason"]) for each in result.problems] == [True]
    assert (await store.turn("chatgpt/c", "import:u0")).metadata["injected_ids"] == ["u0"]
    request = await sent(store, "chatgpt/c")
    assert "len(buns)" in request and '"12"' in request


async def test_a_reply_of_claude_ai_is_divided_at_its_results(store, export):
    attached = {"attachments": [{"file_name": "a.txt", "extracted_content": "Rye"}]}
    blocks = [
        {"type": "thinking", "thinking": "Look it up."},
        {"type": "tool_use", "id": None, "name": "web_search", "input": {"query": "rye"}},
        {"type": "tool_result", "content": [{"type": "text", "text": "A grain."}]},
        {"type": "token_budget"},
        {"type": "text", "text": "It is a grain.", "citations": [{"url": "https://example.com"}]},
    ]
    changes = {"u1": attached | {"files": [{"file_name": "b.png"}]}, "a1": {"content": blocks}}
    item = claude_ai({"u1": None, "a1": "u1"}, None, **changes)
    for message in item["chat_messages"]:
        del message["parent_message_uuid"]

    [result] = await export(item)

    asked = "u1\na.txt\nRye\n[Not imported: file b.png]"
    assert await window(store, "claude-ai/c") == [asked, "", "A grain.", "It is a grain."]
    assert (result.turns, result.problems) == (1, [])
    assert "A grain." in await sent(store, "claude-ai/c")
    assert "example.com" in repr(await log(store, "claude-ai/c", "note"))
