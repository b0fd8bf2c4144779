"""Comparing a store with what its users were told. Each check yields what is wrong."""

import asyncio
import math
from bisect import bisect
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import groupby, islice

from engines import Worker
from tests.faults import script
from tests.faults.history import digest, sights
from tests.faults.script import ENGINE, JOB
from tests.support.children import PATIENCE
from transcript import StaleCursor, Store, seq_of

_MOST = 3  # violations shown for one check of one conversation


async def violations(location, history, chats):
    """What is wrong, by the name of its check. Nothing else may be writing to the store."""
    found = defaultdict(list)
    async with Store.open(location) as store:
        found["verify"] += map(str, (await store.verify()).problems)
        if not found["verify"]:  # on a damaged log, they might never finish
            with suppress(TimeoutError):
                await asyncio.wait_for(_finish_due_work(store, chats), PATIENCE)
        for chat in chats:
            await apply(await Log.read(store, chat, history), _CHECKS, found)
        for _, child in history.records["deletion"]:
            if await store.conversation(child):
                found["maintenance"].append(f"{child} was deleted, and is there")
    found["verify"] += [text for _, text in history.records["problem"][:_MOST]]
    found["errors"] += [f"{name}: {text}" for name, text in history.records["error"][:_MOST]]
    if not history.acknowledged:
        found["progress"].append("no turn was acknowledged")
    return {name: wrong for name, wrong in found.items() if wrong}


async def apply(log, checks, found):
    for check in checks:
        wrong = [f"{log.chat}: {text}" async for text in check(log)]
        found.setdefault(check.__name__, []).extend(wrong[:_MOST])


async def _finish_due_work(store, chats):
    """As any new worker would, once the leases of the dead have run out."""

    async def behind():
        names = [(chat, name) for chat in chats for name in (JOB, ENGINE)]
        return [each for name in names if (each := await store.consumers.get(*name)).lag]

    async with Worker(store, script.Ledger, jobs=[script.tally], prefix=script.PREFIX) as worker:
        while any(not each.parked for each in await behind()):
            await worker.run_once()
            await asyncio.sleep(0.05)


async def _entries(store, chat, cursor=None):
    entries, more = [], True
    while more:
        page = await store.read(chat, cursor, kinds="all")
        entries, cursor, more = entries + page.entries, page.cursor, page.has_more
    return entries


def _within(ranges):
    return {seq for first, last in ranges for seq in range(first, last + 1)}


class Log:
    """One conversation as it ended, and what was told of it."""

    @classmethod
    async def read(cls, store, chat, history):
        log = cls()
        log.store, log.chat, log.history = store, chat, history
        log.entries = await _entries(store, chat)
        log.messages = [entry for entry in log.entries if entry.kind == "message"]
        log.turns = [
            (key, list(run)) for key, run in groupby(log.messages, lambda e: e.advancement_key)
        ]
        log.aborted = {key for key, entries in log.turns if all(e.aborted for e in entries)}
        log.draft = await store.drafts.get(chat)
        log.digests = {(e.id, e.revision): digest(e.message) for e in log.entries}
        for entry in log.messages:
            for old in await store.revisions(chat, entry.id) if entry.revision > 1 else ():
                log.digests[entry.id, old.revision] = digest(old.message)
        log.sessions = await store.sessions(chat)
        return log

    def moments(self):
        """Each entry, with the visible messages and the live session as it left them."""
        visible, in_force = [], self.sessions[:1]
        begun = {seq_of(session.session_id): session for session in self.sessions}
        for entry in self.entries:
            what = entry.message
            if entry.kind == "message":
                visible.append(entry)
            elif entry.seq in begun:
                in_force.append(begun[entry.seq])
            elif entry.kind == "retraction":
                visible = [each for each in visible if each.seq < what["from_seq"]]
                in_force = [
                    each
                    for each in in_force
                    if each.reason != "compaction" or each.first_kept_seq <= what["from_seq"]
                ]
            elif entry.kind == "switch":
                seqs = {each.seq for each in visible} - _within(what["hidden"])
                seqs |= _within(what["revived"])
                visible = [each for each in self.messages if each.seq in seqs]
                seqs = {seq_of(each.session_id) for each in in_force} - {*what["hidden_summaries"]}
                in_force = [begun[seq] for seq in sorted({*seqs, *what["revived_summaries"]})]
            yield entry, visible, in_force[-1]

    def told(self, kind):
        return [
            (name, *facts) for name, chat, *facts in self.history.records[kind] if chat == self.chat
        ]

    def bears_out(self, seen):
        return all(self.digests.get((id, revision)) == text for id, revision, text in seen)


