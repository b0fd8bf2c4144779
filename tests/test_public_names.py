"""The engines and the operators' tools use the store as a stranger would: by its reference."""

import ast
import runpy
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
REFERENCE = runpy.run_path(str(ROOT / "docs/reference/generate.py"))
DOCUMENTED = {name: REFERENCE["public"](name) for name in REFERENCE["STORE"] + REFERENCE["ENGINES"]}
HIDDEN = {member.partition(".")[2] for member in REFERENCE["INTERNAL"]}


def names_used(tree):
    """Each name that is imported, or read from an imported module, with the module that has it."""
    modules = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for each in node.names:
                yield each.name, None
                modules[each.asname or each.name] = each.name
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                ours = node.module.partition(".")[0] in ("transcript", "engines")
                if ours and isinstance(getattr(import_module(node.module), each.name), ModuleType):
                    modules[each.asname or each.name] = f"{node.module}.{each.name}"
                else:
                    yield node.module, each.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in modules:
            yield modules[ast.unparse(node.value)], node.attr


def undocumented(source, package):
    tree, found = ast.parse(source), []
    for module, name in names_used(tree):
        if module.partition(".")[0] != package or module.startswith("engines.builtin"):
            continue
        # A name of the package itself may come from the module that defines it.
        same = package == "engines" and name in DOCUMENTED[package]
        if module not in DOCUMENTED if name is None else name not in DOCUMENTED.get(module, ()):
            found += [] if same else [f"{module}.{name}"]
    return found


def hidden_members(source, own):
    """Private attributes that the package does not define, and those left out of the reference."""
    names = {node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
    private = {name for name in names if name.startswith("_") and not name.endswith("__")}
    return (private - own - {"_asdict", "_fields", "_make", "_replace"}) | (names & HIDDEN)


def sources(folder):
    return {path: path.read_text(encoding="utf-8") for path in (ROOT / folder).rglob("*.py")}


def defined(texts):
    nodes = [node for text in texts for node in ast.walk(ast.parse(text))]
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    assigned = {ast.unparse(node).rpartition(".")[2] for node in stored}
    return assigned | {getattr(node, "name", None) for node in nodes}


@pytest.mark.parametrize(
    ("folder", "package"),
    [("engines", "transcript"), ("transcript_admin", "transcript"), ("engines/builtin", "engines")],
)
def test_only_documented_names_are_used(folder, package):
    texts = sources(folder)
    own = defined(texts.values())
    found = {
        str(path.relative_to(ROOT)): names
        for path, text in texts.items()
        if (names := [*undocumented(text, package), *hidden_members(text, own)])
    }
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "from transcript.log.heads import Head",
        "from transcript.store import Store",
        "import transcript.db.schema",
        "from transcript import validation; validation.micros",
        "store.backend.read",
        "store._windows",
    ],
)
def test_the_check_notices(source):
    assert undocumented(source, "transcript") or hidden_members(source, set())
