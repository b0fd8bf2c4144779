"""Writes this folder, but for tuning.md, from the code: `python docs/reference/generate.py`.

Signatures are read from the source, since Python versions print annotations differently.
"""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any, get_args, get_origin

import click
from pydantic import BaseModel
from sqlalchemy.dialects.postgresql.base import PGDialect

import engines
import transcript
from engines.plugins.config import Config
from engines.plugins.folders import Manifest
from transcript import limits
from transcript.db import schema
from transcript_admin.cli import main

FOLDER = Path(__file__).parent
NOTICE = (
    "<!-- Change the code, then run `python docs/reference/generate.py`. -->\n<!-- fmt: off -->"
)
WIDTH = 100

Function = ast.FunctionDef | ast.AsyncFunctionDef

# Public names outside the packages' own `__all__`.
HELPERS = {
    "transcript.validation": [
        *("choice", "error_text", "key", "listed", "number", "prefix", "records", "seconds"),
        *("closed_prefix", "session_key"),
    ],
    "transcript.telemetry": ["span"],
    "transcript.limits": [name for name in vars(limits) if name.isupper()],
    "engines.context.recall": [
        *("Spot", "closed", "cursor_before", "expand", "floor", "heading", "part", "range_of"),
        *("page_of", "said"),
    ],
}
BUILT_IN = {
    "engines.builtin.lossless": ["Lossless"],
    "engines.builtin.retrieval": ["Retrieval", "Recall"],
    "engines.builtin.jobs": ["shrink"],
    "engines.adapters.blocking": ["Blocking"],
    "engines.adapters.claude_agent_sdk": ["TranscriptSessionStore"],
    "engines.adapters.langchain": ["Transcripts"],
    "engines.adapters.openai_agents": ["TranscriptSession"],
    "engines.adapters.pydantic_ai": ["Transcripts"],
}

# Other classes come from the store or the host, so their constructors are left out.
MADE_BY_USERS = {"Host", "Worker", "ScriptedModel", *chain(*BUILT_IN.values())}

# What one part of the store needs of another. Nothing outside it may use these.
INTERNAL = {
    "Store.backend",
    "Store.gate",
    "CommitResult.committed",
    "Lease.rewrites",
    "State.changes",
    "State.step",
}

STORE = ["transcript", "transcript.messages", "transcript.exchange"]
STORE += ["transcript.validation", "transcript.limits", "transcript.telemetry"]
ENGINES = ["engines", "engines.context", "engines.context.recall", "engines.testing", *BUILT_IN]

TABLES = {
    "conversations": "One row for each conversation: its head, which every writer locks.",
    "entries": "The log.",
    "turns": "Each committed key, and the entries that it covers.",
    "revisions": "What rewritten entries held before.",
    "drafts": "The turn under way, at most one for each conversation, and its lease.",
    "draft_messages": "A draft's input and steps.",
    "partials": "The text that a draft's model call has emitted so far, in pieces.",
    "queue": "Turns that wait to begin, and steering messages. A stored one keeps only its key.",
    "consumers": "Each consumer's position and lease in a conversation.",
    "subscriptions": "Which consumers are to follow the conversations under which prefix.",
    "state": "What engines, jobs and hosts have derived.",
    "calls": "Each model call. Its request names ranges of entries, and texts by their digest.",
    "texts": "What calls sent that is not in the log, once each.",
    "subagents": "A child conversation's link to its parent.",
    "notices": "What running processes tell operators, such as a quarantine.",
    "removals": "Conversations that are being purged, and the record of pruned ones.",
    "deletions": "A hash for each keyed deletion, so that its retry deletes nothing more.",
    "tokens": "The hashes of the HTTP service's tokens, and what each may reach.",
    "documents": "What the search index knows of each message: hashes of its terms.",
    "keys": "The ids of the encryption keys that rows may need, and of those retired.",
    "totals": "The sums of a conversation's documents, for ranking.",
}


