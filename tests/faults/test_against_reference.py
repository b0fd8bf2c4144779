"""Random operations through two stores on one database give what the reference gives.

Targets, cursors, attempts and entry ids are kept and used later, when they may have gone stale.
Turns that wait in line go on by themselves, between one operation and the next.
"""

import asyncio
import uuid
from collections import Counter
from copy import deepcopy
from functools import partial
from itertools import count
from typing import NamedTuple

from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.faults.effort import SEED, effort
from tests.faults.reference import Attempt, Reference, Refused, Target, Waiter
from tests.support.messages import calls, reply, result, user
from tests.support.stores import until
from transcript import Replacement, Store, TranscriptError
from transcript.drafts import looks
from transcript.messages import DIALECTS

WORDS = ("amber", "birch", "cedar", "dune")
LEASE = 3600  # no draft goes idle but by a release
REFUSED = None, None


def tokens(message):
    return 1 + len((message["content"] or "").split())


def cost(summary, entries):
    summaries = [DIALECTS["openai-chat"].summary_message(summary)] if summary else []
    return sum(map(tokens, summaries + [entry.message for entry in entries]))


class Place(NamedTuple):
    """A conversation, as the reference and as a store take it."""

    ours: Target
    theirs: object


def same_entries(found, expected):
    """An entry's id is the store's to choose, once."""
    assert [entry.seq for entry in found] == [entry.seq for entry in expected]
    for actual, entry in zip(found, expected, strict=True):
        entry.id = entry.id or actual.id
        facts = actual.id, actual.kind, actual.advancement_key
        assert facts == (entry.id, entry.kind, entry.key)
        marks = actual.aborted, actual.retracted, actual.pinned
        assert marks == (entry.aborted, entry.retracted or entry.hidden_at > 0, entry.pinned)
        if entry.revisions:
            assert (actual.message, actual.revision) == (entry.message, len(entry.revisions))
        actual.message.clear()  # all that is returned is the caller's own


