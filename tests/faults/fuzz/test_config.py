import tomlkit
from hypothesis import strategies as st

from engines.errors import ConfigError
from engines.plugins import discovery, folders
from engines.plugins.config import load_config
from tests.faults.fuzz.mangling import fuzz, mangled, raw, spliced

CONFIG = {
    "plugins": {
        "enabled": True,
        "slots": {"contextEngine": "newest", "memory": "recall"},
        "entries": {"newest": {"enabled": True, "path": "~/newest", "config": {"keep": [2]}}},
    }
}
MANIFEST = {"id": "newest", "engine": "main:Newest", "memory": "main:Notes"}


def files(valid):
    return mangled(st.just(valid)).map(_toml) | spliced(st.just(_toml(valid)))


def _toml(value):
    def writable(each):
        if isinstance(each, dict):
            return {name: writable(item) for name, item in each.items()}
        return list(map(writable, each)) if isinstance(each, list) else each or False

    return raw(tomlkit.dumps(writable(value)))


@fuzz(short=120, long=800, given=files(CONFIG) | mangled(st.just(CONFIG)))
def test_a_damaged_configuration_is_loaded_or_refused(tmp_path, tally, given):
    if isinstance(given, bytes):
        (tmp_path / "config.toml").write_bytes(given)
        given = tmp_path / "config.toml"
    try:
        config = load_config(given)
    except ConfigError:
        tally["refused"] += 1
    else:
        assert "legacy" in discovery.available(config, "engine")
        tally["loaded"] += 1


@fuzz(short=90, long=600, data=files(MANIFEST))
def test_a_damaged_manifest_is_loaded_or_refused(tmp_path, tally, data):
    (tmp_path / folders.MANIFEST).write_bytes(data)
    try:
        assert folders.manifest(tmp_path).targets
    except ConfigError as error:
        assert folders.MANIFEST in str(error)
        tally["refused"] += 1
    else:
        tally["loaded"] += 1