async def acknowledged(log):
    """Every acknowledged turn is there."""
    stored = dict(log.turns)
    for name, key, *_ in log.told("turn"):
        if key not in stored:
            yield f"turn {key} was acknowledged to {name}, and is not in the log"


async def once(log):
    questions = [e for e in log.messages if e.role == "user" and not script.is_steering(e.message)]
    opened = Counter(entry.advancement_key for entry in questions)
    won = Counter(key for _, key, status, _ in log.told("turn") if status == "committed")
    for key in opened | won:
        if opened[key] > 1 or won[key] > 1:
            yield f"turn {key} is there {opened[key]} times, and {won[key]} were told `committed`"


async def receipts(log):
    """Each receipt, a retry's too, showed the turn that the log holds."""
    stored = dict(log.turns)
    for name, key, _, seen in log.told("turn"):
        ids = [entry.id for entry in stored.get(key, ())]
        if ids and (ids != [id for id, *_ in seen] or not log.bears_out(seen)):
            yield f"{name} was shown turn {key} as {seen}, and the log has {sights(stored[key])}"


async def answers(log):
    """Over HTTP, every try of a request was given the same answer."""
    first = {}
    for name, request, answer in log.told("answer"):
        if first.setdefault(request, answer) != answer:
            yield f"{name} was given two answers to {request}"


async def whole(log):
    """No turn is partial or interleaved. One marked aborted may stop early, and steering adds."""
    if [entry.seq for entry in log.entries] != list(range(1, len(log.entries) + 1)):
        yield "the log has a gap"
    for key, entries in log.turns:
        labels = [script.label_of(each)[:2] for each in script.own(e.message for e in entries)]
        most = script.length_of(key) + len(entries) - len(labels)
        length = min(max(len(labels), 1 if key in log.aborted else script.length_of(key)), most)
        unbroken = entries[-1].seq - entries[0].seq == len(entries) - 1
        if labels != [(key, position) for position in range(length)] or not unbroken:
            yield f"turn {key} holds {labels}, from entry {entries[0].seq} to {entries[-1].seq}"


async def order(log):
    """A turn that began after another was acknowledged comes after it."""
    newest = {}
    for key, _ in log.turns:
        lane, number = script.place_of(key)
        if number < newest.get(lane, 0):
            yield f"turn {key} follows turn {script.key_of(lane, newest[lane])}"
        newest[lane] = number


async def steps(log):
    """An acknowledged step is in its turn or its draft, unless `commit_turn` took the key."""
    held = {
        key: [log.digests[entry.id, 1] for entry in entries]
        for key, entries in log.turns
        if not any(script.label_of(e.message)[2].startswith(script.DIRECT) for e in entries)
    }
    direct = dict(log.turns).keys() - held
    if draft := log.draft:
        held.setdefault(draft.advancement_key, list(map(digest, draft.messages)))
    for name, key, position, text in log.told("step"):
        if key not in direct and held.get(key, [])[position : position + 1] != [text]:
            yield f"step {position} of turn {key} was acknowledged to {name}, and is lost"


async def steering(log):
    """A message that was taken is there once, after its speaker's last. A refused one is not."""
    messages = [entry.message for entry in log.messages]
    messages += log.draft.messages + log.draft.steering if log.draft else []
    stored, newest = Counter(), {}
    for message in filter(script.is_steering, messages):
        stored[text := message["content"]] += 1
        _, number, speaker = script.label_of(message)
        if number <= newest.get(speaker, -1):
            yield f"{text} follows {script.steering(newest[speaker], speaker)}"
        newest[speaker] = number
    for answer, due in (("steered", 1), ("refused", 0)):
        for name, text in log.told(answer):
            if stored[text] != due:
                yield f"{name} was told `{answer}` of {text}, which is there {stored[text]} times"


