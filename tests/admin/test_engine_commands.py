"""`plugins`, `doctor`, `context` and `compact`."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from engines.plugins.config import config_file
from engines.runtime.host import Host
from tests.support.messages import reply, user
from tests.support.plugins import CODE, plugin_folder, plugin_package
from transcript import Store
from transcript_admin.cli import main
from transcript_admin.cli.plumbing import Exit


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    monkeypatch.delenv("TRANSCRIPT_CONFIG", raising=False)
    monkeypatch.delenv("TRANSCRIPT_DB", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
async def chat(monkeypatch, sqlite_path):
    monkeypatch.setenv("TRANSCRIPT_DB", sqlite_path)
    async with Store.open(sqlite_path) as store:
        await fill(store)
        yield store


async def fill(store):
    for n in range(20):
        messages = [user(f"question {n}"), reply(f"answer {n} " + "and so on " * 100)]
        await store.commit_turn("chat", messages, advancement_key=f"turn-{n}")


async def run(*words, code=0):
    arguments = list(map(str, words))
    result = await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


async def listed(id):
    rows = (await run("plugins", "list", "--json"))["plugins"]
    return next((row for row in rows if row["id"] == id), None)


async def use(folder):
    await run("plugins", "install", "-l", folder)
    await run("plugins", "select", folder.name)


async def findings(*words, code=0):
    report = await run("doctor", "--json", *words, code=code)
    assert report["ok"] == (code == 0)
    return [(found["level"], found["topic"]) for found in report["findings"]]


async def test_a_host_uses_what_the_commands_select_and_the_log_is_untouched(chat, tmp_path):
    async def active():
        async with Host(chat) as host:
            return (await host.status()).active

    before = await chat.read("chat", kinds="all")
    folder = plugin_folder(tmp_path)
    await use(folder)
    assert "selected" in await run("plugins", "list")
    assert not (folder / "imported").exists()
    assert await active() == "newest"

    await run("plugins", "disable", "newest")
    assert await active() == "legacy"
    assert {"selected": True, "enabled": False}.items() <= (await listed("newest")).items()
    assert "But 'newest' is off" in await run("plugins", "select", "newest")
    assert await findings() == [("warning", "engine")]
    await run("plugins", "enable", "newest")
    assert await active() == "newest"

    assert "The engine is now legacy" in await run("plugins", "uninstall", "newest")
    assert await findings() == []
    assert await listed("newest") is None
    assert (folder / "main.py").exists()
    assert await chat.read("chat", kinds="all") == before


async def test_a_copy_outlives_its_source_and_is_deleted_by_uninstall(chat, tmp_path):
    folder = plugin_folder(tmp_path, offers='engine = "main:Newest"\nmemory = "main:Notes"')
    await run("plugins", "--config", "my.toml", "install", folder)
    shutil.rmtree(folder)
    for words in (["newest"], ["newest", "--memory"]):
        await run("plugins", "select", *words, "--config", "my.toml")
    report = await run("doctor", "--config", "my.toml")
    assert "Engine: newest (selected in the configuration)\nMemory: newest" in report

    removed = await run("plugins", "uninstall", "newest", "--config", "my.toml", "--json")
    assert removed["reset"] == ["engine", "memory"]
    assert list((tmp_path / "my.plugins").iterdir()) == []
    assert not config_file().exists()


async def test_an_installed_package_is_listed_selected_and_run(chat, tmp_path):
    code = plugin_package(tmp_path / "site", "acme_engine", "acme")

    def command(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        arguments = [sys.executable, "-m", "transcript_admin", *words, "--json"]
        return json.loads(subprocess.check_output(arguments, env=environment))

    assert command("plugins", "select", "acme")["kind"] == "engine"
    assert not (code / "imported").exists()
    assert command("context", "chat")["engine"] == "acme"
    assert (await listed("acme"))["problem"] == "not installed"
    assert command("plugins", "uninstall", "acme")["package"] == "acme_engine"
    assert (await listed("legacy"))["selected"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["select", "legasy"], "did you mean 'legacy'?"),
        (["select", "legacy", "--memory"], "no memory plugin 'legacy'"),
        (["select", " ", "--force"], "must not be blank"),
        (["enable", "absent"], "no plugin 'absent'"),
        (["disable", "legacy"], "always on"),
        (["uninstall", "legacy"], "built in"),
        (["uninstall", "absent"], "no plugin 'absent'"),
        (["install", "."], "plugin.toml cannot be read"),
    ],
)
async def test_a_mistaken_command_changes_nothing(words, expected):
    assert expected in await run("plugins", *words, code=Exit.USAGE)
    assert not config_file().exists()


async def test_a_linked_folder_that_is_gone_is_a_fault_until_uninstalled(chat, tmp_path):
    folder = plugin_folder(tmp_path)
    await use(folder)
    shutil.rmtree(folder)
    assert "unusable" in await run("plugins", "list")
    assert await findings(code=Exit.PROBLEMS) == [("fault", "engine")]
    await run("plugins", "uninstall", "newest")
    assert await findings() == []
    assert await chat.notices.list("quarantine") == []


async def test_doctor_faults_an_engine_that_would_be_passed_over(chat, tmp_path):
    code = CODE.replace('name="Newest"', 'name="Newest", transcript_semantics=None')
    await use(plugin_folder(tmp_path, code=code))
    report = await run("doctor", code=Exit.PROBLEMS)
    assert "Engine: legacy" in report
    assert "does not declare both transcript_semantics" in report


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[plugins]\nenabled = 1", ("fault", "config")),
        ('plugins.slots.memory = "absent"', ("fault", "memory")),
        ('[plugins]\nenabled = false\nslots.memory = "absent"', ("warning", "memory")),
        ("plugins.entries.legasy.config.keep = 1", ("warning", "config")),
    ],
)
async def test_doctor_judges_the_configuration_and_still_finds_idle_drafts(
    chat, tmp_path, text, expected
):
    (tmp_path / "my.toml").write_text(text)
    await chat.drafts.admit("busy", [user("go")], advancement_key="k")
    async with Host(chat) as host, host.turn("waiting", "go", advancement_key="k"):
        pass
    found = await findings(
        "--config", "my.toml", code=Exit.PROBLEMS if expected[0] == "fault" else 0
    )
    assert found == [expected, ("warning", "draft")]


async def test_doctor_sees_a_quarantine_in_another_process_while_it_lasts(store, location):
    def doctor():
        command = [sys.executable, "-m", "transcript_admin", "doctor", "--db", location]
        return subprocess.run(command, capture_output=True, text=True)

    def broken():
        raise RuntimeError("no \x1b[2J index")

    async with Host(store, broken):
        during = await asyncio.to_thread(doctor)
    assert during.returncode == Exit.PROBLEMS
    assert f"failed in factory in process {os.getpid()}" in during.stdout
    assert r"no \x1b[2J index" in during.stdout
    assert await findings("--db", location) == [("warning", "quarantine")]


async def test_a_failing_consumer_is_a_warning_and_a_parked_one_a_fault(chat):
    async def job(_):
        raise RuntimeError("disk is full")

    await chat.consumers.run("chat", "indexer", job)
    assert await findings() == [("warning", "consumer")]
    for _ in range(4):
        await chat.consumers.run("chat", "indexer", job, eager=True)
    assert "indexer in 'chat' is parked, 40 entries behind" in await run(
        "doctor", code=Exit.PROBLEMS
    )


async def test_context_shows_what_a_host_assembles_and_writes_nothing(store, location):
    await fill(store)
    before = await store.read("chat", kinds="all")
    words = "context", "chat", "--db", location, "--token-budget", 1500, "--prompt", "\x1b[2J next?"
    shown = await run(*words, "--json")
    async with Host(store) as host:
        own = await host.assemble("chat", prompt="\x1b[2J next?", token_budget=1500, compact=False)
    assert shown == own.to_json()
    assert shown["left_out"] > 0
    text = await run(*words)
    assert "question 19" in text
    assert text.endswith("user\n  \\x1b[2J next?\n")
    assert await store.read("chat", kinds="all") == before


async def test_a_plugins_settings_reach_its_context(chat, tmp_path):
    await use(plugin_folder(tmp_path))
    with config_file().open("a") as file:
        file.write("\n[plugins.entries.newest.config]\nkeep = 4\n")
    assert len((await run("context", "chat", "--json"))["messages"]) == 4
    assert len((await run("context", "chat", "--engine", "legacy", "--json"))["messages"]) == 40


async def test_compact_makes_a_successor_and_keeps_the_log(store, location):
    await fill(store)
    words = "compact", "chat", "--db", location, "--context-window", 8000
    outcome = await run(*words, "--share", 0.3, "--json")
    assert outcome["tokens_after"] < outcome["tokens_before"]
    first = await store.window("chat")
    assert first.summary == outcome["summary"]
    assert "Compacted chat from" in await run(*words)
    assert len((await store.window("chat")).entries) < len(first.entries)
    assert len((await store.read("chat")).entries) == 40


async def test_compact_fails_with_its_engines_reason(chat, tmp_path):
    code = CODE + (
        "\nfrom engines.contract import CompactResult\n"
        "class Unwilling(Newest):\n"
        "    async def compact(self, params):\n"
        "        return CompactResult(ok=False, compacted=False, reason=params.custom_instructions)"
    )
    await use(plugin_folder(tmp_path, code=code, offers='engine = "main:Unwilling"'))
    assert "Not compacted: busy." in await run("compact", "chat", "--instructions", "busy", code=1)


async def test_a_broken_selection_shows_as_a_fallback_and_compacts_nothing(chat):
    await run("plugins", "select", "absent", "--force")
    assert "Not the selected engine: 'absent'" in await run("context", "chat")
    assert "no engine 'absent'" in await run("compact", "chat", code=1)
    assert (await chat.window("chat")).summary is None


@pytest.mark.parametrize("command", ["context", "compact"])
async def test_a_mistyped_key_store_or_engine_is_refused(chat, tmp_path, command):
    assert "no conversation 'chta'" in await run(command, "chta", code=Exit.NOT_FOUND)
    assert "no engine 'legasy'" in await run(command, "chat", "--engine", "legasy", code=1)
    await run("plugins", "disable", "mine", "--force")
    assert "'mine' is off" in await run(command, "chat", "--engine", "mine", code=1)
    await run(command, "chat", "--db", "absent.db", code=Exit.NOT_FOUND)
    assert not (tmp_path / "absent.db").exists()
