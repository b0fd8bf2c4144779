import shutil
import stat
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

from engines.errors import ConfigError
from engines.plugins.config import load_config
from engines.plugins.installation import Installation
from tests.support.plugins import plugin_folder


@pytest.fixture
def file(tmp_path):
    (tmp_path / "app").mkdir()
    return tmp_path / "app/config.toml"


@pytest.mark.parametrize(
    "text",
    [
        '# mine\n[plugins.slots]\nmemory = "m"  # why\n\n[plugins.entries.a.config]\nk = 1\n',
        '# mine\nplugins.slots.memory = "m"  # why\nplugins.entries.a.config.k = 1',
        '# mine\nplugins = {slots = {memory = "m"}, entries = {a = {config = {k = 1}}}}  # why',
        '# mine\n[plugins]\nslots = {memory = "m"}  # why\nentries.a.config = {k = 1}\n',
        '# mine\n[plugins]\nslots.memory = "m"  # why\n[plugins.entries]\na.config.k = 1\n',
        '\ufeff# mine\r\n[plugins.entries.a]\r\n[plugins.slots]\r\nmemory = "m"  # why\r\n'
        "[plugins.entries.a.config]\r\nk = 1\r\n",
    ],
)
def test_edits_keep_comments_and_settings_in_any_style(file, tmp_path, text):
    file.write_bytes(text.encode())
    installation = Installation(file)
    for id in ("a", "b.c"):
        installation.install(plugin_folder(tmp_path, id), link=False)
        installation.select(id)
    installation.set_enabled("a", False)
    assert load_config(file).slot("engine") == "b.c"
    installation.uninstall("b.c")

    assert tomllib.loads(file.read_text())["plugins"] == {
        "slots": {"memory": "m", "contextEngine": "legacy"},
        "entries": {"a": {"config": {"k": 1}, "path": "config.plugins/a", "enabled": False}},
    }
    assert "# mine" in file.read_text()
    assert "# why" in file.read_text()


def test_edits_at_the_same_time_all_land(file):
    ids = [f"plugin-{n}" for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda id: Installation(file).set_enabled(id, False, force=True), ids))
    assert set(load_config(file).plugins.entries) == set(ids)
    assert list(file.parent.iterdir()) == [file]


def test_a_new_file_is_private_and_an_old_one_keeps_its_mode(file):
    Installation(file).select("legacy")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.chmod(0o640)
    Installation(file).select("none")
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_a_copy_that_fails_leaves_the_earlier_one(file, tmp_path):
    folder, installation = plugin_folder(tmp_path), Installation(file)
    installation.install(folder, link=False)
    copy = load_config(file).entry("newest").path
    (folder / "main.py").write_text("second")
    (folder / "dangling").symlink_to("nowhere")
    with pytest.raises(shutil.Error):
        installation.install(folder, link=False)
    assert "class Newest" in (copy / "main.py").read_text()

    (folder / "dangling").unlink()
    installation.install(folder, link=False)
    assert (copy / "main.py").read_text() == "second"
    installation.install(folder, link=True)
    assert list(copy.parent.iterdir()) == []


def test_a_folder_is_not_copied_into_or_over_itself(file, tmp_path):
    folder = plugin_folder(tmp_path)
    with pytest.raises(ConfigError, match="link it"):
        Installation(folder / "config.toml").install(folder, link=False)
    with pytest.raises(ConfigError, match="among the installed copies"):
        Installation(file).install(plugin_folder(file.parent / "config.plugins"), link=True)


@pytest.mark.parametrize("id", ["../outside", "..", "", "legacy"])
def test_an_id_that_cannot_be_a_plugins_is_refused(file, tmp_path, id):
    folder = plugin_folder(tmp_path)
    (folder / "plugin.toml").write_text(f'id = "{id}"\nengine = "main:Newest"')
    with pytest.raises(ConfigError, match=r"id must be|reserved"):
        Installation(file).install(folder, link=False)
    assert list(file.parent.iterdir()) == []