async def heard(log):
    """Each reply was made from all the steering before it. Only an abort leaves any unanswered."""
    requests = {tuple(label): set(texts) for _, label, texts in log.told("heard")}
    for key, entries in log.turns:
        labels, said = [script.label_of(entry.message) for entry in entries], set()
        for entry, label in zip(entries, labels, strict=True):
            if script.is_steering(entry.message):
                said.add(entry.message["content"])
            elif entry.role == "assistant" and (unheard := said - requests.get(label, said)):
                yield f"the reply {label} was made without {unheard}"
        direct = any(author.startswith(script.DIRECT) for *_, author in labels)
        if script.is_steering(entries[-1].message) and key not in log.aborted and not direct:
            yield f"turn {key} ended, and no model saw {entries[-1].message['content']}"


async def stops(log):
    """A turn that was stopped is aborted, and none that is aborted passed for an answered one."""
    ending = {log.draft.advancement_key} if log.draft and log.draft.aborted else set()
    for told in ("stop", "aborted"):
        for name, key in log.told(told):
            if key not in log.aborted | ending:
                yield f"{name} was told `{told}` of turn {key}, which is not aborted"
    for name, key in log.told("answered"):
        if key in log.aborted:
            yield f"turn {key} is aborted, and {name} took it for answered"


def in_line(history):
    """Each turn that waited, with one that was asked for behind it.

    It leaves out a turn that waited for longer than a lease, whose place may have lapsed.
    """
    arrived = {key: at for _, _, key, at in history.records["arrived"]}
    turns = sorted(history.records["began"], key=lambda each: each[3])
    times = [each[3] for each in turns]
    for _, chat, key, _, began, in_time in turns:
        if in_time and key in arrived:
            behind = turns[bisect(times, arrived[key]) : bisect(times, began)]
            yield from ((chat, key, later) for _, its, later, *_ in behind if its == chat)


async def queue(log):
    """Turns that waited are stored in order of arrival."""
    places = {key: place for place, (key, _) in enumerate(log.turns)}
    for chat, first, second in in_line(log.history):
        if chat == log.chat and places.get(first, math.inf) > places.get(second, math.inf):
            yield f"turn {second} arrived while turn {first} was waiting, and is stored before it"


async def unrun(log):
    """No call had run of which an attempt, or the model after an abort, is told that it has not."""
    runs = defaultdict(list)
    for name, key, call, *facts in log.told("run"):
        runs[key, call].append((name, *facts))
    for (key, call), each in runs.items():
        sure = [(name, asked) for name, in_doubt, asked, _ in each if not in_doubt]
        if len(sure) > 1 or any(ran < asked for _, asked in sure for *_, ran in each):
            yield f"{call} of turn {key} had run, and {sure[-1][0]} was told that it had not"
    stored = dict(log.turns)
    for key in await log.store.drafts.unrun(log.chat, log.aborted):
        for call in script.own(e.message for e in stored[key])[-1].get("tool_calls", ()):
            if (key, call["id"]) in runs:
                yield f"{call['id']} of turn {key} ran, and the model is told that it did not"


async def cursors(log):
    """What each reader saw, with what its cursor still yields, is exactly the log."""
    seen = defaultdict(list)
    for name, _, page in log.told("page"):
        seen[name] += page
    for name, entries in seen.items():
        with suppress(StaleCursor):
            cursor = log.history.cursors[name][log.chat]
            entries += sights(await _entries(log.store, log.chat, cursor))
        if [id for id, *_ in entries] != [e.id for e in log.entries] or not log.bears_out(entries):
            yield f"{name} saw {len(entries)} entries, which are not the log's {len(log.entries)}"


async def windows(log):
    """Each window was the log at its head: whole turns, the live session, the latest revisions."""
    looks = defaultdict(list)
    for name, head, *facts in log.told("window"):
        looks[head].append((name, *facts))
    ends = {entries[-1].id for _, entries in log.turns}
    revisions = Counter()
    for entry, messages, live in log.moments():
        revisions.update(entry.message["seqs"] if entry.kind == "rewrite" else ())
        for name, session_id, last, seen in looks.pop(entry.id, ()):
            kept = [each for each in messages[-last:] if each.seq >= live.first_kept_seq]
            kept = kept[1:] if kept and kept[0].role == "tool" else kept
            due = [[each.id, 1 + revisions[each.seq]] for each in kept]
            partial = entry.kind == "message" and entry.id not in ends
            right = (session_id, [sight[:2] for sight in seen]) == (live.session_id, due)
            if partial or not right or not log.bears_out(seen):
                yield f"at {entry.id}, {name} saw {seen} of {session_id}, and not {due}"
    for head in islice(looks, _MOST):
        yield f"a window was read at {head}, which is not in the log"