def pages() -> dict[Path, str]:
    written = {
        "transcript.md": api(*STORE),
        "engines.md": api(*ENGINES),
        "commands.md": commands(),
        "config.md": config(),
        "schema.md": tables(),
    }
    return {FOLDER / name: "\n\n".join([NOTICE, *parts]) + "\n" for name, parts in written.items()}


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(_cell(each) for each in line)} |" for line in lines)


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


# The API


def public(module: str) -> list[str]:
    return (HELPERS | BUILT_IN).get(module) or importlib.import_module(module).__all__


def api(*modules: str) -> Iterator[str]:
    yield f"# API: `{modules[0]}`"
    yield (
        "Only what this page lists is public. Results also have `to_json()`, and the engine\n"
        "contract's models `to_wire()`. A `Place` is a session key or a `SessionTarget`."
    )
    for name in modules:
        module = importlib.import_module(name)
        names = public(name)
        yield f"## `{name}`"
        if len(names) > 8:
            yield textwrap.fill(", ".join(f"[`{each}`](#{each.lower()})" for each in names), WIDTH)
        for each in names:
            yield f"### `{each}`"
            yield from _described(module, each)


def _described(module: ModuleType, name: str) -> Iterator[str]:
    value = getattr(module, name)
    if not _is_ours(value):
        yield _code(_assignment(module, name))
    elif inspect.isfunction(value):
        yield _code(_function(_node(value), ""))
    else:
        yield _code(_class(value))
        for attribute, part in _parts(value):
            yield f"#### `{name}.{attribute}`"
            yield _code(_class(part))


def _parts(cls: type) -> Iterator[tuple[str, type]]:
    """The classes that users reach only through an attribute, such as `Store.drafts`."""
    for name, made in re.findall(r"self\.([a-z]\w*) = ([A-Z]\w*)\(", _text(cls)):
        part = getattr(inspect.getmodule(cls), made)
        if _is_ours(part) and not _is_exported(part) and f"{cls.__name__}.{name}" not in INTERNAL:
            yield name, part


def _class(cls: type) -> str:
    """With whatever it inherits from classes that have no section of their own."""
    base = next(filter(_is_exported, cls.__mro__[1:]), None)
    members: dict[str, str] = {}
    for each in reversed(cls.__mro__):
        if _is_ours(each) and not (base and issubclass(base, each)):
            members |= dict(_members(each))
    shown = [text for name, text in members.items() if _is_public(cls, name)]
    fields = "\n".join(text for text in shown if "def " not in text)
    body = [_docstring(_node(cls), "    "), fields, *(text for text in shown if "def " in text)]
    head = f"class {cls.__name__}({base.__name__})" if base else f"class {cls.__name__}"
    return f"{head}:\n" + ("\n\n".join(filter(None, body)) or "    ...")


def _is_public(cls: type, member: str) -> bool:
    if member == "__init__":
        return cls.__name__ in MADE_BY_USERS
    overrides = cls.__name__ in MADE_BY_USERS and hasattr(cls.__base__, member)
    hidden = overrides or member in ("to_json", "to_wire") or f"{cls.__name__}.{member}" in INTERNAL
    return member == "__call__" or not (hidden or member.startswith("_"))


def _members(cls: type) -> Iterator[tuple[str, str]]:
    lines = _text(cls).splitlines()
    for node in _node(cls).body:
        if isinstance(node, ast.AnnAssign):
            yield _source(node.target), f"    {_source(node)}{_comment(lines, node, '  # ')}"
        elif isinstance(node, Function):
            yield from _attributes(node) if node.name == "__init__" else ()
            yield node.name, _function(node, "    ")


def _attributes(constructor: Function) -> Iterator[tuple[str, str]]:
    """What it sets, each with its annotation or that of the parameter of the same name."""
    parameters = [node for node in ast.walk(constructor) if isinstance(node, ast.arg)]
    types = {each.arg: each.annotation for each in parameters}
    for node in ast.walk(constructor):
        if isinstance(node, ast.AnnAssign):
            types[_source(node.target).removeprefix("self.")] = node.annotation
    for node in ast.walk(constructor):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and (found := re.fullmatch(r"self\.(\w+)", _source(node))):
            kind = types.get(found[1])
            yield found[1], f"    {found[1]}{f': {_source(kind)}' if kind else ''}"


