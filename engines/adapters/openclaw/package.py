"""The plugin as a folder that OpenClaw installs, made for one store and one engine."""

import json
from collections.abc import Sequence
from importlib import metadata, resources
from pathlib import Path

from engines.adapters.openclaw.wire import FRAME_BYTES
from engines.contract import EngineTool

ID = "transcript-store"


def write_plugin(
    folder: Path,
    *,
    python: str,
    engine: str,
    tools: Sequence[EngineTool],
    variables: dict[str, str],
    pass_variables: Sequence[str] = (),
) -> None:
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
        "command": [python, "-P", "-m", __package__, engine],
        "variables": variables,
        "passVariables": list(pass_variables),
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
