import json

import pytest
from markdown_it import MarkdownIt

from tests.admin.cli.support import (
    transcript,
)
from tests.exchange.files import HEADER, jsonl
from tests.support.stores import fill, run_sql


def test_an_untidy_file_imports_and_its_escape_codes_stay_text(sqlite_path, tmp_path):
    message = {"role": "user", "content": "\x1b[2J[bold]\u202e\ud800"}
    records = [HEADER, {"type": "message", "id": "\x1b[1m", "message": message}]
    path = tmp_path / "chat.jsonl"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join([*map(json.dumps, records), "{"])).encode())

    imported = transcript("import", path, "--json", "--db", sqlite_path)
    [problem] = json.loads(imported.stdout)["problems"]
    assert (imported.exit_code, problem["line"]) == (6, 5)
    shown = transcript("show", "chat", "--db", sqlite_path).stdout
    assert r"\x1b[2J[bold]\u202e\ud800" in shown
    assert r"import:\x1b[1m" in shown


def test_an_export_imports_into_another_store(sqlite_path, postgres_url, source, tmp_path):
    transcript("import", source, "--db", sqlite_path)
    path = tmp_path / "all.jsonl"
    assert transcript("export", "--all", "-o", path, "--db", sqlite_path).exit_code == 0
    assert path.stat().st_mode & 0o777 == 0o600
    assert transcript("export", "--all", "-o", path, "--db", sqlite_path).exit_code == 4
    assert transcript("import", path, "--db", postgres_url).exit_code == 0
    assert transcript("export", "chat", "--db", postgres_url).stdout_bytes == path.read_bytes()
    listed = json.loads(
        transcript("export", "chat", "--format", "messages", "--db", postgres_url).stdout
    )
    assert [message["content"] for message in listed] == [f"text {n}" for n in range(10)]


@pytest.mark.parametrize("form", ["html", "markdown"])
def test_text_in_an_exported_document_stays_text(sqlite_path, tmp_path, form):
    hostile = '"><script>x()</script>\n```\n<img src=x onerror=x()> ![a](x)\x1b\ud800'
    blocks = [
        {"type": "text", "text": hostile},
        {"type": "toolCall", "id": "c", "name": hostile, "arguments": {"a": hostile}},
        {"type": "image", "mimeType": "image/svg+xml", "data": "AAAA"},
    ]
    path = jsonl(tmp_path / "chat.jsonl", [{"role": "assistant", "content": blocks}])
    transcript("import", path, "--key", "<script>", "--db", sqlite_path)
    text = transcript("export", "--all", "--format", form, "--db", sqlite_path).stdout
    page = MarkdownIt().render(text) if form == "markdown" else text
    assert page.count("&lt;script&gt;x()") == 3
    assert [mark for mark in ("<script", "<img", "\x1b") if mark in page] == []


async def test_a_damaged_entry_gets_one_line_and_the_export_is_kept(store, call, tmp_path):
    await fill(store, 1)
    await run_sql(store, "UPDATE transcript_entries SET body = '{oops' WHERE seq = 2")
    await fill(store, 1, key="sound")
    codes = {"show chat": 1, "stats chat": 1, f"export --all -o {tmp_path}/a.jsonl": 6}
    for line, code in codes.items():
        failed = await call(line)
        assert (failed.exit_code, failed.stderr.count("\n")) == (code, 1), line
        assert "transcript verify" in failed.stderr
    assert '"session_key":"sound"' in (tmp_path / "a.jsonl").read_text()


def test_an_import_of_several_files_ends_with_their_totals(sqlite_path, tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()
    for name in ("first", "second"):
        jsonl(folder / f"{name}.jsonl", [{"role": "user", "content": "Hello"}])
    with (folder / "second.jsonl").open("a") as file:
        file.write("\n{")
    (folder / "settings.json").write_text("{}")

    imported = transcript("import", folder, "--db", sqlite_path)
    assert imported.stdout.endswith("In all: 2 conversations imported, 1 skipped, 1 problem.\n")
    assert "In all" not in transcript("import", folder / "first.jsonl", "--db", sqlite_path).stdout
