import subprocess
import sys
import threading
from functools import partial

import pytest

from engines.builtin.legacy import Legacy
from engines.contract import FactoryContext
from engines.errors import ConfigError, EngineError
from engines.plugins import registry
from engines.plugins.choice import Plugins
from engines.plugins.config import load_config
from engines.plugins.registry import register_context_engine, register_memory_plugin
from tests.support.plugins import plugin_folder, plugin_package


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def plugins(**table):
    return Plugins(load_config({"plugins": table}))


def linked(*folders):
    return plugins(entries={folder.name: {"path": folder} for folder in folders})


async def failure(choice):
    with pytest.raises(EngineError) as raised:
        await choice.create()
    return raised.value


async def test_the_default_is_legacy_and_no_memory():
    choice = plugins().engine(None)
    assert (choice.id, choice.source, choice.reason) == ("legacy", "default", None)
    assert isinstance(await choice.create(), Legacy)
    assert plugins().memory(None) is None


def test_an_explicit_choice_wins_over_the_slot():
    chosen = plugins(slots={"contextEngine": "a", "memory": "m"})
    assert (chosen.engine(None).id, chosen.engine(None).source) == ("a", "configured")
    assert [chosen.engine(id).id for id in ("b", "legacy")] == ["b", "legacy"]
    assert [chosen.memory(id).id for id in (None, "n")] == ["m", "n"]
    assert chosen.memory("none") is None


@pytest.mark.parametrize(
    ("table", "place"),
    [
        ({"enabled": False}, "plugins.enabled"),
        ({"entries": {"mine": {"enabled": False}}}, "plugins.entries.mine.enabled"),
        ({"entries": {"acme": {"enabled": False}}}, "plugins.entries.acme.enabled"),
    ],
)
async def test_legacy_stands_in_for_a_plugin_that_is_off(table, place):
    register_context_engine("mine", dict, owner="acme")
    register_memory_plugin("mine", dict, owner="acme")
    chosen = plugins(slots={"contextEngine": "mine", "memory": "mine"}, **table)
    assert chosen.engine(None).id == chosen.engine("mine").id == "legacy"
    assert place in chosen.engine(None).reason
    assert isinstance(await chosen.engine(None).create(), Legacy)
    assert chosen.memory(None) is None
    assert chosen.engine("legacy").reason is None


def test_a_bare_factory_is_known_by_its_info_or_its_name():
    choices = [plugins().engine(factory) for factory in (Legacy, partial(Legacy), plugins)]
    assert [choice.id for choice in choices] == ["legacy", "legacy", "plugins"]
    assert not any(choice.named for choice in choices)
    with pytest.raises(ConfigError, match="instance of Legacy"):
        plugins().engine(Legacy())


async def asynchronous(anything, /):
    return anything


def annotated(keep=10, given: FactoryContext | None = None):
    return given


@pytest.mark.parametrize(
    "factory", [lambda c: c, asynchronous, annotated, lambda *, context=None: context]
)
async def test_a_factory_gets_its_own_copy_of_its_settings_and_the_folders(factory, tmp_path):
    register_context_engine("mine", factory, owner="acme")
    entries = {"acme": {"config": {"a": [1], "b": 1}}, "mine": {"config": {"b": 2}}}
    config = load_config({"plugins": {"entries": entries}})
    choice = Plugins(config, agent_dir=str(tmp_path), workspace_dir=tmp_path / "w").engine("mine")
    (await choice.create()).config["a"].clear()
    assert await choice.create() == FactoryContext(
        config={"a": [1], "b": 2}, agent_dir=tmp_path, workspace_dir=tmp_path / "w"
    )


async def test_a_factorys_own_default_is_left_alone():
    assert await plugins().engine(lambda keep=10: keep).create() == 10


@pytest.mark.parametrize("error", [TypeError("no key"), SystemExit("no key")])
async def test_a_factory_that_raises_is_called_once(error):
    calls = []

    def factory(context=None):
        calls.append(context)
        raise error

    register_context_engine("mine", factory)
    failed = await failure(plugins().engine("mine"))
    assert (failed.engine_id, failed.operation, len(calls)) == ("mine", "factory", 1)
    assert "no key" in failed.reason


