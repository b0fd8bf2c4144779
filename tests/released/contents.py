"""What a store holds, as rows of JSON, read through the public API."""

import json
import time
from collections import defaultdict
from hashlib import sha256

from tests.support.stores import run_sql

JOB, FEED, NOTICE = "turn-counter", "feed:mirror", "demo"
CONSUMERS = (JOB, "engine:lossless", "engine:legacy")
QUERIES = (
    "pool",
    "pricing slower",
    '"connection pool"',
    "rotated tomorrow",
    "日本語",
    "0123456789",
)


async def count_turns(turn, lease):
    """The job: one value that is made from a turn, and one that adds up over all of them."""
    lease.state.put("turns", await lease.state.get("turns", 0) + 1)
    source = turn.entries[0].seq, turn.entries[-1].seq
    lease.state.put(f"length/{turn.advancement_key}", len(turn.entries), source=source)


def ids(entries):
    return [entry.id for entry in entries]


def with_entries(listing):
    """Not every release lists a conversation that has only a draft."""
    return [each for each in listing.items if each.entries]


async def check(store, recorded, sections=None):
    """The store holds what was recorded: by default, every section of it."""
    # A notice is listed for a day after its process ends, however long ago this was written.
    await run_sql(
        store, f"UPDATE transcript_notices SET lease_until = {time.time() - 60:.0f}000000"
    )
    found = await of(store)
    for section in sections or recorded.keys() - {"cursors", "listing cursors", "secrets"}:
        for now, then in zip(found[section], recorded[section], strict=True):
            # As text, since a message keeps the order of its keys. A result may gain fields.
            assert json.dumps({name: now[name] for name in then}) == json.dumps(then), section
    assert (await store.verify()).problems == []


async def of(store):
    found = defaultdict(list)
    for conversation in with_entries(await store.conversations()):
        key = conversation.session_key
        found["conversations"].append(conversation.to_json())
        for reader in (_log, _beside_the_log):
            async for section, row in reader(store, conversation.target):
                found[section].append({"session_key": key} | row)
    found["drafts"] = [each.to_json() for each in await store.drafts.list()]
    found["pruned"] = [each.to_json() for each in await store.pruned()]
    found["notices"] = [each.to_json() for each in await store.notices.list(NOTICE)]
    found["tokens"] = [each.to_json() for each in await store.tokens.list()]
    for query in QUERIES:
        hits = await store.search(query, everywhere=True, limit=100)
        places = sorted([hit.session_key, hit.entry.id] for hit in hits)
        found["searches"].append({"query": query, "hits": places})
    return dict(found)


async def _log(store, target):
    entries = (await store.read(target, kinds="all")).entries
    for entry in entries:
        yield "entries", entry.to_json()
        if entry.revision > 1:
            for revision in await store.revisions(target, entry.id):
                yield "revisions", {"id": entry.id} | revision.to_json()
    for key in dict.fromkeys(each.advancement_key for each in entries if each.kind == "message"):
        turn = await store.turn(target, key)
        yield "turns", {"key": key, "entries": ids(turn.entries), "metadata": turn.metadata}
        branches = [[each.advancement_key, each.live] for each in await store.branches(target, key)]
        if len(branches) > 1:
            yield "branches", {"key": key, "branches": branches}
    for session in await store.sessions(target):
        yield "sessions", session.to_json()
    window = await store.window(target)
    shown = {"entries": ids(window.entries), "pinned": ids(window.pinned)}
    yield "windows", shown | {"summary": window.summary, "last_key": window.last_key}


async def _beside_the_log(store, target):
    for call in await store.calls.list(target):
        sent = await store.calls.request(target, call.number)
        request = json.dumps([sent.system_prompt, sent.tools, sent.messages, sent.sources])
        yield "calls", call.to_json() | {"request": sha256(request.encode()).hexdigest()}
    for name in CONSUMERS:
        yield "consumers", (await store.consumers.get(target, name)).to_json()
        for value in await store.consumers.state(target, name).items():
            yield "state", {"owner": name} | value.to_json()
    yield "feeds", (await store.consumers.get(target, FEED)).to_json()
    if subagent := await store.subagents.get(target):
        yield "subagents", subagent.to_json()


async def cursors(store):
    """What readers would have saved: a cursor after each entry, in either direction."""
    rows = []
    for conversation in (await store.conversations()).items:
        key = conversation.session_key
        for newest_first in (False, True):
            cursor = None
            for _ in range(conversation.entries):
                page = await store.read(
                    key, cursor, limit=1, kinds="all", newest_first=newest_first
                )
                cursor = page.cursor
                rows.append([key, newest_first, page.entries[0].seq, cursor])
    return rows
