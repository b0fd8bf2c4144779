import json
import subprocess
import sys


def run(location, *words):
    command = [sys.executable, "-m", "transcript_admin", "--db", location, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


async def test_a_growing_session_is_imported_exactly_and_once(store, location, samples, tmp_path):
    source = samples / "pi/before-compaction.jsonl"
    lines = source.read_bytes().splitlines(keepends=True)
    records = [json.loads(line) for line in lines]
    start = tmp_path / "start.jsonl"
    start.write_bytes(b"".join(lines[:300]))
    for path in (start, source):
        run(location, "import", path, "--key", "demo")
    assert "0 messages, 0 compactions" in run(location, "import", source, "--key", "demo")

    stored = [entry.message for entry in (await store.read("demo")).entries]
    assert stored == [record["message"] for record in records if record["type"] == "message"]
    cuts = [record for record in records if record["type"] == "compaction"]
    for session, cut in zip((await store.sessions("demo"))[1:], cuts, strict=True):
        kept = await store.entry("demo", session.first_kept_entry_id)
        assert session.summary == cut["summary"]
        assert kept.message == records[cut["firstKeptEntryIndex"]]["message"]


def test_an_untidy_file_imports_and_its_escape_codes_stay_text(location, tmp_path):
    message = {"role": "user", "content": "\x1b[2J[bold]\u202e\ud800"}
    records = [{"type": "session", "id": "s"}, {"type": "message", "id": "a", "message": message}]
    path = tmp_path / "chat.jsonl"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join([*map(json.dumps, records), "{"])).encode())

    [problem] = json.loads(run(location, "import", path, "--json"))["problems"]
    assert problem["line"] == 5
    assert r"\x1b[2J[bold]\u202e\ud800" in run(location, "show", "chat")
