"""Plugins on disk, as their authors ship them. Importing one leaves a file named `imported`."""

CODE = """\
from pathlib import Path

from engines.base import ContextEngine, MemoryPlugin
from engines.contract import AssembleResult, EngineInfo

Path(__file__).with_name("imported").touch()
print("a plugin's chatter")


class Newest(ContextEngine):
    info = EngineInfo(id="newest", name="Newest")

    def __init__(self, context):
        self.context = context

    async def assemble(self, params):
        return AssembleResult(messages=params.messages[-self.context.config.get("keep", 2) :])


class Notes(MemoryPlugin):
    async def prepare(self, params):
        return "The user likes tea."
"""


def plugin_folder(parent, id="newest", code=CODE, offers='engine = "main:Newest"'):
    folder = parent / id
    folder.mkdir(parents=True)
    (folder / "plugin.toml").write_text(f'id = "{id}"\n{offers}\n')
    (folder / "main.py").write_text(code)
    return folder


def plugin_package(site, name, id, group="transcript.engines", factory="Newest"):
    """What an installer leaves in site-packages. Returns the folder of its code."""
    record = site / f"{name}-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[{group}]\n{id} = {name}:{factory}\n")
    (site / name).mkdir()
    (site / name / "__init__.py").write_text(CODE)
    return site / name
