"""Writing small source files, and importing them."""

import json
from itertools import groupby

from engines import Host
from tests.support.providers import faults
from tests.support.stores import dump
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


async def sent(store, key="chat"):
    """What a model is sent when the conversation goes on, as one text."""
    async with Host(store, background=False) as host:
        messages = (await host.assemble(key, prompt="Go on.", dialect="openai-chat")).messages
    assert faults("openai-chat", messages) == []
    return json.dumps(messages)


async def title(store, key="chat"):
    return (await store.conversation(key)).metadata.get("title")


async def turns(store, key="chat"):
    """The texts of each turn, and whether it was aborted."""
    grouped = groupby(await log(store, key, "message"), lambda e: (e.advancement_key, e.aborted))
    return [([text_of(e.message) for e in some], aborted) for (_, aborted), some in grouped]


async def check_settled(store, *paths, **options):
    """The store is sound, and another import changes nothing."""
    assert (await store.verify()).problems == []
    before = await dump(store)
    assert {each.status for each in await run(store, *paths, **options)} <= {"imported", "skipped"}
    assert await dump(store) == before


def claude(name, parent, content=None, **more):
    """A record of Claude Code, named as in `chain`."""
    role = "assistant" if name[0] == "a" else "user"
    message = {"role": role, "content": content or name}
    record = {"type": role, "uuid": name, "parentUuid": parent, "sessionId": "s"}
    return record | {"message": message} | more
