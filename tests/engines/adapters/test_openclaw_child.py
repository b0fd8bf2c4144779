"""Frames, and the child that `transcript openclaw install` describes."""

import asyncio
import json
import os
import subprocess

import pytest
from click.testing import CliRunner

from engines.adapters.openclaw.wire import Wire
from transcript_admin.cli import main


async def exchange(*chunks, answers, handler=None):
    async def echo(method, params):
        return params if method == "echo" else await wire.ask(method, params)

    reader, sent = asyncio.StreamReader(), asyncio.Queue()
    wire = Wire(reader, sent.put_nowait, limit=200)
    serving = asyncio.create_task(wire.serve(handler or echo))
    for chunk in chunks:
        reader.feed_data(chunk)
        await asyncio.sleep(0.001)
    frames = [json.loads(await sent.get()) for _ in range(answers)]
    reader.feed_eof()
    await serving
    return frames


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        *((line, "InvalidFrame") for line in (b"", b"{", b"[]", b"7", b"\xff", b'{"id": []}')),
        (b'{"id": 1, "method": "echo", "params": 3}', "InvalidFrame"),
        (b"x" * 500, "LimitExceeded"),
    ],
)
async def test_a_bad_frame_gets_a_typed_error_and_the_next_is_served(line, kind):
    good = '\n{"id": 2, "method": "echo", "params": {"text": "a\u2028\\ud800"}}\n'.encode()
    refusal, answer = await exchange(line[:300], line[300:] + good[:52], good[52:], answers=2)
    assert (refusal["id"], refusal["error"]["type"]) == (None, kind)
    assert answer == {"id": 2, "result": {"text": "a\u2028\ud800"}}


async def test_an_answer_over_the_limit_becomes_an_error():
    async def wordy(*_):
        return "x" * 500

    (answer,) = await exchange(b'{"id":1,"method":"m","params":{}}\n', answers=1, handler=wordy)
    assert (answer["id"], answer["error"]["type"]) == (1, "LimitExceeded")


async def test_a_call_back_names_the_call_that_it_serves_and_ends_with_the_pipe():
    (asked,) = await exchange(b'{"id": 7, "method": "complete", "params": {}}\n', answers=1)
    assert asked == {"id": 1, "within": 7, "method": "complete", "params": {}}


@pytest.mark.parametrize("answer", [b'{"id": 1, "resu\n', b"x" * 500])
async def test_a_call_back_whose_answer_is_lost_fails_without_waiting(answer):
    call = b'{"id": 7, "method": "complete", "params": {}}\n'
    *_, failed = await exchange(call, answer, answers=3)
    assert (failed["id"], failed["error"]["type"]) == (7, "GatewayError")


ENGINE = """
from engines import ContextEngine, EngineInfo, EngineTool

class Noisy(ContextEngine):
    info = EngineInfo(id="noisy", name="Noisy")
    tools = [EngineTool(name="shout", description="Shouts.", parameters={"type": "object"})]

    async def call_tool(self, params):
        print("not a frame", flush=True)
        return params.arguments["text"].upper()
"""


def install(*options):
    return CliRunner().invoke(main, ["openclaw", "install", *map(str, options)])


@pytest.fixture
def configured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "main.py").write_text(ENGINE)
    (tmp_path / "plugin.toml").write_text('id = "noisy"\nengine = "main:Noisy"')
    (tmp_path / "c.toml").write_text(
        '[plugins.slots]\ncontextEngine = "noisy"\n[plugins.entries.noisy]\npath = "."'
    )


def test_an_engine_is_checked_with_only_the_variables_that_it_will_have(
    configured, tmp_path, monkeypatch
):
    monkeypatch.setenv("ACME_KEY", "given")
    (tmp_path / "main.py").write_text(f"import os\nos.environ['ACME_KEY']\n{ENGINE}")

    refused = install("--config", "c.toml", "--output", "out")
    assert refused.exit_code and "ACME_KEY" in refused.stderr and "--pass-env" in refused.stderr
    assert not (tmp_path / "out").exists()
    assert install("--config", "c.toml", "--output", "out", "--pass-env", "ACME_KEY").exit_code == 0


def test_the_child_gets_the_stores_keys_which_the_plugin_does_not_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRANSCRIPT_ENCRYPTION_KEYS", key := "5a" * 32)

    assert install("--output", "out").exit_code == 0

    assert not any(key in each.read_text() for each in (tmp_path / "out").iterdir())
    monkeypatch.delenv("TRANSCRIPT_ENCRYPTION_KEYS")
    assert "is encrypted" in install("--output", "out").stderr


def test_the_plugin_runs_a_users_engine_from_any_folder(configured, tmp_path):
    assert install("--config", "c.toml", "--output", "out").exit_code == 0
    manifest = json.loads((tmp_path / "out/openclaw.plugin.json").read_text())
    assert manifest["contracts"]["tools"] == ["shout"]
    script = (tmp_path / "out/settings.js").read_text()
    settings = json.loads(script.removeprefix("export default").rstrip(";\n"))

    params = {"conversation": "chat", "name": "shout", "arguments": {"text": "hi"}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ours = {name: value for name, value in os.environ.items() if "ENCRYPTION_KEYS" in name}
    with subprocess.Popen(
        settings["command"], env=ours | settings["variables"], cwd="out", **pipes
    ) as run:
        print(json.dumps({"id": 1, "method": "useTool", "params": params}), file=run.stdin)
        run.stdin.flush()
        assert json.loads(run.stdout.readline()) == {"id": 1, "result": "HI"}
    assert run.returncode == 0 and not list(tmp_path.glob("out/*.db"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--openclaw", "true", "--engine", "nowhere"], "nowhere"),
        (["--openclaw", "no-such-command"], "--openclaw"),
        (["--openclaw", "true", "--python", "true"], "gave no answer"),
        (["--openclaw", "false"], "did not install"),
    ],
)
def test_an_install_that_cannot_work_says_why(tmp_path, options, words):
    result = install("--db", tmp_path / "store.db", *options)
    assert result.exit_code and words in result.stderr


@pytest.mark.parametrize("location", ["chat.db", "sqlite:///chat.db"])
def test_the_settings_name_the_stores_file_and_are_private(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRANSCRIPT_DB", location)
    script = tmp_path / "settings.js"
    script.touch(mode=0o644)

    assert install("--output", ".").exit_code == 0
    settings = json.loads(script.read_text().removeprefix("export default").rstrip(";\n"))
    assert settings["variables"]["TRANSCRIPT_DB"] == str(tmp_path / "chat.db")
    assert script.stat().st_mode & 0o077 == 0