async def test_a_missing_plugin_fails_when_made_and_names_those_that_exist(tmp_path):
    failed = await failure(linked(plugin_folder(tmp_path)).engine("newst"))
    assert failed.operation == "resolve"
    assert "did you mean 'newest'?" in failed.reason
    assert "legacy" in failed.reason


async def test_only_the_selected_plugin_is_imported_and_only_when_made(tmp_path, monkeypatch):
    codes = [plugin_folder(tmp_path, id) for id in ("a", "b")]
    chosen = linked(*codes)
    codes += [plugin_package(tmp_path / "site", f"only_{id}", id) for id in ("c", "d")]
    monkeypatch.syspath_prepend(tmp_path / "site")

    def imported():
        return [(code / "imported").exists() for code in codes]

    from_folder, from_package = chosen.engine("b"), chosen.engine("c")
    await failure(chosen.engine("e"))
    assert imported() == [False] * 4
    assert (await from_folder.create()).info.id == (await from_package.create()).info.id == "newest"
    assert imported() == [False, True, True, False]


async def test_a_memory_plugin_comes_from_its_own_entry_point_group(tmp_path, monkeypatch):
    plugin_package(tmp_path, "acme_notes", "notes", "transcript.memory", "Notes")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(await plugins().memory("notes").create()).__name__ == "Notes"
    assert (await failure(plugins().engine("notes"))).operation == "resolve"


async def test_two_packages_that_claim_an_id_are_both_refused(tmp_path, monkeypatch):
    codes = [plugin_package(tmp_path, name, "mine") for name in ("rival_a", "rival_b")]
    monkeypatch.syspath_prepend(tmp_path)
    assert "rival_a, rival_b" in (await failure(plugins().engine("mine"))).reason
    assert not any((code / "imported").exists() for code in codes)


async def test_folders_keep_their_modules_apart(tmp_path):
    code = "from .json import NAME\ndef Newest(): return NAME"
    folders = [plugin_folder(tmp_path, id, code) for id in ("a", "b")]
    for folder in folders:
        (folder / "json.py").write_text(f"NAME = {folder.name!r}")
    assert [await linked(*folders).engine(id).create() for id in ("a", "b")] == ["a", "b"]


async def test_a_plugin_is_imported_off_the_event_loop(tmp_path):
    code = "import threading\nON = threading.get_ident()\ndef Newest(): return ON"
    choice = linked(plugin_folder(tmp_path, code=code)).engine("newest")
    assert await choice.create() != threading.get_ident()


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("main.py", "import absent_dependency", "No module named 'absent_dependency'"),
        ("main.py", "def (", "SyntaxError"),
        ("main.py", "raise SystemExit(3)", "SystemExit"),
        ("main.py", "", "no attribute 'Newest'"),
        ("main.py", "Newest = 1", "not a class or a function"),
        ("plugin.toml", 'id = "newest"\nengine = "main.py"', "plugin.toml, line 2: engine must"),
        ("plugin.toml", 'id = "newest"', "needs engine"),
    ],
)
async def test_a_plugin_that_cannot_load_says_why(tmp_path, file, text, expected):
    folder = plugin_folder(tmp_path)
    (folder / file).write_text(text)
    failed = await failure(linked(folder).engine("newest"))
    assert failed.operation == "resolve"
    assert expected in failed.reason


def test_an_import_that_hangs_does_not_keep_the_process_alive(tmp_path):
    folder = plugin_folder(tmp_path, code="import time\ntime.sleep(600)")
    script = """
import asyncio, sys
from engines.plugins.config import load_config
from engines.plugins.choice import Plugins
config = load_config({"plugins": {"entries": {"newest": {"path": sys.argv[1]}}}})
try:
    asyncio.run(asyncio.wait_for(Plugins(config).engine("newest").create(), 0.1))
except TimeoutError:
    print("gave up")
"""
    command = [sys.executable, "-c", script, folder]
    assert subprocess.check_output(command, text=True, timeout=60) == "gave up\n"
