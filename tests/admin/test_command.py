import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from tests.exchange.files import HEADER, chain, jsonl, said
from transcript_admin.cli import main

SCRIPT = Path(sys.executable).with_name("transcript")


def call(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def source(tmp_path):
    """Ten messages, with three notes after each."""
    records = [HEADER]
    for number in range(10):
        message = {"role": ("user", "assistant")[number % 2], "content": f"text {number}"}
        records += [{"type": "message", "message": message}, *[{"type": "custom"}] * 3]
    return jsonl(tmp_path / "chat.jsonl", records)


def test_an_untidy_file_imports_and_its_escape_codes_stay_text(sqlite_path, tmp_path):
    message = {"role": "user", "content": "\x1b[2J[bold]\u202e\ud800"}
    records = [HEADER, {"type": "message", "id": "\x1b[1m", "message": message}]
    path = tmp_path / "chat.jsonl"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join([*map(json.dumps, records), "{"])).encode())

    imported = call("import", path, "--json", "--db", sqlite_path)
    [problem] = json.loads(imported.stdout)["problems"]
    assert (imported.exit_code, problem["line"]) == (6, 5)
    shown = call("show", "chat", "--db", sqlite_path).stdout
    assert r"\x1b[2J[bold]\u202e\ud800" in shown
    assert r"import:\x1b[1m" in shown


def test_an_import_of_several_files_ends_with_their_totals(sqlite_path, tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()
    for name in ("first", "second"):
        jsonl(folder / f"{name}.jsonl", [{"role": "user", "content": "Hello"}])
    with (folder / "second.jsonl").open("a") as file:
        file.write("\n{")
    (folder / "settings.json").write_text("{}")

    imported = call("import", folder, "--db", sqlite_path)
    assert imported.stdout.endswith("In all: 2 conversations imported, 1 skipped, 1 problem.\n")
    assert "In all" not in call("import", folder / "first.jsonl", "--db", sqlite_path).stdout


def test_pages_hold_as_many_messages_as_asked_whatever_notes_lie_between(location, source):
    assert "added 10 messages" in call("--db", location, "import", source).stdout
    pages, cursor = [], []
    while not pages or pages[-1]["has_more"]:
        shown = call("show", "chat", "--limit", 5, "--json", "--db", location, *cursor)
        pages.append(json.loads(shown.stdout))
        cursor = ["--cursor", pages[-1]["cursor"]]
    texts = [[entry["message"]["content"][-1] for entry in page["entries"]] for page in pages]
    assert texts == [list("56789"), list("01234")]
    assert call("--db", location, "show", "chat", "--all").stdout.count("  text ") == 10


def test_the_list_is_paged(sqlite_path, source):
    for key in "abc":
        call("import", source, "--key", key, "--db", sqlite_path)
    first = call("list", "--limit", 2, "--db", sqlite_path)
    second = call("list", "--cursor", first.stderr.split()[-1], "--db", sqlite_path)
    rows = first.stdout.splitlines()[1:] + second.stdout.splitlines()[1:]
    assert [row.split()[2:] for row in rows] == [["5", "10", key] for key in "cba"]


def test_long_shell_output_is_folded_unless_asked_for(sqlite_path, tmp_path):
    output = "\n".join(f"row {number}" for number in range(100))
    message = {"role": "bashExecution", "command": "seq", "output": output}
    path = jsonl(tmp_path / "chat.jsonl", [HEADER, said("b", None) | {"message": message}])
    call("import", path, "--db", sqlite_path)
    folded = call("show", "chat", "--db", sqlite_path).stdout
    assert ("$ seq" in folded, "96 more lines" in folded, "row 99" in folded) == (True, True, False)
    assert "row 99" in call("show", "chat", "--full", "--db", sqlite_path).stdout


def test_exit_codes_tell_failures_apart(sqlite_path, source, tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSCRIPT_DB", sqlite_path)
    other = jsonl(tmp_path / "other.jsonl", [HEADER | {"id": "other"}, *chain("u1")])
    no_server = f"postgresql:///none?host={tmp_path}"
    for code, *words in [
        (0, "import", source),
        (2, "show", "chat", "--cursor", "nonsense"),
        (2, "import", jsonl(tmp_path / "empty.jsonl", [])),
        (3, "show", "absent"),
        (3, "import", tmp_path / "absent.jsonl"),
        (4, "import", other, "--key", "chat"),
        (5, "list", "--db", no_server),
    ]:
        assert call(*words).exit_code == code, words


@pytest.mark.parametrize("words", [["list"], ["show", "chat"]])
def test_reading_never_creates_a_database(tmp_path, words):
    failed = call(*words, "--db", tmp_path / "new/store.db")
    assert (failed.exit_code, failed.stderr.count("\n")) == (3, 1)
    assert list(tmp_path.iterdir()) == []


def test_the_installed_script_gives_help_without_loading_database_code():
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([SCRIPT, "--help"], env=environment, capture_output=True, text=True)
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "import" in done.stdout
    assert loaded & {"click", "transcript", "sqlalchemy", "sqlite3", "pydantic"} == {"click"}


def test_a_closed_pipe_ends_quietly(sqlite_path, source):
    call("import", source, "--db", sqlite_path)
    reading, writing = os.pipe()
    os.close(reading)
    command = [SCRIPT, "show", "chat", "--all", "--db", sqlite_path]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""


def test_an_export_imports_into_another_store(sqlite_path, postgres_url, source, tmp_path):
    call("import", source, "--db", sqlite_path)
    path = tmp_path / "all.jsonl"
    assert call("export", "--all", "-o", path, "--db", sqlite_path).exit_code == 0
    assert path.stat().st_mode & 0o777 == 0o600
    assert call("export", "--all", "-o", path, "--db", sqlite_path).exit_code == 4
    assert call("import", path, "--db", postgres_url).exit_code == 0
    assert call("export", "chat", "--db", postgres_url).stdout_bytes == path.read_bytes()
    listed = json.loads(call("export", "chat", "--format", "messages", "--db", postgres_url).stdout)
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
    call("import", path, "--key", "<script>", "--db", sqlite_path)
    text = call("export", "--all", "--format", form, "--db", sqlite_path).stdout
    page = MarkdownIt().render(text) if form == "markdown" else text
    assert page.count("&lt;script&gt;x()") == 3
    assert [mark for mark in ("<script", "<img", "\x1b") if mark in page] == []
