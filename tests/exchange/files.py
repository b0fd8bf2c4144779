"""Writing small source files, and importing them."""

import json

from transcript.exchange import import_paths
from transcript.messages import text_of

HEADER = {"type": "session", "id": "s", "version": 3, "timestamp": "2025-01-02T03:04:05Z"}


def jsonl(path, records):
    """A string is written as it is."""
    lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def said(name, parent, role="user", **more):
    """A pi entry whose text is its id."""
    message = {"role": role, "content": name}
    return {"type": "message", "id": name, "parentId": parent, "message": message, **more}


def chain(*names, after=None):
    """Entries that follow each other. Ids that begin with "a" are the assistant's."""
    return [
        said(name, parent, "assistant" if name[0] == "a" else "user")
        for name, parent in zip(names, (after, *names), strict=False)
    ]


async def run(store, *paths, **options):
    return [result async for result in import_paths(store, paths, **options)]


async def load(store, path, key="chat"):
    [result] = await run(store, path, key=key)
    return result


async def window(store, key="chat"):
    return [text_of(entry.message) for entry in (await store.window(key)).entries]


async def log(store, key="chat", kinds="all"):
    return (await store.read(key, kinds=kinds, limit=100_000)).entries


def problem_lines(result):
    return sorted(problem["line"] for problem in result.problems)