def _function(node: Function, indent: str) -> str:
    marks = [_source(each) for each in node.decorator_list]
    marks = [f"{indent}@{each}\n" for each in marks if re.search("property|(class|static)m", each)]
    start = f"{indent}{'async ' * isinstance(node, ast.AsyncFunctionDef)}def {node.name}("
    end = f") -> {_source(node.returns)}:" if node.returns else "):"
    parameters = _parameters(node.args)
    head = start + ", ".join(parameters) + end
    if len(head) > WIDTH:
        head = "\n".join([start, *(f"{indent}    {each}," for each in parameters), indent + end])
    docstring = _docstring(node, indent + "    ")
    return "".join(marks) + (f"{head}\n{docstring}" if docstring else f"{head} ...")


def _parameters(args: ast.arguments) -> list[str]:
    def written(arg: ast.arg, default: ast.expr | None) -> str:
        return _source(arg) + (f" = {_source(default)}" if default else "")

    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    found = list(map(written, positional, defaults))
    if args.vararg or args.kwonlyargs:
        found.append("*" + (_source(args.vararg) if args.vararg else ""))
    found += map(written, args.kwonlyargs, args.kw_defaults)
    return found + ([f"**{_source(args.kwarg)}"] if args.kwarg else [])


def _assignment(module: ModuleType, name: str) -> str:
    """A constant's or an alias's own line, in whichever module it is imported from."""
    source = inspect.getsource(module)
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and name in [each.name for each in node.names]:
            return _assignment(importlib.import_module(str(node.module)), name)
        if isinstance(node, ast.Assign | ast.AnnAssign) and re.match(rf"{name}\b", _source(node)):
            return "\n".join(source.splitlines()[node.lineno - 1 : node.end_lineno])
    raise LookupError(f"{module.__name__} does not define {name}")


def _source(node: ast.AST) -> str:
    return ast.unparse(node).replace("'", '"')


def _is_exported(cls: type) -> bool:
    return any(getattr(package, cls.__name__, None) is cls for package in (transcript, engines))


def _is_ours(value: Any) -> bool:
    defined = inspect.isclass(value) or inspect.isfunction(value)
    return defined and value.__module__.partition(".")[0] in ("transcript", "engines")


@cache
def _text(value: Any) -> str:
    return inspect.getsource(value)


def _node(value: Any) -> Any:
    return ast.parse(_text(value)).body[0]


def _docstring(node: Function | ast.ClassDef, indent: str) -> str:
    text = ast.get_docstring(node) or ""
    closed = f'"""{text}\n"""' if "\n" in text else f'"""{text}"""'
    return textwrap.indent(closed, indent) if text else ""


def _comment(lines: Sequence[str], node: ast.stmt | ast.expr, before: str = "") -> str:
    comment = lines[node.lineno - 1].partition("  # ")[2]
    return before + comment if comment and not comment.startswith(("type:", "noqa")) else ""


def _code(text: str) -> str:
    return f"```pyi\n{text}\n```"


# The commands


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "[The command line](../command-line.md) has what they share, and the exit codes."
    yield table(
        ["Command", "Does"],
        [(f"[`{name}`](#transcript-{name})", _summary(each)) for name, each in _under_group(main)],
    )
    yield from _command("transcript", main, shared=())


def _under_group(command: click.Command) -> list[tuple[str, click.Command]]:
    return list(command.commands.items()) if isinstance(command, click.Group) else []


def _summary(command: click.Command) -> str:
    return inspect.cleandoc(command.help or "").partition("\n\n")[0]


def _command(path: str, command: click.Command, shared: Sequence[str | None]) -> Iterator[str]:
    yield f"## `{path}`"
    yield inspect.cleandoc(command.help or "")
    options = [each for each in command.params if isinstance(each, click.Option)]
    if arguments := [_argument(each) for each in command.params if each not in options]:
        yield f"Usage: `{path} {' '.join(arguments)}`"
    if rows := [_option(each) for each in options if each.name not in shared]:
        yield table(["Option", "Default", "Meaning"], rows)
    for name, each in _under_group(command):
        yield from _command(f"{path} {name}", each, [option.name for option in main.params])


