import json
import os
import shutil
import subprocess
import sys

import pytest

from engines import Host
from engines.plugins.config import config_file
from tests.admin.cli.support import (
    findings,
    run,
    use,
)
from tests.support.plugins import plugin_folder, plugin_package
from transcript_admin.cli.errors import Exit


async def listed(id):
    rows = (await run("plugins", "list", "--json"))["plugins"]
    return next((row for row in rows if row["id"] == id), None)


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


@pytest.mark.slow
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


async def test_a_plugins_settings_reach_its_context(chat, tmp_path):
    await use(plugin_folder(tmp_path))
    with config_file().open("a") as file:
        file.write("\n[plugins.entries.newest.config]\nkeep = 4\n")
    assert len((await run("context", "chat", "--json"))["messages"]) == 4
    assert len((await run("context", "chat", "--engine", "legacy", "--json"))["messages"]) == 40
