import pytest

from engines.builtin.legacy import Legacy
from engines.errors import ConfigError
from engines.plugins import registry
from engines.plugins.registry import register_context_engine, register_memory_plugin, registered


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.mark.parametrize(
    ("id", "factory", "owner", "reason"),
    [
        (" ", Legacy, None, "id is ' '"),
        (7, Legacy, None, "id is 7"),
        ("mine", Legacy, "", "owner is ''"),
        ("mine", Legacy(), None, "cannot be called"),
        ("legacy", Legacy, None, "reserved"),
        ("legacy", Legacy, "core", "reserved"),
    ],
)
def test_a_bad_registration_is_refused(id, factory, owner, reason):
    with pytest.raises(ConfigError, match=reason):
        register_context_engine(id, factory, owner=owner)
    assert registered("engine") == {}


def test_only_its_owner_replaces_a_registration():
    register_context_engine("mine", dict, owner="acme")
    register_context_engine("mine", Legacy, owner="acme")
    with pytest.raises(ConfigError, match="belongs to 'acme', not 'mine'"):
        register_context_engine("mine", list)
    assert registered("engine") == {"mine": (Legacy, "acme")}


def test_engines_and_memory_plugins_have_separate_ids():
    register_context_engine("mine", Legacy, owner="acme")
    register_memory_plugin("mine", dict)
    assert registered("memory") == {"mine": (dict, "mine")}
    with pytest.raises(ConfigError, match="reserved"):
        register_memory_plugin("none", dict)