def _argument(argument: click.Parameter) -> str:
    name = argument.human_readable_name + "..." * (argument.nargs == -1)
    return name if argument.required else f"[{name}]"


def _option(option: click.Option) -> tuple[str, str, str]:
    choices = "|".join(getattr(option.type, "choices", ()))
    value = (
        "" if option.is_flag else option.metavar or choices or option.type.name.split()[0].upper()
    )
    told = "Default" in (option.help or "")  # as one is that depends on the machine
    plain = type(option.default) in (str, int, float) and option.default != "" and not told
    written = f"{', '.join(option.opts + option.secondary_opts)} {value}".strip()
    return f"`{written}`", f"`{option.default}`" if plain else "", option.help or ""


# The configuration


def config() -> Iterator[str]:
    heads = ["Key", "Default", "Meaning"]
    yield "# Configuration"
    yield "[Plugins](../plugins.md#configuration) says where the file is found, with an example."
    yield "## `config.toml`"
    yield table(heads, _keys(Config))
    yield "## `plugin.toml`"
    yield table(heads, _keys(Manifest))
    yield "## Environment"
    yield table(
        ["Variable", "Meaning"],
        [
            ("`TRANSCRIPT_DB`", "The store of commands that are given no `--db`."),
            ("`TRANSCRIPT_CONFIG`", "The configuration file of hosts and commands."),
            ("`TRANSCRIPT_REDACT`", "The `module:function` that redacts, if none is passed."),
            ("`XDG_CONFIG_HOME`", "Holds `transcript/config.toml`, in place of `~/.config`."),
        ],
    )


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for name, field in model.model_fields.items():
        key, kind = prefix + (field.alias or name), field.annotation
        if get_origin(kind) is dict and _is_ours(get_args(kind)[1]):
            key, kind = f"{key}.ID", get_args(kind)[1]
        if inspect.isclass(kind) and issubclass(kind, BaseModel):
            yield from _keys(kind, f"{key}.")
        else:
            default = f"`{field.default}`".lower() if isinstance(field.default, bool) else ""
            yield (
                f"`{key}`",
                "required" if field.is_required() else default,
                field.description or "",
            )


# The schema


def tables() -> Iterator[str]:
    yield f"# Schema, revision {schema.REVISIONS[-1]}"
    yield inspect.cleandoc(schema.__doc__ or "")
    yield (
        "Types are PostgreSQL's. On SQLite, `transcript_search` is an FTS5 table.\n"
        f"`{schema.VERSION_TABLE}` holds the revision. Write only through this package."
    )
    notes, dialect = _column_notes(), PGDialect()  # type: ignore[no-untyped-call]
    for name, each in schema.metadata.tables.items():
        yield f"## `{name}`"
        yield TABLES[name.removeprefix("transcript_")]
        rows = []
        for column in each.columns:
            mark = ", key" if column.primary_key else ", or null" * bool(column.nullable)
            kind = column.type.compile(dialect).split()[0].lower()
            rows.append((f"`{column.name}`", kind + mark, notes.get((name, column.name), "")))
        yield table(["Column", "Type", "Note"], rows)
        if indexes := sorted(map(_index, each.indexes)):
            yield table(["Index", "Columns", "Where"], indexes)


def _index(index: Any) -> tuple[str, str, str]:
    where = index.dialect_options["postgresql"]["where"]
    columns = ", ".join(column.name for column in index.columns) + " (unique)" * index.unique
    condition = "" if where is None else f"`{str(where).replace(f'{index.table.name}.', '')}`"
    return f"`{index.name}`", columns, condition


def _column_notes() -> dict[tuple[str, str], str]:
    """The comment beside each column's declaration."""
    source = inspect.getsource(schema)
    lines = source.splitlines()
    return {
        (ast.literal_eval(node.args[0]), ast.literal_eval(column.args[0])): _comment(lines, column)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and _source(node.func) == "Table"
        for column in node.args
        if isinstance(column, ast.Call)
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