class Machine(RuleBasedStateMachine):
    def __init__(self, runner, stores, done):
        super().__init__()
        self.run, self.stores, self.done = runner.run, stores, done
        self.reference, self.numbers = Reference(), count()
        self.prefix = f"{uuid.uuid4().hex}/"
        self.names = [self.prefix + name for name in "abc"]
        self.places, self.readers, self.attempts, self.sent, self.successors = [], [], [], [], []
        self.waiters = {}  # each one's log, and its task
        self.messages = {name: [] for name in self.names}  # also of logs that are gone

    @initialize(random=st.randoms(use_true_random=True))
    def begin(self, random):
        """Hypothesis picks the operations. Its own draws favour zero, which meets no trouble."""
        self.random = random

    @invariant()
    def life_goes_on(self):
        """Whichever rules an example leaves out, turns arrive, caches fill and sessions end."""
        steps = (self.commit, 0.25), (self.window, 0.2), (self.succeed, 0.06), (self.switch, 0.1)
        for step, odds in (*steps, (self.converse, 0.05)):
            if self.chance(odds):
                step()

    def teardown(self):
        try:
            self.compare(self.names)
            assert self.run(self.store.verify(prefix=self.prefix)).problems == []
        finally:
            self.run(self.give_up())
            for name in self.names:
                self.run(self.stores[0].delete(name))

    async def give_up(self):
        tasks = [task for _, task in self.waiters.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    # Choices

    @property
    def store(self):
        return self.pick(self.stores) if hasattr(self, "random") else self.stores[0]

    def pick(self, options):
        return self.random.choice(options)

    def recent(self, options):
        return self.pick(options[-4:] if self.chance(0.8) else options)

    def chance(self, odds):
        return self.random.random() < odds

    def name(self):
        return self.random.choices(self.names, (6, 2, 1))[0]

    def place(self, name=None, odds=0.3):
        name = name or self.name()
        kept = [place for place in self.places if place.ours.name == name]
        return self.recent(kept) if kept and self.chance(odds) else Place(Target(name), name)

    def text(self):
        words = self.random.sample(WORDS, self.random.randrange(3))
        return " ".join([f"n{next(self.numbers)}", *words])

    def opening(self):
        system = [{"role": "system", "content": self.text()}] if self.chance(0.15) else []
        return [*system, user(self.text())]

    def ending(self):
        messages = []
        for _ in range(self.random.choices((0, 1, 2, 18), (10, 6, 2, 1))[0]):
            ids = [f"call{next(self.numbers)}" for _ in range(self.pick((1, 2)))]
            messages += [calls(*ids), *(result(each, self.text()) for each in ids)]
        return [*messages, reply(self.text())]

    def turn_key(self, name, odds):
        """Mostly one that was sent there, whatever became of it."""
        keys = [key for sent_to, key, _ in self.sent if sent_to == name]
        return self.recent(["unknown", *keys]) if self.chance(odds) else None

    def conditions(self, name):
        seen = self.pick([None, None, self.reference.log(name).last_key])
        stale = self.pick(["", self.turn_key(name, 1)])
        return {
            "after_key": stale if self.chance(0.15) else seen,
            "replaces": self.turn_key(name, 0.15),
        }

    def message(self):
        name = self.name()
        name = name if self.messages[name] else max(self.names, key=lambda n: len(self.messages[n]))
        known, held = self.messages[name], self.reference.log(name).visible()
        return self.place(name), self.pick(held if held and self.chance(0.85) else known)

    # Comparisons

    def agree(self, what, expect, act, *changed):
        """Both refuse, and nothing changes; or neither does, and this returns both answers."""
        answers = self.both(what, expect, act)
        self.compare({*changed, *self.move_lines()})
        return answers

    def both(self, what, expect, act):
        try:
            expected, errors = expect(), ()
        except Refused as refusal:
            expected, errors = None, refusal.args
        note(f"{what} -> {[error.__name__ for error in errors] or 'accepted'}")
        try:
            answers = expected, self.run(asyncio.wait_for(act, 120))
            assert not errors, f"{what} was not refused"
        except TranscriptError as error:
            if type(error) not in errors:
                raise
            answers = REFUSED
            self.done[type(error).__name__] += 1
        self.done["operations"] += 1
        return answers

    def move_lines(self):
        """Returns the names of the conversations in which a waiter went on."""
        moved = []
        for log in dict.fromkeys(log for log, _ in self.waiters.values()):
            while waiter := self.reference.due(log):
                go_on, task = partial(self.reference.go_on, log, waiter), self.waiters[waiter][1]
                self.hold(log.name, *self.both(f"{waiter.key} goes on", go_on, task))
                del self.waiters[waiter]
                self.done["waiters"] += 1
                moved.append(log.name)
            self.run(until(partial(self.same_line, log)))
        return moved

    async def same_line(self, log):
        lines = await self.stores[0].backend.read(looks.lines, [log.name])
        return [*lines[log.name].places] == [waiter.key for waiter in log.line]

    def compare(self, names):
        for name in names:
            self.run(self.same_conversation(self.store, self.reference.log(name)))

    async def same_conversation(self, store, log):
        page, sessions, draft, about = await asyncio.gather(
            store.read(log.name, kinds="all", limit=10_000),
            store.sessions(log.name),
            store.drafts.get(log.name),
            store.conversation(log.name),
        )
        self.messages[log.name] += [entry for entry in log.of("message") if entry.id is None]
        same_entries(page.entries, log.entries)
        for theirs, ours in zip(sessions, log.sessions, strict=False):
            if ours.remade_without:
                assert ours.remade_without not in theirs.summary
                assert theirs.metadata["method"] == "extractive"
                ours.summary, ours.remade_without = theirs.summary, None
        assert [(s.reason, s.summary, s.first_kept_seq, s.retracted, s.live) for s in sessions] == [
            (each.kind, each.summary, each.cut, each.retracted, each.seq == log.live.seq)
            for each in (log.sessions if log.name in self.reference.logs else ())
        ]
        assert (draft and (draft.advancement_key, draft.messages, draft.running)) == (
            log.draft and (log.draft.key, log.draft.messages, log.draft.holder is not None)
        )
        if draft:
            waiting = [each.message for each in log.waiting]
            assert (draft.steering, draft.aborted) == (waiting, log.draft.stopped)
        if aborted := {entry.key: entry.unrun for entry in log.entries if entry.aborted}:
            assert await store.drafts.unrun(log.name, aborted) == {*filter(aborted.get, aborted)}
        assert (about is not None) == log.listed
        if about:
            messages = log.of("message")
            totals = len(log.entries), len(messages), len({entry.key for entry in messages})
            assert (about.entries, about.messages, about.turns) == totals
            assert (about.forked_from, about.forked_at_seq) == (log.origin or (None, None))

    def same_receipt(self, name, key, expected, receipt):
        if receipt:
            status, differs = expected
            assert receipt.status == status and differs in (None, receipt.differs)
            same_entries(receipt.entries, self.reference.log(name).answer(key))
            self.places.append(Place(self.reference.target(name), receipt.target))
            self.done[f"{status}, differing" if differs else status] += 1

    # Turns

    def send(self, name, key, messages, **given):
        place, options = self.place(name), self.conditions(name) | given
        options["pinned"] = [0] if self.chance(0.1) else []
        self.sent.append((name, key, messages))
        answers = self.agree(
            f"commit {key} {place.ours.name[-1]} {place.theirs} {options} {messages}",
            lambda: self.reference.commit(place.ours, key, messages, **options),
            self.store.commit_turn(place.theirs, messages, advancement_key=key, **options),
            name,
        )
        self.same_receipt(name, key, *answers)

    @rule()
    def commit(self):
        self.send(self.name(), f"turn{next(self.numbers)}", self.opening() + self.ending())

    def repeat(self):
        name, key, messages = self.recent(self.sent)
        opening = [message for message in messages if message["role"] in ("system", "user")]
        other = self.chance(0.2)
        name = self.name() if self.chance(0.2) else name  # a fork knows its parent's keys
        return name, key, self.opening() if other else opening, messages[len(opening) :]

    @precondition(lambda self: self.sent)
    @rule()
    def retry(self):
        name, key, opening, ending = self.repeat()
        self.send(name, key, opening + (ending if self.chance(0.6) else self.ending()))

    @rule()
    def admit(self):
        name, key, opening = self.name(), f"turn{next(self.numbers)}", self.opening()
        if self.sent and self.chance(0.4):
            name, key, opening, _ = self.repeat()
        place = self.place(name)
        options = {**self.conditions(name), "interrupt": self.chance(0.5)}
        self.sent.append((name, key, opening))
        ours, theirs = self.agree(
            f"admit {key} {place.theirs} {options} {opening}",
            lambda: self.reference.admit(place.ours, key, opening, **options),
            self.store.drafts.admit(
                place.theirs, opening, advancement_key=key, lease=LEASE, **options
            ),
            name,
        )
        self.hold(name, ours, theirs)
        if theirs and theirs.result:
            self.same_receipt(name, key, (ours, None), theirs.result)

    @precondition(lambda self: self.attempts)
    @rule()
    def resume(self):
        place, interrupt = self.place(), self.chance(0.5)
        ours, theirs = self.agree(
            f"resume {place.theirs} {interrupt=}",
            lambda: self.reference.resume(place.ours, interrupt),
            self.store.drafts.resume(place.theirs, lease=LEASE, interrupt=interrupt),
            place.ours.name,
        )
        self.hold(place.ours.name, ours, theirs)

    def hold(self, name, ours, theirs):
        if isinstance(ours, Attempt):
            assert (theirs.result, theirs.messages) == (None, ours.messages)
            steered = bool(self.reference.log(name).waiting)
            assert (theirs.steered, theirs.in_doubt) == (steered, ours.in_doubt)
            self.attempts.append((ours, theirs))
        elif theirs:
            assert theirs.result.status == ours

    def attempt(self):
        holding = [pair for pair in self.attempts if self.reference.holds(pair[0])]
        return self.recent(holding if holding and self.chance(0.6) else self.attempts)

    @precondition(lambda self: self.attempts)
    @rule()
    def add(self):
        ours, theirs = self.attempt()
        position, step = len(ours.messages), self.ending()
        if ours.messages[-1].get("tool_calls"):
            step = [result(call["id"], self.text()) for call in ours.messages[-1]["tool_calls"]]
        elif self.chance(0.3):
            step = step[:1]  # which may leave calls unanswered
        if self.chance(0.3):
            position -= 1
            step = ours.messages[-1:] + step if self.chance(0.7) else [reply(self.text())]
        final = self.chance(0.4)
        expected, _ = self.agree(
            f"add to {ours.key} at {position} {step} {final=}",
            lambda: self.reference.add(ours, step, position, final),
            theirs.add(step, position=position, final=final),
            ours.target.name,
        )
        assert expected in (None, (theirs.steered, theirs.stopped))

    @precondition(lambda self: self.attempts)
    @rule()
    def end(self):
        ours, theirs = pair = self.attempt()
        name, step = ours.target.name, self.pick([[], self.ending()])
        how = self.pick(("commit", "commit", "abort", "discard", "release"))
        if how == "commit":
            expect, act = lambda: self.reference.finish(ours, step), theirs.commit(step or None)
        else:
            said = {} if how == "discard" else {"unrun": self.chance(0.5)}
            expect = partial(getattr(self.reference, how), ours, **said)
            act = getattr(theirs, how)(**said)
        expected, _ = self.agree(f"{how} draft {ours.key} {step}", expect, act, name)
        assert (expected is None) == (theirs.result is None)
        self.same_receipt(name, ours.key, expected, theirs.result)
        if theirs.result:
            self.attempts.remove(pair)

    # People

    def busy_name(self):
        running = [name for name in self.names if self.reference.log(name).running]
        return self.pick(running) if running and self.chance(0.9) else self.name()

    @rule()
    def steer(self):
        name, key, message = self.busy_name(), f"steering{next(self.numbers)}", user(self.text())
        if self.sent and self.chance(0.3):
            name, key, (message, *_), _ = self.repeat()
            message = user(message["content"]) if self.chance(0.9) else user(self.text())
        self.sent.append((name, key, [message]))
        expected, taken = self.agree(
            f"steer {name} with {key} {message}",
            lambda: self.reference.steer(name, key, message),
            self.store.drafts.steer(name, message, advancement_key=key),
            name,
        )
        assert taken == expected
        self.done[f"steering answered {taken}"] += 1

    @precondition(lambda self: self.attempts)
    @rule()
    def take_steering(self):
        ours, theirs = self.attempt()
        self.agree(
            f"take steering into {ours.key}",
            lambda: self.reference.take_steering(ours),
            theirs.take_steering(),
            ours.target.name,
        )
        assert theirs.messages == ours.messages

    @rule()
    def stop(self):
        name = self.busy_name()
        log, key = self.reference.log(name), self.turn_key(name, 0.3)
        holder = log.running and dict(self.attempts)[log.draft.holder]

        async def answered():
            stopping = asyncio.create_task(self.store.drafts.stop(name, advancement_key=key))
            while not (await asyncio.wait([stopping], timeout=0.02))[0]:
                if holder:
                    await holder.renew()
            return stopping.result()

        expected, stopped = self.agree(
            f"stop {key} in {name}", lambda: self.reference.stop(name, key), answered(), name
        )
        assert stopped == expected
        self.done["stops"] += stopped

    @rule()
    def line_up(self):
        """Its text has none of the words, since it would enter in the middle of an erasure."""
        log = self.reference.log(self.busy_name())
        if not log.running:
            return
        key, opening = f"turn{next(self.numbers)}", [user(f"n{next(self.numbers)}")]
        if self.chance(0.2) and all(each.key != log.draft.key for each in log.line):
            key, opening = log.draft.key, deepcopy(log.draft.messages[:1])
        options = self.conditions(log.name) if self.chance(0.3) else {}
        asked = options.get("after_key"), options.get("replaces")
        waiter = Waiter(key, (Target(log.name), key, opening, *asked))
        admit = self.store.drafts.admit(
            log.name, opening, advancement_key=key, lease=LEASE, wait=LEASE, **options
        )

        async def begin():
            self.waiters[waiter] = log, asyncio.create_task(admit)

        expect = partial(self.reference.line_up, log, waiter)
        self.agree(f"line up {key} in {log.name} {options}", expect, begin(), log.name)

    @rule()
    def converse(self):
        """More must happen during one turn than chance brings."""
        steps = (self.steer, self.line_up, self.take_steering, self.add, self.stop, self.end)
        steps += (self.retry, self.admit, self.resume)
        self.admit()
        for step in self.random.choices(steps, (5, 3, 2, 2, 1, 4, 1, 1, 1), k=10):
            if self.attempts:
                step()

    # Maintenance

    @precondition(lambda self: any(self.messages.values()))
    @rule()
    def rewrite(self):
        place, first = self.message()
        others = self.reference.log(place.ours.name).of("message")
        plan = []
        for entry in dict.fromkeys([first, self.pick(others or [first])][: self.pick((1, 2))]):
            message = entry.message | ({"content": self.text()} if self.chance(0.9) else {})
            if self.chance(0.1):
                message |= {"tool_call_id": "x"} if "tool_call_id" in message else {"role": "tool"}
            revision = len(entry.revisions)
            plan.append((entry, message, self.pick((None, revision, revision, 1))))
        changed, outcome = self.agree(
            f"rewrite {place.theirs} {[(entry.seq, *rest) for entry, *rest in plan]}",
            lambda: self.reference.rewrite(place.ours, plan),
            self.store.rewrite_transcript_entries(
                place.theirs, [Replacement(entry.id, *rest) for entry, *rest in plan]
            ),
            place.ours.name,
        )
        if outcome:
            assert (outcome.changed, outcome.rewritten_entries) == (changed > 0, changed)

    @precondition(lambda self: any(self.messages.values()))
    @rule()
    def restore(self):
        place, entry = self.message()
        name = place.ours.name
        entry = self.pick([e for e in self.messages[name] if len(e.revisions) > 1] or [entry])
        revision = self.random.randint(1, len(entry.revisions) + 1)
        changed, outcome = self.agree(
            f"restore {place.theirs} {entry.seq} to {revision}",
            lambda: self.reference.restore(place.ours, entry, revision),
            self.store.restore(place.theirs, entry.id, revision=revision),
            name,
        )
        if outcome:
            assert outcome.rewritten_entries == changed
            history = self.run(self.store.revisions(name, entry.id))
            assert [each.message for each in history] == entry.revisions

    @precondition(lambda self: any(self.messages.values()))
    @rule()
    def pin(self):
        (place, entry), pinned = self.message(), self.chance(0.7)
        self.agree(
            f"pin {place.theirs} {entry.seq} {pinned}",
            lambda: self.reference.pin(place.ours, entry, pinned),
            self.store.pin(place.theirs, entry.id, pinned=pinned),
            place.ours.name,
        )

    @precondition(lambda self: any(self.messages.values()))
    @rule()
    def retract(self):
        place, entry = self.message()
        if self.chance(0.5):
            expected, hidden = self.agree(
                f"retract {place.theirs} from {entry.seq}",
                lambda: self.reference.retract(place.ours, entry),
                self.store.retract(place.theirs, from_entry_id=entry.id),
                place.ours.name,
            )
            assert hidden == expected
        else:
            expected, popped = self.agree(
                f"pop {place.theirs}",
                lambda: self.reference.pop(place.ours),
                self.store.pop(place.theirs),
                place.ours.name,
            )
            same_entries([popped] if popped else [], [expected] if expected else [])

    @rule()
    def hide(self):
        if not any(self.messages.values()):
            return
        place, entry = self.message()
        if entry.message.get("tool_calls"):  # the reference knows no result without its call
            return
        expected, hidden = self.agree(
            f"hide {place.theirs} {entry.seq}",
            lambda: self.reference.hide(place.ours, entry),
            self.store.hide(place.theirs, entry.id),
            place.ours.name,
        )
        assert hidden == expected
        self.done["hidden alone"] += bool(hidden)

    @rule()
    def switch(self):
        place = self.place()
        name = place.ours.name
        hidden = [entry.key for entry in self.reference.log(name).of("message") if entry.retracted]
        key = self.pick(hidden) if hidden and self.chance(0.85) else self.turn_key(name, 1)
        expected, switched = self.agree(
            f"switch {place.theirs} to {key}",
            lambda: self.reference.switch(place.ours, key),
            self.store.switch_branch(place.theirs, key),
            name,
        )
        assert switched == expected
        self.done["switches"] += bool(switched)
        self.branches(name, key)

    @rule()
    def branch_out(self):
        """Branches within branches take more edits and switches in a row than chance brings."""
        steps = (self.edit, self.switch, self.commit, self.succeed, self.search, self.window)
        for step in self.random.choices((*steps, self.hide), (3, 3, 2, 2, 1, 1, 2), k=12):
            step()

    def edit(self):
        name, key = self.name(), f"turn{next(self.numbers)}"
        self.send(name, key, [*self.opening(), reply(self.text())], replaces=self.turn_key(name, 1))

    def branches(self, name, key):
        def facts(branches):
            return [(each.advancement_key, each.live, each.seq) for each in branches]

        expected, found = self.agree(
            f"branches of {key} in {name}",
            lambda: self.reference.branches(name, key),
            self.store.branches(name, key),
        )
        assert (found and facts(found)) == expected
        log = self.reference.log(name)
        every = {key: log.branches(key) for key in {entry.key for entry in log.of("message")}}
        found = self.run(self.store.alternatives(name, every))
        assert {key: facts(each) for key, each in found.items()} == {
            key: each for key, each in every.items() if len(each) > 1
        }

    @rule()
    def succeed(self):
        if self.successors and self.chance(0.2):
            place, kept = self.recent(self.successors)
        else:
            name = self.name()
            if self.chance(0.6):
                self.look(name)
            fresh = [place for place in self.places[-1:] if place.ours.name == name]
            place = fresh[0] if fresh else self.place(name, odds=0.9)
            log = place.ours.log or self.reference.log(place.ours.name)
            read = [e for e in log.of("message") if not place.ours.log or e.seq <= place.ours.head]
            kept = self.pick([None, *read[-6:]])
            for meanwhile in (self.commit, self.rewrite, self.retract, self.switch, self.erase):
                if read and self.chance(0.15):
                    meanwhile()
            self.successors.append((place, kept))
        summary = self.text()
        expected, session = self.agree(
            f"succeed {place.theirs} keeping {kept and kept.seq} {summary}",
            lambda: self.reference.succeed(place.ours, summary, kept),
            self.store.create_successor(
                place.theirs, summary=summary, first_kept_entry_id=kept and kept.id
            ),
            place.ours.name,
        )
        if session:
            assert (session.session_id, session.summary) == (expected.id, expected.summary)
            self.done["successors"] += 1

    @rule()
    def reset_or_note(self):
        place, key = self.place(), self.pick((None, None, "once", "twice"))
        if self.chance(0.5):
            expected, session = self.agree(
                f"reset {place.theirs} {key}",
                lambda: self.reference.reset(place.ours, key),
                self.store.reset(place.theirs, advancement_key=key),
                place.ours.name,
            )
            assert (session and session.session_id) == (expected and expected.id)
        else:
            what = {"content": self.text()}
            expected, entry = self.agree(
                f"note {place.theirs} {key} {what}",
                lambda: self.reference.note(place.ours, what, key),
                self.store.add_note(place.theirs, what, advancement_key=key),
                place.ours.name,
            )
            assert (entry and entry.id) == (expected and expected.id)

    # Copies and removal

    @rule()
    def fork(self):
        place, child = self.place(), self.pick(self.names)
        through = self.turn_key(place.ours.name, 0.5)
        self.agree(
            f"fork {place.theirs} to {child} through {through}",
            lambda: self.reference.fork(place.ours, child, through),
            self.store.fork(place.theirs, child, through_key=through),
            child,
        )

    @rule()
    def delete(self):
        place = self.place(self.pick(self.names))
        options = {"forks": self.chance(0.3), "dry_run": self.chance(0.3)}
        expected, outcome = self.agree(
            f"delete {place.theirs} {options}",
            lambda: self.reference.delete(place.ours, **options),
            self.store.delete(place.theirs, **options),
            *self.names,
        )
        if outcome:
            assert (set(outcome.deleted), set(outcome.surviving_forks)) == expected

    @rule()
    def erase(self):
        text, name, dry_run = self.pick(WORDS), self.pick([None, self.name()]), self.chance(0.3)
        expected, outcome = self.agree(
            f"erase {text} from {name} {dry_run=}",
            lambda: self.reference.erase(text, name, dry_run),
            self.store.erase(text=text, dry_run=dry_run, **self.scope(name)),
            *self.names,
        )
        if outcome:
            assert sorted(outcome.conversations) == sorted(expected)

    def scope(self, name):
        return {"conversation": name} if name else {"prefix": self.prefix}

    # Reading

    @rule()
    def read(self):
        if not self.readers or self.chance(0.4):
            kinds = self.pick(("messages", "messages", "all", "compaction"))
            self.readers.append([self.name(), kinds, self.chance(0.4), None, None])
        for reader in self.readers[-3:]:
            self.read_on(reader, self.pick((1, 2, 5, 100)))

    def read_on(self, reader, limit):
        name, kinds, backwards, cursor, last = reader
        beyond, page = self.agree(
            f"read {limit} {kinds} of {name} {backwards=} from {cursor}",
            lambda: self.reference.read(name, last, kinds, backwards),
            self.store.read(name, cursor, limit=limit, kinds=kinds, newest_first=backwards),
        )
        if page:
            same_entries(page.entries, beyond[:limit])
            assert page.has_more == (len(beyond) > limit)
            reader[-2:] = page.cursor, [last, *beyond[:limit]][-1]

    @rule()
    def window(self):
        self.look(self.name())

    def look(self, name):
        last = self.pick((None, None, self.random.randrange(8)))
        budget = self.pick((None, None, self.random.randrange(120)))
        before_key = self.turn_key(name, 0.15)
        expected, window = self.agree(
            f"window of {name} {last=} {budget=} {before_key=}",
            lambda: self.reference.window(name, last, budget, before_key, cost),
            self.store.window(name, last=last, token_budget=budget, before_key=before_key),
        )
        if window:
            summary, entries, standing, complete = expected
            assert (window.summary, window.complete) == (summary, complete)
            assert window.messages == [entry.message for entry in entries]
            assert window.tokens == cost(summary, entries)
            assert window.last_key == self.reference.log(name).last_key
            same_entries(window.pinned + window.entries, standing + entries)
            self.places.append(Place(self.reference.target(name), window.target))

    @rule()
    def search(self):
        if self.chance(0.5):
            self.run(self.store.index(self.names))
        words, current = self.random.sample(WORDS, self.pick((1, 1, 2))), self.chance(0.3)
        name = self.pick([None, self.name()])
        expected, hits = self.agree(
            f"search {name} for {words} {current=}",
            lambda: self.reference.search(words, name, current),
            self.store.search(" ".join(words), limit=10_000, current=current, **self.scope(name)),
        )
        assert sorted((hit.session_key, hit.entry.seq) for hit in hits) == sorted(expected)
        for hit in hits:
            entries = self.reference.log(hit.session_key).entries
            same_entries([hit.entry], [entries[hit.entry.seq - 1]])


def test_two_stores_do_what_the_reference_does(location):
    async def opened():
        store = await Store.open(location, token_counter=tokens)
        store.drafts._watchers._pace = 0.01  # at which a stopper looks for its answer
        return store

    done = Counter()
    with asyncio.Runner() as runner:
        stores = [runner.run(opened()) for _ in range(2)]
        try:
            run_state_machine_as_test(
                seed(SEED)(lambda: Machine(runner, stores, done)),
                settings=settings(
                    max_examples=effort(short=25, long=400),
                    stateful_step_count=effort(short=60, long=80),
                    deadline=None,
                    database=None,
                    suppress_health_check=list(HealthCheck),
                    report_multiple_bugs=False,
                    phases=[Phase.generate],  # the seed repeats a failure, and the notes tell it
                ),
            )
        finally:
            for store in stores:
                runner.run(store.close())
    print(dict(done.most_common()))
