"""What a release's manual promised: the code of its pages, its examples, and its reference."""

import ast
import json
import re
from collections import defaultdict
from pathlib import Path

from tests.test_docs import RUNNABLE, blocks, tokens

FOLDER = Path(__file__).parent / "manuals"


def record(checkout, version):
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    promised = {
        "pages": {page.name: found for page in pages if (found := blocks(page, RUNNABLE))},
        "examples": {path.name: path.read_text() for path in sorted(checkout.glob("examples/*.*"))},
        "reference": reference(checkout),
    }
    sections = [
        f'"{name}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
        + "\n}"
        for name, rows in promised.items()
    ]
    (FOLDER / f"{version}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def reference(checkout):
    """Each public name with its parameters, each command with its options, and each setting."""
    folder, found = checkout / "docs/reference", {}
    for page in ("transcript.md", "engines.md"):
        found |= _names(folder / page)
    for page in ("commands.md", "config.md"):
        for section in re.split(r"(?m)^#+ ", (folder / page).read_text(encoding="utf-8"))[1:]:
            title = section.partition("\n")[0].strip("`")
            for cell in re.findall(r"(?m)^\| (`.*?) \|", section):
                found |= {f"{title} {word}": {} for word in re.findall(r"`([^ `]+)", cell)}
            if title.startswith("transcript"):
                found[title] = {}
    return found


def _names(page):
    modules, module, parsed = defaultdict(list), None, tokens(page)
    for n, token in enumerate(parsed):
        if token.type == "heading_open" and token.tag == "h2":
            module = parsed[n + 1].content.strip("`")
        elif token.info == "pyi":
            modules[module] += ast.parse(token.content).body
    nodes = [node for body in modules.values() for node in body]
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}

    def members(node):
        bases = filter(None, (classes.get(ast.unparse(base)) for base in node.bases))
        return [each for base in bases for each in members(base)] + node.body

    def described(owner, body):
        for node in body:
            match node:
                case ast.ClassDef(name):
                    yield f"{owner}.{name}", {}
                    yield from described(f"{owner}.{name}", members(node))
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                    yield f"{owner}.{name}", _parameters(node)
                case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                    yield f"{owner}.{name}", {}
                case ast.Expr(ast.Name(name)):
                    yield f"{owner}.{name}", {}

    return {name: each for owner, body in modules.items() for name, each in described(owner, body)}


def _parameters(function):
    """By name, its place (or None if it takes a keyword) and its default (or None)."""
    given = function.args
    places = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(places) - len(given.defaults)) + given.defaults
    each = [*zip(places, range(len(places)), defaults, strict=True)]
    each += [(a, None, d) for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    return {a.arg: [place, default and ast.unparse(default)] for a, place, default in each}
