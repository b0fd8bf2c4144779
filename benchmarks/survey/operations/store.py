"""The store and its parts."""

# ruff: noqa: E501

import io
from contextlib import aclosing
from datetime import timedelta
from functools import partial
from typing import Any

from benchmarks.survey import floors as f
from benchmarks.survey.inputs import KEY, NEEDLE, PREFIX
from benchmarks.survey.operations.common import (
    ALL,
    BULK,
    BULKY,
    CONTENT,
    HISTORY,
    committed,
    drain,
    staged,
)
from benchmarks.survey.site import Operation as Op
from benchmarks.survey.site import Site, Stage, fresh
from benchmarks.workload import BUDGET, WINDOW, record_call
from transcript import CallOutcome, Replacement, Store
from transcript.exchange import export, import_paths, session_keys

Whole = partial(Op, whole=True)
_YEAR = timedelta(days=365)


async def _open(s: Site) -> None:
    await (await Store.open(s.location)).close()


async def _pages(s: Site) -> None:
    page = await s.store.read(KEY)
    while page.has_more:
        page = await s.store.read(KEY, page.cursor)


async def _follow(s: Site) -> None:
    pages: Any = s.store.follow(KEY, s.store.cursor_at(KEY, s.entry.id))
    async with aclosing(pages):
        await anext(pages)


async def newest_call(s: Site) -> Any:
    return (await s.store.calls.list(KEY, limit=1))[0]


async def _window(s: Site) -> Any:
    return await s.store.window(KEY, last=WINDOW)


async def _record(s: Site) -> None:
    await record_call(s.store, KEY, last=WINDOW, ending=CallOutcome())


async def _admit(s: Site, key: str | None = None) -> Any:
    return await s.store.drafts.admit(key or s.sink(), s.turn[:1], advancement_key=fresh())


async def _steps(s: Site) -> None:
    attempt = await _admit(s)
    for message in s.turn[1:]:
        await attempt.add([message])
    await attempt.commit()


async def drafted(s: Site) -> str:
    """The key of a conversation with an idle draft."""
    attempt = await _admit(s, key := fresh())
    await attempt.add(s.turn[1:])
    await attempt.release()
    return key


async def _resumed(s: Site) -> Any:
    return await s.store.drafts.resume(await drafted(s))


async def _keep_alive(s: Site) -> None:
    await s.ready.check()
    await s.ready.renew()
    await s.ready.release()


async def rewrite(s: Site) -> None:
    change = Replacement(entry_id=s.entry.id, message=s.edited())
    await s.store.rewrite_transcript_entries(KEY, [change])


async def _pin(s: Site) -> None:
    await s.store.pin(KEY, s.entry.id)
    await s.store.pin(KEY, s.entry.id, pinned=False)


async def _nothing(*_: object) -> None:
    pass


async def _use_state(lease: Any) -> None:
    lease.state.put("count", await lease.state.get("count", 0) + 1)
    lease.state.delete("other")
    await lease.state.items()
    await lease.state.save()


async def _notices(s: Site) -> None:
    await s.store.notices.post("survey", "one", {}, live_for=1)
    await s.store.notices.renew("survey", "one", live_for=1)
    await s.store.notices.list("survey")


async def _subagent(s: Site) -> None:
    await s.store.subagents.spawn(KEY, child := fresh(), mode="isolated", ttl=None)
    await s.store.subagents.end(child, "completed")
    await s.store.subagents.claim_due("legacy")
    await s.store.subagents.acknowledge(child, "legacy")


async def _subscribe(s: Site) -> None:
    await s.store.work.subscribe("job:survey", prefix=KEY)
    await s.store.work.forget("job:survey")


async def _export_group(s: Site) -> None:
    await export(s.store, await session_keys(s.store, PREFIX), io.BytesIO())


async def _exported(s: Site, key: str = KEY) -> Any:
    with (path := s.new_file(".jsonl")).open("wb") as file:
        await export(s.store, [key], file)
    return path


