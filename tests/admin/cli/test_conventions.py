"""What holds for every command: output, exit codes, confirmation and help."""

import json
import os
import subprocess
import sys

import pytest

from tests.admin.cli.support import (
    ESCAPE,
    SCRIPT,
    invoke,
    lived_in,
    transcript,
)
from tests.exchange.files import HEADER, chain, jsonl
from tests.support.stores import dump, fill
from transcript_admin.cli import main

READING = ["tail KEY", "calls KEY", "calls KEY 1", "history KEY 1", "drafts", "drafts KEY", "stats"]
READING += ["stats KEY", "verify", "prune --record", "prune --max-size 0B --dry-run"]
READING += ["delete KEY --dry-run", "erase --everywhere --text said --dry-run"]
UNCONFIRMED = ["delete KEY", "erase --everywhere --text said", "prune --max-size 0B"]
UNCONFIRMED += ["drafts KEY --abort", "drafts KEY --discard", "verify --rebuild all"]
CHANGING = [f"{words} --yes" for words in UNCONFIRMED] + ["fork KEY b", "restore KEY 1", "vacuum"]
CHANGING += ["jobs --retry", "jobs --forget --name job:shrink --yes"]


async def test_reading_prints_text_or_json_with_no_escape_code_and_changes_nothing(store, call):
    key = f"chat{ESCAPE}"
    await lived_in(store, key, f"said{ESCAPE}")
    before = await dump(store)

    for line in READING:
        shown = await call(line, key=key, color=True)
        assert shown.exit_code == 0, line
        assert shown.output, line
        assert ESCAPE not in shown.output, line
        as_json = await call(f"{line} --json", key=key)
        assert [json.loads(each) for each in as_json.stdout.splitlines()], line
    for line in UNCONFIRMED:
        shown = await call(line, key=key, color=True)
        assert (shown.exit_code, "Add --yes" in shown.stderr) == (2, True), line
        assert "would" in shown.output.lower(), line
        assert ESCAPE not in shown.output, line
    assert await dump(store) == before


def test_only_migrate_creates_a_store(tmp_path):
    path = str(tmp_path / "mistyped.db")
    for line in READING + CHANGING + [f"backup {tmp_path}/copy"]:
        failed = invoke(path, line)
        assert (failed.exit_code, failed.stderr.count("\n")) == (3, 1), line
    assert list(tmp_path.iterdir()) == []
    changed = [json.loads(invoke(path, "migrate --json").stdout)["changed"] for _ in range(2)]
    assert changed == [True, False]


@pytest.mark.parametrize("words", [["list"], ["show", "chat"]])
def test_reading_never_creates_a_database(tmp_path, words):
    failed = transcript(*words, "--db", tmp_path / "new/store.db")
    assert (failed.exit_code, failed.stderr.count("\n")) == (3, 1)
    assert list(tmp_path.iterdir()) == []


async def test_what_is_missing_or_malformed_gets_one_line_and_its_exit_code(store, call):
    await fill(store, 1)
    missing = ["tail x", "calls x", "calls chat 1", "history chat 9", "history chat x", "stats x"]
    missing += ["restore chat 1 --revision 5", "drafts chat", "verify x", "delete x", "fork x y"]
    missing += ["search word --conversation x"]
    wrong = ["prune", "prune --older-than 5", "prune --max-size 5", "erase", "drafts --abort"]
    wrong += ["jobs chat --prefix c", "search word --conversation chat --prefix c"]
    for code, lines in ((3, missing), (2, wrong)):
        for line in lines:
            failed = await call(line)
            assert (failed.exit_code, failed.stderr.count("\n")) == (code, 1), line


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
        assert transcript(*words).exit_code == code, words


def test_a_closed_pipe_ends_quietly(sqlite_path, source):
    transcript("import", source, "--db", sqlite_path)
    reading, writing = os.pipe()
    os.close(reading)
    command = [SCRIPT, "show", "chat", "--all", "--db", sqlite_path]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
async def test_bash_completes_commands_and_keys(store, location):
    for key in ("chat", "other", f"chat{ESCAPE}"):
        await fill(store, 1, key=key)
    script = """
    eval "$(_TRANSCRIPT_COMPLETE=bash_source transcript)"
    COMP_WORDS=(transcript vac) COMP_CWORD=1; _transcript_completion transcript
    COMP_WORDS=(transcript tail --db "$1" ch) COMP_CWORD=4; _transcript_completion transcript
    echo "${COMPREPLY[@]}"
    """
    path = {"PATH": f"{SCRIPT.parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script, "bash", location], env=os.environ | path, capture_output=True
    )
    assert done.stdout == b"vacuum chat\n"


def test_the_installed_script_gives_help_without_loading_database_code():
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([SCRIPT, "--help"], env=environment, capture_output=True, text=True)
    loaded = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "import" in done.stdout
    assert loaded & {"click", "transcript", "sqlalchemy", "sqlite3", "pydantic"} == {"click"}


def test_help_loads_no_database_code():
    script = """
import sys
from transcript_admin.cli import main
for name in main.commands:
    main([name, "--help"], standalone_mode=False)
assert not {"transcript", "sqlalchemy", "sqlite3"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_every_command_refuses_an_empty_prefix_instead_of_taking_every_conversation():
    takers = [n for n, c in main.commands.items() if any(p.name == "prefix" for p in c.params)]
    assert {"erase", "export", "mcp", "worker"} <= set(takers)
    for name in takers:
        failed = transcript(name, "--prefix", "")
        assert (failed.exit_code, "--prefix is empty" in failed.stderr) == (2, True), name
