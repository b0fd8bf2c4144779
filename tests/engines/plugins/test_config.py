import pytest

from engines.errors import ConfigError
from engines.plugins.config import Config, config_file, load_config

GOOD = """\
# enabled = "a comment"
[plugins.entries.mine.config]
enabled = '''
[plugins]
enabled = 1
'''

[plugins.slots]
contextEngine = "mine"

[plugins.entries.mine]
path = "code/mine"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.delenv("TRANSCRIPT_CONFIG", raising=False)
    monkeypatch.chdir(tmp_path)


def written(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return file


def selecting(file, id):
    return written(file, f'plugins.slots.contextEngine = "{id}"')


def test_paths_start_from_the_files_own_folder(tmp_path):
    config = load_config(written(tmp_path / "app/config.toml", GOOD))
    assert config.slot("engine") == "mine"
    assert config.entry("mine").path == tmp_path / "app/code/mine"


def test_a_file_with_a_bom_and_crlf_reads_like_a_clean_one(tmp_path):
    untidy = written(tmp_path / "untidy.toml", "\ufeff" + GOOD.replace("\n", "\r\n"))
    assert load_config(untidy) == load_config(written(tmp_path / "clean.toml", GOOD))


def test_an_argument_beats_the_variable_which_beats_the_users_file(tmp_path, monkeypatch):
    assert load_config(None) == Config()
    selecting(tmp_path / "home/.config/transcript/config.toml", "home")
    assert load_config(None).slot("engine") == "home"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    selecting(config_file(), "xdg")
    assert load_config(None).slot("engine") == "xdg"
    monkeypatch.setenv("TRANSCRIPT_CONFIG", str(selecting(tmp_path / "a.toml", "variable")))
    assert load_config(None).slot("engine") == "variable"
    assert load_config(selecting(tmp_path / "b.toml", "given")).slot("engine") == "given"
    assert load_config({}) == Config()


def test_the_working_directory_is_never_searched(tmp_path, monkeypatch):
    for name in ("config.toml", "transcript.toml", "transcript/config.toml"):
        selecting(tmp_path / name, "planted")
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    assert load_config(None) == Config()


def test_a_named_file_has_to_exist(monkeypatch):
    monkeypatch.setenv("TRANSCRIPT_CONFIG", "absent.toml")
    with pytest.raises(ConfigError, match=r"absent\.toml cannot be read"):
        load_config(None)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ('enabled = "no"', "line 13: plugins.entries.mine.enabled must be true or false."),
        ("enabled = [\n1,\n2,\n]", "line 13: plugins.entries.mine.enabled must be true or false."),
        (
            "enabeld = true",
            "line 13: plugins.entries.mine.enabeld is not a setting. Did you mean enabled?",
        ),
        ("zzz = 1", "is not a setting. There are: enabled, path, config."),
        ("\n[plugin.slots]", "line 14: plugin is not a setting. Did you mean plugins?"),
        ("[plugins.entries]\nother = 3", "line 14: plugins.entries.other must be a table."),
        ("enabled = yes\n", "is not valid TOML: Invalid value (at line 13, column 11)"),
        ('path = "again"', "line 13"),
        ('enabled = "open', "line 13"),
    ],
)
def test_a_mistake_is_reported_with_its_place(tmp_path, more, expected):
    file = written(tmp_path / "config.toml", GOOD + more)
    with pytest.raises(ConfigError) as raised:
        load_config(file)
    assert str(raised.value).startswith(str(file))
    assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"plugins": {"slots": {"context_engine": "x"}}}, "Did you mean contextEngine?"),
        ({"plugins": {"slots": {"memory": " "}}}, "plugins.slots.memory must not be blank"),
        ({"plugins": {"entries": {"x": {"config": "sk-secret"}}}}, "x.config must be a table"),
        (["sk-secret"], "Pass a path or a mapping"),
    ],
)
def test_a_mistake_in_a_mapping_is_reported_without_its_value(source, expected):
    with pytest.raises(ConfigError) as raised:
        load_config(source)
    assert expected in str(raised.value)
    assert "sk-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "expected"),
    [(GOOD.encode("utf-16"), "not UTF-8"), (b"#" * 300_000, "is over")],
    ids=["utf-16", "huge"],
)
def test_a_file_that_is_no_configuration_is_refused(tmp_path, content, expected):
    with pytest.raises(ConfigError, match=expected):
        load_config(written(tmp_path / "config.toml", content))