async def forked(s: Site) -> str:
    return (await s.store.fork(KEY, f"{fresh()}/")).session_key


async def secret(s: Site) -> str:
    text = fresh()
    await s.store.commit_turn(KEY, [{"role": "user", "content": text}], advancement_key=fresh())
    return text


async def _unindexed(s: Site) -> None:
    await s.store.index.drop(KEY)


async def _to_prune(s: Site) -> None:
    await committed(s, "stale/one")


async def _fork_and_delete(s: Site) -> None:
    await s.store.delete(await forked(s))


async def _moved_out(s: Site) -> Any:
    path = await _exported(s, key := await forked(s))
    await s.store.delete(key)
    return path


# fmt: off
TABLE = [
    Op("store.open + store.close", HISTORY, f.CONNECT, _open),
    Op("store.read (newest 100)", ALL, f.newest(100), lambda s: s.store.read(KEY, limit=100, newest_first=True)),
    Op("store.read (notes)", "long", f.ROW, lambda s: s.store.read(KEY, kinds="note")),
    Whole("store.read (every page)", BULK, f.EVERYTHING, _pages),
    Op("store.follow", HISTORY, f.newest(4), _follow),
    Op("store.window (last 400)", ALL, f.PEER_WINDOW, _window),
    Op("store.window (by tokens)", ALL, f.COUNTED, lambda s: s.store.window(KEY, token_budget=BUDGET)),
    Op("store.window (before a turn)", "long", f.newest(WINDOW), lambda s: s.store.window(KEY, before_key=s.turn_key)),
    Whole("store.window (whole)", "plain", f.EVERYTHING, lambda s: s.store.window(KEY)),
    Op("store.entry", "long images result", f.MESSAGE, lambda s: s.store.entry(KEY, s.entry.id)),
    Op("store.revisions", "long result", f.MESSAGE, lambda s: s.store.revisions(KEY, s.entry.id)),
    Op("store.turn", "long steps", f.newest(4), lambda s: s.store.turn(KEY, s.turn_key)),
    Op("store.session", "long", f.ROW, lambda s: s.store.session(KEY)),
    Whole("store.sessions", "long", f.EVENTS, lambda s: s.store.sessions(KEY)),
    Op("store.seq_at", "long", f.ROW, lambda s: s.store.seq_at(KEY, s.entry.created_at)),
    Op("store.conversation", HISTORY, f.ROW, lambda s: s.store.conversation(KEY)),
    Op("store.conversations", "many", f.LISTING, lambda s: s.store.conversations()),
    Op("store.conversations (narrow prefix)", "many", f.ROW, lambda s: s.store.conversations(prefix=KEY)),
    Op("store.conversations (1% prefix)", "many", f.LISTING, lambda s: s.store.conversations(prefix=PREFIX, limit=10)),
    Op("store.conversations (wide prefix)", "many", f.LISTING, lambda s: s.store.conversations(prefix="user-")),
    Op("store.conversations (until)", "many", f.ROW, lambda s: s.store.conversations(until=s.entry.created_at - _YEAR)),
    Op("store.forks", "many", f.ROW, lambda s: s.store.forks(KEY)),
    Op("store.pruned", "many", f.ROW, lambda s: s.store.pruned()),
    Op("store.search (rare word)", f"{HISTORY} plain", f.newest(1), lambda s: s.store.search(NEEDLE, conversation=KEY)),
    Op("store.search (rare word, everywhere)", HISTORY, f.newest(1), lambda s: s.store.search(NEEDLE, everywhere=True)),
    Op("store.search (rare word, prefix)", "many", f.newest(1), lambda s: s.store.search(NEEDLE, prefix="user-")),
    Op("store.search (common words)", ALL, f.newest(20), lambda s: s.store.search(s.input.query, conversation=KEY)),
    Op("store.search (common words, everywhere)", "many", f.newest(20), lambda s: s.store.search(s.input.query, everywhere=True)),
    Op("store.search.scores", "long chinese", f.newest(20), lambda s: s.store.search.scores(s.input.query, conversation=KEY)),
    Op("store.search.entries", "long", f.MESSAGE, lambda s: s.store.search.entries([(KEY, s.entry.seq)])),
    Op("store.drafts.list", "many", f.ROW, lambda s: s.store.drafts.list()),
    Op("store.calls.list", "long", f.ROW, lambda s: s.store.calls.list(KEY, limit=1)),
    Op("store.calls.number_at", "long", f.ROW, lambda s: s.store.calls.number_at(KEY, s.entry.created_at)),
    Op("store.calls.request", "long chinese images steps", f.newest(WINDOW), lambda s: s.store.calls.request(KEY, s.ready.number), newest_call),
    Op("store.calls.reply", "long steps", f.MESSAGE, lambda s: s.store.calls.reply(KEY, s.ready.number), newest_call),
    Op("store.calls.usage", "long", f.ROW, lambda s: s.store.calls.usage(since=s.ready.started_at), newest_call),
    Op("store.consumers.get", HISTORY, f.ROW, lambda s: s.store.consumers.get(KEY, "index")),
    Op("store.consumers.failing", "many", f.ROW, lambda s: s.store.consumers.failing()),
    Op("store.work.due", "many", f.ROW, lambda s: s.store.work.due(["index"])),
    Op("store.work.list", "many", f.ROW, lambda s: s.store.work.list()),
    Op("store.subagents.get", "many", f.ROW, lambda s: s.store.subagents.get(KEY)),
    Op("store.subagents.children", "many", f.ROW, lambda s: s.store.subagents.children(KEY)),
    Op("store.index (nothing due)", HISTORY, f.ROW, lambda s: s.store.index()),
    Op("store.index.claim (nothing due)", "many", f.ROW, lambda s: s.store.index.claim(waited=0, lease=1)),
    Op("store.prune (dry run, by age)", "many", f.ROW, lambda s: s.store.prune(older_than=_YEAR, dry_run=True)),
    Whole("store.prune (dry run, by size)", HISTORY, f.SCAN, lambda s: s.store.prune(max_bytes=10**12, dry_run=True)),
    Whole("store.erase (dry run)", f"{HISTORY} {BULK}", f.SCAN, lambda s: s.store.erase(text=NEEDLE, everywhere=True, dry_run=True)),
    Whole("store.index.check", "plain", f.FULL_TEXT, lambda s: s.store.index.check(KEY)),
    Whole("store.verify", BULK, f.FULL_TEXT, lambda s: s.store.verify(KEY)),
    Whole("store.verify (1% prefix)", "many", f.GROUP, lambda s: s.store.verify(prefix=PREFIX)),
    Whole("store.backup", "plain", f.COPY, lambda s: s.store.backup(s.new_file())),
    Whole("exchange.export", f"{BULK} samples", f.EVERYTHING, _exported),
    Whole("exchange.session_keys + exchange.export (1% prefix)", "many", f.GROUP, _export_group),
    *staged(
        Stage.ADDS,
        Op("store.commit_turn", ALL, f.PEER_COMMIT, committed),
        Op("store.commit_turn (duplicate)", "long result steps", f.PEER_COMMIT, lambda s: s.store.commit_turn(KEY, s.turn, advancement_key=s.turn_key)),
        Op("store.add_note", HISTORY, f.SYNC, lambda s: s.store.add_note(KEY, {}, advancement_key=fresh())),
        Op("store.update_metadata", HISTORY, f.SYNC, lambda s: s.store.update_metadata(KEY, {"title": fresh()})),
        Op("store.drafts.admit + attempt.add + attempt.commit", f"{HISTORY} {BULKY}", f.SYNC_STEPS, _steps),
        Op("store.drafts.get", "result steps", f.newest(1000), lambda s: s.store.drafts.get(s.ready), drafted),
        Op("store.drafts.resume", "many result steps", f.SYNC_TURN, lambda s: s.store.drafts.resume(s.ready), drafted),
        Op("attempt.check + attempt.renew + attempt.release", "many", f.SYNC, _keep_alive, _resumed),
        Op("attempt.abort", "many steps", f.SYNC_TURN, lambda s: s.ready.abort(), _resumed),
        Op("attempt.discard", "many steps", f.SYNC, lambda s: s.ready.discard(), _resumed),
        Op("attempt.start_call + attempt.end_call", "long images steps", f.SYNC_STEPS, _record),
        Op("store.rewrite_transcript_entries", f"long {BULKY}", f.SYNC_TURN, rewrite),
        Op("store.restore", "long result", f.SYNC_TURN, lambda s: s.store.restore(KEY, s.entry.id), rewrite),
        Op("store.pin", "long", f.SYNC, _pin),
        Whole("store.consumers.catch_up (from the start)", "plain steps", f.EVERYTHING, lambda s: s.store.consumers.catch_up(KEY, fresh(), _nothing)),
        Op("store.consumers.run + state.get + state.put + state.delete + state.items + state.save", HISTORY, f.SYNC, lambda s: s.store.consumers.run(KEY, "survey", _use_state), committed),
        Op("store.consumers.retry", "many", f.SYNC, lambda s: s.store.consumers.retry(KEY, "index")),
        Op("store.work.subscribe + store.work.forget", "many", f.SYNC, _subscribe),
        Op("store.notices.post + store.notices.renew + store.notices.list", "many", f.SYNC, _notices),
        Op("store.subagents.spawn + store.subagents.end + store.subagents.claim_due + store.subagents.acknowledge", HISTORY, f.SYNC, _subagent),
        Op("store.index (one turn)", HISTORY, f.SYNC_TURN, lambda s: s.store.index([KEY]), committed),
        Whole("store.index (from the start)", f"plain {CONTENT}", f.FULL_TEXT, lambda s: s.store.index([KEY]), _unindexed),
    ),
    *staged(
        Stage.HIDES,
        Op("store.commit_turn (replacing)", "long", f.PEER_COMMIT, lambda s: s.store.commit_turn(KEY, s.turn, advancement_key=fresh(), replaces=s.ready.entries[0].advancement_key), committed),
        Op("store.retract", "long", f.SYNC, lambda s: s.store.retract(KEY, from_entry_id=s.ready.entries[0].id), committed),
        Op("store.pop", HISTORY, f.PEER_POP, lambda s: s.store.pop(KEY)),
        Op("store.create_successor", "long plain", f.SYNC, lambda s: s.store.create_successor(s.ready.target, summary="So far."), committed),
    ),
    *staged(
        Stage.REMOVES,
        Op("store.reset", HISTORY, f.PEER_CLEAR, lambda s: s.store.reset(KEY), committed),
        Whole("store.index.drop", "plain", f.COPY, _unindexed, lambda s: s.store.index([KEY])),
        Whole("store.rebuild", "chinese", f.FULL_TEXT, lambda s: s.store.rebuild(KEY)),
        Whole("store.index.repair", "chinese", f.FULL_TEXT, lambda s: s.store.index.repair()),
        Whole("store.erase", "many plain result", f.COPY, lambda s: s.store.erase(text=s.ready, conversation=KEY), secret),
        Whole("store.vacuum", "plain", f.COPY, lambda s: s.store.vacuum()),
        Op("store.prune", "many", f.SYNC, lambda s: s.store.prune(max_bytes=1, prefix="stale/"), _to_prune),
        Whole("store.fork", "long plain", f.COPY, forked),
        Op("store.fork + store.delete (a short one)", "many", f.COPY, _fork_and_delete),
        Whole("store.delete", "plain", f.COPY, lambda s: s.store.delete(s.ready), forked),
        Whole("exchange.import_paths", f"plain {CONTENT}", f.IMPORT, lambda s: drain(import_paths(s.store, [s.source], key=fresh()))),
        Whole("exchange.import_paths (an export)", "plain", f.IMPORT, lambda s: drain(import_paths(s.store, [s.ready])), _moved_out),
    ),
]
# fmt: on
