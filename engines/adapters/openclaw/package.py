"""The plugin as a folder that OpenClaw installs, made for one store and one engine."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path

from engines.adapters.openclaw.wire import FRAME_BYTES
from engines.contract import EngineTool
from engines.errors import ConfigError

ID = "transcript-store"

# The gateway's environment holds its keys, so the child gets only what it needs to run.
_HARMLESS = r"PATH|HOME|LANG|LC_\w+|TZ|TMPDIR|XDG_\w+|PYTHONPATH|SSL_CERT_(FILE|DIR)|HF_HOME"
_OURS = "TRANSCRIPT_ENCRYPTION_KEYS(_FILE)?|TRANSCRIPT_REDACT"


@dataclass(frozen=True, slots=True)
class Child:
    """How the gateway starts Python."""

    python: str
    engine: str
    variables: dict[str, str]
    pass_variables: Sequence[str] = ()

    @property
    def command(self) -> list[str]:
        return [self.python, "-P", "-m", __package__, self.engine]

    @property
    def passed(self) -> str:
        """Matches the variables that it gets from the gateway, in Python and in JavaScript."""
        return f"^({'|'.join([_HARMLESS, _OURS, *map(re.escape, self.pass_variables)])})$"

    def tools(self) -> list[EngineTool]:
        """Ask a child started as the gateway would start it, which proves that it can serve."""
        passed = {name: value for name, value in os.environ.items() if re.match(self.passed, name)}
        with tempfile.TemporaryDirectory() as elsewhere:
            done = subprocess.run(
                [*self.command, "--describe"],
                env=passed | self.variables,
                cwd=elsewhere,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        last_line = done.stdout.rstrip().rpartition("\n")[2]
        if done.returncode or not last_line.startswith("{"):
            why = done.stderr.rstrip().rpartition("\n")[2] or f"{self.python} gave no answer."
            raise ConfigError(
                f"Engine {self.engine!r} would not serve in the gateway: {why} "
                "If it needs one of the gateway's variables, name that with --pass-env."
            )
        return list(map(EngineTool.model_validate, json.loads(last_line)["tools"]))


def write_plugin(folder: Path, child: Child, tools: Sequence[EngineTool]) -> None:
    """OpenClaw wants the tools before anything runs, so they are written down here."""
    names = [tool.name for tool in tools]
    package = {
        "name": ID,
        "version": metadata.version(ID),
        "type": "module",
        "openclaw": {"extensions": ["./index.js"]},
    }
    manifest = {
        "id": ID,
        "kind": "context-engine",
        "activation": {"onStartup": True},
        "configSchema": {"type": "object", "additionalProperties": False, "properties": {}},
        "contracts": {"tools": names},
        "toolMetadata": {name: {"profiles": ["coding", "messaging"]} for name in names},
    }
    settings = {
        "id": ID,
        "command": child.command,
        "variables": child.variables,
        "passedVariables": child.passed,
        "frameBytes": FRAME_BYTES,
        "tools": [tool.model_dump(mode="json") for tool in tools],
    }
    files = {
        "package.json": json.dumps(package, indent=2),
        "openclaw.plugin.json": json.dumps(manifest, indent=2),
        "settings.js": f"export default {json.dumps(settings, indent=2)};",
    }
    for script in (resources.files(__package__) / "plugin").iterdir():
        files[script.name] = script.read_text(encoding="utf-8").rstrip()
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).touch(mode=0o600)  # a database's URL may hold a password
        (folder / name).chmod(0o600)  # the file may have been there already
        (folder / name).write_text(text + "\n", encoding="utf-8")
