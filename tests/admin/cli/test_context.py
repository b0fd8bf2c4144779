import pytest

from engines import Host
from tests.admin.cli.support import (
    fill_chat,
    run,
    use,
)
from tests.support.plugins import CODE, plugin_folder
from transcript_admin.cli.errors import Exit


async def test_context_shows_what_a_host_assembles_and_writes_nothing(store, location):
    await fill_chat(store)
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


async def test_compact_makes_a_successor_and_keeps_the_log(store, location):
    await fill_chat(store)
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
