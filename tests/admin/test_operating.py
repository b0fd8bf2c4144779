import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from engines import Host
from engines.testing import ScriptedModel
from tests.store.conftest import (  # noqa: F401
    migrated_file,
    migrated_url,
    postgres_url,
    sqlite_path,
)
from tests.support.agents import run
from tests.support.messages import exchange, reply, user
from tests.support.secrets import SECRET, holders
from tests.support.stores import dump, fill, run_sql, stored
from transcript import Replacement
from transcript.messages import Usage
from transcript_admin.cli import main

SCRIPT = Path(sys.executable).with_name("transcript")
ESCAPE = "\x1b[2J"
READING = ["tail KEY", "calls KEY", "calls KEY 1", "history KEY 1", "drafts", "drafts KEY", "stats"]
READING += ["stats KEY", "verify", "prune --record", "prune --max-size 0B --dry-run"]
READING += ["delete KEY --dry-run", "erase --everywhere --text said --dry-run"]
UNCONFIRMED = ["delete KEY", "erase --everywhere --text said", "prune --max-size 0B"]
UNCONFIRMED += ["drafts KEY --abort", "drafts KEY --discard", "verify --rebuild all"]
CHANGING = [f"{words} --yes" for words in UNCONFIRMED] + ["fork KEY b", "restore KEY 1", "vacuum"]


def invoke(location, line, key="chat", **options):
    words = [key if word == "KEY" else word for word in line.split()]
    return CliRunner().invoke(main, ["--db", location, *words], catch_exceptions=False, **options)


@pytest.fixture
def call(location):
    return lambda line, **options: asyncio.to_thread(invoke, location, line, **options)


@pytest.fixture
def ask(call):
    async def answer(line, **options):
        done = await call(f"{line} --json", **options)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return answer


async def lived_in(store, key="chat", text="said"):
    async with Host(store, system_prompt=text, model=text) as host:
        turn = await run(host, text, text, ScriptedModel(text), conversation=key)
    first = turn.result.entries[0]
    await store.rewrite_transcript_entries(key, [Replacement(first.id, user(f"{text} again"))])
    await (await store.drafts.admit(key, [user(text)], advancement_key=f"{text}2")).release()
    await fill(store, 1, key=f"{key}/other")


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


async def test_what_is_missing_or_malformed_gets_one_line_and_its_exit_code(store, call):
    await fill(store, 1)
    missing = ["tail x", "calls x", "calls chat 1", "history chat 9", "history chat x", "stats x"]
    missing += ["restore chat 1 --revision 5", "drafts chat", "verify x", "delete x", "fork x y"]
    wrong = ["prune", "prune --older-than 5", "prune --max-size 5", "erase", "drafts --abort"]
    for code, lines in ((3, missing), (2, wrong)):
        for line in lines:
            failed = await call(line)
            assert (failed.exit_code, failed.stderr.count("\n")) == (code, 1), line


async def test_calls_show_what_the_model_saw_and_stats_add_up_their_usage(store, call, ask, clock):
    await lived_in(store)
    clock.seconds += 86_400
    target = (await store.window("chat")).target
    for error in (None, ValueError("refused")):
        made = await store.calls.start(
            target,
            [],
            advancement_key="k",
            engine="legacy",
            model="big",
            tokens=5,
            budget=9,
            system_prompt=None,
            tools=[],
        )
        await store.calls.end(made, usage=Usage(input_tokens=7, output_tokens=3), error=error)

    assert (await ask("calls chat 1"))["messages"][-1] == user("said")
    assert [each["number"] for each in await ask("calls chat --before 3 --limit 1")] == [2]
    assert "ValueError: refused" in (await call("calls chat")).stdout
    found = await ask("stats")
    assert (found["conversations"], found["turns"], found["entries"]) == (2, 2, 5)
    assert list(found["by_model"][0].values()) == ["big", 2, 1, 10, 14, 6, 0, 0]
    assert [(day["name"], day["calls"]) for day in found["by_day"]] == [
        ("2023-11-14", 1),
        ("2023-11-15", 2),
    ]
    other = await ask("stats chat/other")
    compact = [json.dumps(each, separators=(",", ":")) for each in exchange(0)]
    assert (other["sizes"]["entries"], other["by_day"]) == (len("".join(compact)), [])


async def test_an_entry_is_restored_by_its_number_and_a_fork_copies_that(store, ask):
    await lived_in(store)
    assert (await ask("restore chat #1"))["changed"]
    texts = [each["message"]["content"] for each in await ask("history chat 1")]
    assert texts == ["said", "said again", "said"]
    await ask("fork chat copy --through said")
    assert await stored(store, "copy") == [user("said"), reply("said")]


async def test_a_running_draft_is_ended_only_with_interrupt(store, call, ask):
    for key in ("a", "b"):
        await store.drafts.admit(key, [user("hi")], advancement_key="k", lease=600)
    assert [each["session_key"] for each in await ask("drafts")] == ["a", "b"]
    assert (await call("drafts a --abort --yes")).exit_code == 4

    await ask("drafts a --abort --yes --interrupt")
    await ask("drafts b --discard --yes --interrupt")

    assert [entry.aborted for entry in (await store.read("a")).entries] == [True]
    assert (await stored(store, "b"), await ask("drafts")) == ([], [])