async def sessions(log):
    """One session is live, and each succeeded the one that was."""
    before = next(iter(log.sessions), None)
    for entry, _, live in log.moments():
        if live.session_id == entry.id and live.predecessor_id != before.session_id:
            yield f"{entry.id} succeeds {live.predecessor_id}, not {before.session_id}"
        before = live
    if before and (found := [each for each in log.sessions if each.live]) != [before]:
        yield f"the live sessions are {[each.session_id for each in found]}"


async def branches(log):
    """A switch goes back to how a branch last stood, and readers see the one that is live."""
    left, before, revived = {}, [], Counter()  # by key, the branch that each was last hidden from
    for entry, visible, _ in log.moments():
        if entry.kind in ("retraction", "switch"):
            keys, earlier = ({each.advancement_key for each in some} for some in (visible, before))
            if entry.kind == "switch" and all(left[key] != visible for key in keys - earlier):
                yield f"the switch at {entry.id} shows a branch that never stood so"
            revived.update(keys - earlier)
            left |= dict.fromkeys(earlier - keys, before)
        before = visible
    if before != [entry for entry in log.messages if not entry.retracted]:
        yield "the visible messages are not those that its retractions and switches leave"
    for key in Counter(key for _, key in log.told("switch")) - revived:
        yield f"a switch to turn {key} is lost"


async def maintenance(log):
    """Every acknowledged successor, rewrite and fork is there."""
    begun = {session.session_id for session in await log.store.sessions(log.chat)}
    for _, session_id in log.told("session"):
        if session_id not in begun:
            yield f"session {session_id} is lost"
    for _, sight in log.told("rewrite"):
        if not log.bears_out([sight]):
            yield f"the rewrite {sight} is lost"
    ends = {key: entries[-1].seq for key, entries in log.turns}
    for _, child, through in log.told("fork"):
        copies, originals = await _entries(log.store, child), log.entries[: ends.get(through, 0)]
        seen = [(e.id, *sight[1:]) for e, sight in zip(originals, sights(copies), strict=False)]
        if not copies or len(copies) != len(originals) or not log.bears_out(seen):
            yield f"{child} is not a copy through turn {through}"


async def erased(log):
    """No attempt brought an erased text back from its own copy."""
    for _, secret in log.told("erasure"):
        found = await log.store.erase(text=secret, conversation=log.chat, dry_run=True)
        if found.records:
            yield f"{secret} was erased, and is in {found.records}"


async def consumers(log):
    """Each consumer applied each live turn once, in order, and kept nothing that is outdated.

    A turn that was ever hidden may have been passed over, and then comes late or not at all.
    """
    target = (await log.store.window(log.chat, last=0)).target
    live = {key: entries for key, entries in log.turns if not entries[0].retracted}
    switches = [entry.message["revived"] for entry in log.entries if entry.kind == "switch"]
    revived = set().union(*map(_within, switches))
    for name in (JOB, ENGINE):
        state = log.store.consumers.state(target, name)
        numbers = {each.name[7:]: each.value for each in await state.items("number/")}
        steady = [numbers.get(key, 0) for key in live if live[key][0].seq not in revived]
        once = sorted(numbers.values()) == list(range(1, await state.get("tally", 0) + 1))
        if live.keys() - numbers.keys() or not once or steady != sorted(steady):
            standing = await log.store.consumers.get(log.chat, name)
            yield f"{name} numbered {numbers}, of the turns {[*live]}: {standing}"
    values = await log.store.consumers.state(target, ENGINE).items("turn/")
    kept = {each.name[5:]: each.value for each in values}
    due = {key: digest([entry.message for entry in entries]) for key, entries in live.items()}
    for key in kept.keys() | due.keys():
        if kept.get(key) != due.get(key):
            yield f"what {ENGINE} made of turn {key} is missing or out of date"


_CHECKS = (
    acknowledged,
    once,
    receipts,
    whole,
    order,
    steps,
    steering,
    heard,
    stops,
    queue,
    unrun,
    cursors,
    windows,
    sessions,
    branches,
    maintenance,
    erased,
    consumers,
)
