import json

from tests.admin.cli.support import (
    lived_in,
    transcript,
)
from tests.exchange.files import HEADER, jsonl, said
from tests.support.messages import user


def test_pages_hold_as_many_messages_as_asked_whatever_notes_lie_between(location, source):
    assert "added 10 messages" in transcript("--db", location, "import", source).stdout
    pages, cursor = [], []
    while not pages or pages[-1]["has_more"]:
        shown = transcript("show", "chat", "--limit", 5, "--json", "--db", location, *cursor)
        pages.append(json.loads(shown.stdout))
        cursor = ["--cursor", pages[-1]["cursor"]]
    texts = [[entry["message"]["content"][-1] for entry in page["entries"]] for page in pages]
    assert texts == [list("56789"), list("01234")]
    assert transcript("--db", location, "show", "chat", "--all").stdout.count("  text ") == 10


def test_the_list_is_paged(sqlite_path, source):
    for key in "abc":
        transcript("import", source, "--key", key, "--db", sqlite_path)
    first = transcript("list", "--limit", 2, "--db", sqlite_path)
    second = transcript("list", "--cursor", first.stderr.split()[-1], "--db", sqlite_path)
    rows = first.stdout.splitlines()[1:] + second.stdout.splitlines()[1:]
    assert [row.split()[2:5] for row in rows] == [["5", "10", key] for key in "cba"]


def test_long_shell_output_is_folded_unless_asked_for(sqlite_path, tmp_path):
    output = "\n".join(f"row {number}" for number in range(100))
    message = {"role": "bashExecution", "command": "seq", "output": output}
    path = jsonl(tmp_path / "chat.jsonl", [HEADER, said("b", None) | {"message": message}])
    transcript("import", path, "--db", sqlite_path)
    folded = transcript("show", "chat", "--db", sqlite_path).stdout
    assert ("$ seq" in folded, "96 more lines" in folded, "row 99" in folded) == (True, True, False)
    assert "row 99" in transcript("show", "chat", "--full", "--db", sqlite_path).stdout


async def test_events_are_shown_in_words(store, call):
    await lived_in(store, text="sk-leaked")
    await store.pin("chat", (await store.entry("chat", 2)).id)
    await store.erase(text="sk-leaked", conversation="chat")
    await store.reset("chat")
    shown = (await call("show chat")).stdout
    for words in ("changed\n  │ #1", "pinned\n  │ #2", "was erased\n  │ #1, #2", "new session"):
        assert words in shown
    assert "{" not in shown


async def test_a_conversation_with_only_a_draft_is_pointed_to_and_can_be_exported(store, call):
    await (await store.drafts.admit("chat", [user("waiting")], advancement_key="t")).release()
    assert "transcript drafts" in (await call("show chat")).stderr
    assert "waiting" in (await call("export chat")).stdout


async def test_what_a_user_says_beside_a_tool_result_is_shown(store, call):
    result = {"type": "tool_result", "tool_use_id": "c", "content": "42 files"}
    message = {"role": "user", "content": [result, {"type": "text", "text": "Now stop."}]}
    await store.commit_turn("chat", [message], advancement_key="k")
    for line in ("show chat", "export chat --format html"):
        shown = (await call(line)).stdout
        assert (shown.count("42 files"), shown.count("Now stop.")) == (1, 1)


async def test_the_list_says_what_each_conversation_is_about(store, call):
    asked = [user("<context>cwd</context>"), user("Fix the\x1b build")]
    await store.commit_turn("chat", asked, advancement_key="k")
    assert (await call("list")).stdout.endswith("chat  Fix the\\x1b build\n")
    [item] = json.loads((await call("list --json")).stdout)["items"]
    assert item["subject"] == "Fix the\x1b build"