async def test_erase_reads_standard_input_and_never_prints_the_text(store, call, tmp_path):
    await store.commit_turn("chat", [user(SECRET)], advancement_key="k")
    await store.create_successor("chat", summary=SECRET)
    assert SECRET in (await call("export chat")).stdout

    runs = [await call("erase --everywhere --yes", input=f"{SECRET}\r\n")]
    assert await holders(store) == []
    runs.append(await call("export chat"))
    await fill(store, 1, key=SECRET)
    runs.append(await call("erase --everywhere --yes", input=SECRET))
    runs.append(await call(f"erase --everywhere {SECRET} --{SECRET}"))

    assert [each.exit_code for each in runs] == [0, 0, 6, 2]
    assert SECRET not in "".join(each.output for each in runs)


async def test_delete_and_prune_remove_what_they_showed(store, ask, clock):
    await fill(store, 1, key="old")
    await fill(store, 1)
    await store.fork("chat", "fork")
    assert (await ask("delete chat --yes"))["surviving_forks"] == ["fork"]
    clock.seconds += 8 * 86_400
    await fill(store, 1, key="fork", start=1)

    assert (await ask("prune --older-than 2w --yes"))["pruned"] == []
    await ask("prune --older-than 1w --yes")

    assert [each["session_key"] for each in await ask("prune --record")] == ["old"]
    assert [each.session_key for each in (await store.conversations()).items] == ["fork"]
    assert (await ask("vacuum --full"))["complete"]


async def test_verify_exits_with_six_until_the_index_is_rebuilt(store, call, ask, tmp_path):
    await fill(store, 2)
    await store.index()
    await run_sql(store, "DELETE FROM transcript_documents WHERE seq = 2")

    damaged = await call("verify")

    assert (damaged.exit_code, "--rebuild index" in damaged.stderr) == (6, True)
    assert (await ask("verify --rebuild index"))["problems"] == []
    assert (await ask(f"backup {tmp_path}/copy"))["size"] == (tmp_path / "copy").stat().st_size


@pytest.mark.parametrize(
    ("location", "ending"),
    [("sqlite", "interrupt"), ("postgres", "closed pipe")],
    indirect=["location"],
)
async def test_tail_follows_another_process_and_ends_quietly(store, location, ending):
    await fill(store, 2)
    command = [SCRIPT, "tail", "-f", "-n", "1", "chat", "--json", "--db", location]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tail:
        try:
            seqs = [json.loads(tail.stdout.readline())["seq"]]
            await fill(store, 1, start=2)
            seqs += [json.loads(tail.stdout.readline())["seq"] for _ in range(2)]
            tail.send_signal(signal.SIGINT) if ending == "interrupt" else tail.stdout.close()
            await fill(store, 1, start=3)
            tail.wait(30)
        finally:
            tail.kill()
        assert (seqs, tail.stderr.read()) == ([4, 5, 6], b"")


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


def test_help_loads_no_database_code():
    script = """
import sys
from transcript_admin.cli import main
for name in main.commands:
    main([name, "--help"], standalone_mode=False)
assert not {"transcript", "sqlalchemy", "sqlite3"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


async def test_a_call_says_what_was_left_out(store, call, ask):
    await fill(store, 2)
    await store.create_successor("chat", summary="So far.")
    await lived_in(store)
    assert "Messages #1 to #4 had been compacted" in (await call("calls chat 1")).stdout
    gaps = (await ask("calls chat 1"))["omissions"]["gaps"]
    assert gaps == [{"first": 1, "last": 4, "reason": "summarised"}]


async def test_events_are_shown_in_words(store, call):
    await lived_in(store, text="sk-leaked")
    await store.pin("chat", (await store.entry("chat", 2)).id)
    await store.erase(text="sk-leaked", conversation="chat")
    await store.reset("chat")
    shown = (await call("show chat")).stdout
    for words in ("changed\n  │ #1", "pinned\n  │ #2", "was erased\n  │ #1, #2", "new session"):
        assert words in shown
    assert "{" not in shown


async def test_an_unset_shell_variable_does_not_widen_a_removal(store, location, monkeypatch):
    await fill(store, 1)
    monkeypatch.setenv("TRANSCRIPT_DB", location)
    for option in ("--prefix", "--db"):
        words = ["prune", "--max-size", "0B", "--yes", option, ""]
        failed = await asyncio.to_thread(CliRunner().invoke, main, words)
        assert (failed.exit_code, f"{option} is empty" in failed.stderr) == (2, True)
    assert await stored(store) == exchange(0)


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


async def test_a_conversation_with_only_a_draft_is_pointed_to_and_can_be_exported(store, call):
    await (await store.drafts.admit("chat", [user("waiting")], advancement_key="t")).release()
    assert "transcript drafts" in (await call("show chat")).stderr
    assert "waiting" in (await call("export chat")).stdout
