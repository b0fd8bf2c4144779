"""A real gateway with a scratch home, and a client of it."""

import asyncio
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from websockets.sync.client import connect

from tests.openclaw.model import text
from transcript import Store

MODULES = Path(__file__).parents[2] / ".openclaw-test/node_modules"
PATIENCE = 150  # seconds for any one thing; none takes a fifth of that on an idle machine
API_KEY, TOKEN, VARIABLE_KEY = "sk-provider-4f9c1e", "gateway-token-77ab3d", "sk-variable-0d52aa"


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.1)
    return found


class Gateway:
    def __init__(self, home, model):
        self.home, self.model, self.db = home, model, str(home / "store.db")
        self.process = self.port = None
        node = next(MODULES.glob("node-*/bin/node"))
        self.program = self._script("openclaw", node, MODULES / "openclaw/openclaw.mjs")
        switches = ("OFFLINE", "NO_AUTO_UPDATE", "SKIP_CHANNELS", "NO_RESPAWN")
        self.environment = {
            "HOME": str(home),
            "TMPDIR": str(home),
            "PYTHONPATH": str(Path(__file__).parents[2]),  # this checkout, whatever is installed
            "PATH": f"{node.parent}:{os.defpath}",
            "OPENCLAW_STATE_DIR": str(home / "state"),
            "ACME_API_KEY": VARIABLE_KEY,
            **{f"OPENCLAW_{name}": "1" for name in switches},
        }
        (home / "state").mkdir()
        (home / "state/openclaw.json").write_text(json.dumps(self._config()))

    def install(self):
        spy = self._script("python", sys.executable, Path(__file__).with_name("spy.py"), self.home)
        command = [Path(sys.executable).with_name("transcript"), "openclaw", "install"]
        command += ["--db", "store.db", "--openclaw", self.program, "--python", spy]
        subprocess.run(command, env=self.environment, cwd=self.home, check=True, timeout=PATIENCE)

    def start(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        with (self.home / "log").open("a") as log:
            self.process = subprocess.Popen(
                [self.program, "gateway", "run", "--port", str(self.port)],
                env=self.environment,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        until(self._ready, "the gateway to start")

    def stop(self):
        if self.process is not None:
            process, self.process = self.process, None
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(45)
            with suppress(ProcessLookupError):  # the group that `start` made for it
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def say(self, key, message, *replies, state="final"):
        """Send a message and await its end. Returns the requests that the model got for it."""
        self.model.scripts[message].extend(replies)
        before, run = len(self.model.requests), str(uuid.uuid4())
        with self._link() as link:
            params = {"sessionKey": key, "message": message, "idempotencyKey": run}
            _request(link, "chat.send", params)
            end = _await(link, lambda frame: _ends(frame, run))["payload"]
        assert end["state"] == state, end
        return [each for each in self.model.requests[before:] if message in shown(each)]

    def create_session(self, **params):
        with self._link() as link:
            _request(link, "sessions.create", params)
            return _await(link, lambda frame: frame["type"] == "res")["payload"]["key"]

    def ask_store(self, question):
        async def ask():
            async with Store.open(self.db, read_only=True) as store:
                return await question(store)

        return asyncio.run(ask())

    def entries(self, key, at_least=0):
        """The log, once it is that long: a reply may reach the client before it is committed."""

        def read():
            entries = self.ask_store(lambda store: store.read(key, kinds="all")).entries
            return len(entries) >= at_least and [entries]

        return until(read, f"{at_least} entries in {key}")[0]

    def frames(self, direction):
        lines = (self.home / direction).read_bytes().split(b"\n")[:-1]
        return list(map(json.loads, lines))

    @contextmanager
    def _link(self):
        with connect(f"ws://127.0.0.1:{self.port}", proxy=None, **_PATIENT) as link:
            _await(link, lambda frame: frame.get("event") == "connect.challenge")
            _request(link, "connect", _HELLO)
            _await(link, lambda frame: frame["type"] == "res")
            yield link

    def _ready(self):
        assert self.process.poll() is None, (self.home / "log").read_text()
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", self.port, timeout=5)) as http:
            http.request("GET", "/readyz")
            with http.getresponse() as response:
                return response.status == 200

    def _script(self, name, *command):
        path = self.home / name
        path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        path.chmod(0o700)
        return path

    def _config(self):
        off = {"enabled": False}
        provider = {
            "baseUrl": f"http://127.0.0.1:{self.model.server_port}/v1",
            "apiKey": API_KEY,
            "api": "openai-completions",
            "models": [{"id": "m1", "name": "m1", "contextWindow": 128_000, "maxTokens": 4096}],
        }
        defaults = {"model": {"primary": "mock/m1"}, "heartbeat": {"every": "0m"}}
        auth = {"mode": "token", "token": TOKEN}
        return {
            "update": {"checkOnStart": False},
            **dict.fromkeys(("telemetry", "cron", "browser"), off),
            "logging": {"file": str(self.home / "openclaw.log")},
            "discovery": {"mdns": {"mode": "off"}},
            "plugins": {"slots": {"memory": "none"}},
            "tools": {"toolSearch": False, "profile": "coding"},
            "gateway": {"mode": "local", "bind": "loopback", "auth": auth},
            "models": {"catalogRefresh": off, "providers": {"mock": provider}},
            "agents": {"defaults": defaults},
        }


def shown(request):
    """All that a request says, less its system prompt."""
    return "\n".join(text(each) for each in request["messages"] if each["role"] != "system")


_PATIENT = {"open_timeout": PATIENCE, "ping_interval": None, "max_size": None, "max_queue": None}
_HELLO = {
    "minProtocol": 4,
    "maxProtocol": 4,
    "client": {"id": "gateway-client", "mode": "backend", "version": "1", "platform": "test"},
    "role": "operator",
    "scopes": ["operator.read", "operator.write", "operator.admin"],
    "auth": {"token": TOKEN},
}


def _request(link, method, params):
    link.send(json.dumps({"type": "req", "id": method, "method": method, "params": params}))


def _await(link, wanted):
    deadline = time.monotonic() + PATIENCE
    while True:
        frame = json.loads(link.recv(deadline - time.monotonic()))
        assert frame.get("ok") is not False, frame
        if wanted(frame):
            return frame


def _ends(frame, run):
    payload = frame["payload"] if frame.get("event") == "chat" else {}
    return payload.get("runId") == run and payload["state"] in ("final", "error", "aborted")
