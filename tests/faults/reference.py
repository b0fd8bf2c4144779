"""What the manual says that a store does, as lists in memory. It shares no code with the store.

Each operation checks, and only then changes anything. Where several refusals apply and the manual
gives them no order, it allows any. Messages are in the chat dialect, with results after their call.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import takewhile

from transcript import (
    Conflict,
    DraftBusy,
    InvalidInput,
    KeyConflict,
    LeaseLost,
    NotFound,
    RewriteRefused,
    StaleCursor,
    StaleRewrite,
    StaleTarget,
    TurnConflict,
)
from transcript.errors import Overtaken

MARKER = "[erased]"


class Refused(Exception):
    """Its arguments are the errors that the store may raise."""


def refuse(*reasons):
    if errors := [error for error, applies in reasons if applies]:
        raise Refused(*errors)


@dataclass(eq=False)
class Entry:
    seq: int
    kind: str
    key: str | None = None
    revisions: list = field(default_factory=list)
    aborted: bool = False
    unrun: bool = False
    retracted: bool = False  # of a message: off the live branch
    hidden_at: int = 0  # the event that hid this message alone. It keeps its place on its branch.
    pinned: bool = False
    summary: str | None = None
    remade_without: str | None = None  # until the first sight of the summary that the store chose
    cut: int = 1  # the first position that a session keeps
    predecessor: int = 0
    touches: tuple = ()  # the positions that an event changed
    path: tuple = ()  # the positions of the messages on the live branch before it
    id: str | None = None  # the store's choice, kept from the first sight of it

    @property
    def message(self):
        return self.revisions[-1]

    @property
    def visible(self):
        return self.kind == "message" and not self.retracted and not self.hidden_at


@dataclass(eq=False)
class Draft:
    key: str
    messages: list
    after_key: str | None
    replaces: str | None
    holder: object = None
    closed: bool = False  # to steering
    stopped: bool = False
    unrun: bool = False


@dataclass(eq=False)
class Steering:
    message: dict
    position: int | None = None  # in the draft, once that has taken it


@dataclass(eq=False)
class Waiter:
    key: str
    claim: tuple  # what it asks of `admit`
    placed: bool = True


@dataclass(eq=False)
class Log:
    name: str
    entries: list = field(default_factory=list)
    draft: Draft | None = None
    steering: dict = field(default_factory=dict)  # by key, until it is in the log
    steered: dict = field(default_factory=dict)  # by key, its entry
    line: list = field(default_factory=list)
    parent: "Log | None" = None
    origin: tuple | None = None  # the key and position that it was forked from

    def append(self, kind, **facts):
        self.entries.append(Entry(len(self.entries) + 1, kind, **{"path": self.path} | facts))
        return self.entries[-1]

    def of(self, kind):
        return [entry for entry in self.entries if entry.kind == kind]

    def turn(self, key):
        return [entry for entry in self.of("message") if entry.key == key]

    def visible(self, start=1):
        return [entry for entry in self.entries[start - 1 :] if entry.visible]

    @property
    def path(self):
        return tuple(entry.seq for entry in self.of("message") if not entry.retracted)

    @property
    def listed(self):
        return bool(self.entries or self.origin or self.draft or self.steering)

    @property
    def running(self):
        return bool(self.draft and self.draft.holder)

    @property
    def waiting(self):
        return [each for each in self.steering.values() if each.position is None]

    def answer(self, key):
        """The turn that has this key, or that took a steering message under it."""
        return self.turn(self.steered[key].key if key in self.steered else key)

    @property
    def last_key(self):
        return next((entry.key for entry in reversed(self.visible())), "")

    @property
    def reset_at(self):
        return max((entry.seq for entry in self.of("reset")), default=0)

    @property
    def sessions(self):
        later = [entry for entry in self.entries if entry.kind in ("compaction", "reset")]
        return [Entry(0, "start"), *later]

    @property
    def live(self):
        return [session for session in self.sessions if not session.retracted][-1]

    def has_moved_past(self, after_key):
        if after_key is None:
            return False
        seen = self.turn(after_key)
        if not seen:
            return bool(after_key or self.visible())
        return not {each.seq for each in self.visible()} <= {*seen[-1].path, seen[-1].seq}

    def branches(self, key):
        path = self.turn(key)[0].path
        firsts = (self.turn(each)[0] for each in dict.fromkeys(e.key for e in self.of("message")))
        return [(each.key, not each.retracted, each.seq) for each in firsts if each.path == path]

    def retry(self, key, messages):
        """Whether the retry differs, or None if an erasure leaves nothing to compare with."""
        turn = self.answer(key)
        first = [entry.revisions[0] for entry in turn]
        erased = {seq for event in self.of("erasure") for seq in event.touches}
        if any(entry.seq in erased for entry in turn) or MARKER in str(first):
            return None
        if key in self.steered:
            refuse((KeyConflict, opens_otherwise(self.steered[key].revisions[:1], messages)))
            return False
        refuse((KeyConflict, opens_otherwise(first, messages)))
        return first != messages

    def store(self, key, messages, replaces, pinned=(), **marks):
        """If it is the draft's turn, the draft ends, and all steering is stored with it."""
        if replaces:
            self.hide(self.turn(replaces)[0].seq)
        messages, start, steered = messages.copy(), len(self.entries), {}
        if self.draft and self.draft.key == key:
            own = dict(enumerate(messages))
            for name, each in self.steering.items():
                has_it = own.get(each.position) == each.message
                steered[name] = each.position if has_it else len(messages)
                messages += [] if has_it else [each.message]
            self.draft, self.steering = None, {}
        for n, message in enumerate(messages):
            revisions = [deepcopy(message)]
            self.append("message", key=key, revisions=revisions, pinned=n in pinned, **marks)
        self.steered |= {name: self.entries[start + n] for name, n in steered.items()}

    def abort(self):
        if draft := self.draft:
            self.store(draft.key, draft.messages, draft.replaces, aborted=True, unrun=draft.unrun)

    def hide(self, start):
        """All that did not lead to that message goes, even from another branch."""
        start = min({start, *self.path} - set(self.entries[start - 1].path))
        hidden = self.visible(start)
        if hidden:
            self.append("retraction", touches=(start,))
            following = [each for each in self.of("message") if each.seq >= start]
            for entry in following + [each for each in self.of("compaction") if each.cut > start]:
                entry.retracted = True
        return len(hidden)

    def hide_alone(self, entry):
        """No summary reaches back past a reset."""
        later = self.entries[entry.seq :] if entry.visible else ()
        for each in takewhile(lambda each: each.kind != "reset", later):
            each.retracted |= each.kind == "compaction" and each.cut > entry.seq
        entry.hidden_at = self.append("retraction", touches=(entry.seq,)).seq

    def show(self, first):
        """Go back to the last moment at which that message was visible."""
        path = next(each.path for each in reversed(self.entries) if first.seq in each.path)
        start = min(set(path) ^ set(self.path))
        self.append("switch", touches=(start,))
        for entry in self.of("message"):
            entry.retracted = entry.seq not in path
        erasures = [each.seq for each in self.of("erasure")]
        erased_at, floor = max(erasures + [each.hidden_at for each in self.entries]), 1
        for each in self.of("compaction"):
            if each.seq > start:
                fits = not any(seq < each.cut for seq in set(path) ^ set(each.path))
                outdated = each.retracted and (each.seq < erased_at or each.summary == MARKER)
                each.retracted = not fits or outdated or each.cut < floor
            floor = floor if each.retracted else each.cut

    def erase(self, text):
        def scrub(message):
            found = text in (message["content"] or "")
            if found:
                message["content"] = message["content"].replace(text, MARKER)
            return found

        touched = []
        for entry in self.entries:
            found = [scrub(revision) for revision in entry.revisions]
            if entry.kind == "message" and found[-1]:
                entry.revisions.append(deepcopy(entry.message))
            if text in (entry.summary or ""):
                entry.summary = entry.summary.replace(text, MARKER)
                found.append(True)
            touched += [entry.seq] if any(found) else []
        self.outdate(set(touched), text)
        pending = [each.message for each in self.steering.values()]
        drafted = [scrub(each) for each in pending + (self.draft.messages if self.draft else [])]
        if not touched and not any(drafted):
            return False
        if self.draft:
            self.draft.holder = None
        self.append("erasure", touches=tuple(touched))
        return True

    def outdate(self, touched, text):
        """A summary goes if it covers a changed message, or extends a changed summary."""
        changed = []  # messages since the last reset
        for entry in self.entries:
            if entry.kind == "reset":
                changed = []
            elif entry.kind == "message" and entry.seq in touched:
                changed.append(entry.seq)
            elif entry.kind == "compaction" and (
                entry.predecessor in touched or any(seq < entry.cut for seq in changed)
            ):
                touched.add(entry.seq)
                entry.summary, entry.remade_without = MARKER, None if entry.retracted else text


@dataclass(frozen=True)
class Target:
    """With no log, it is only a session key."""

    name: str
    log: Log | None = None
    session: int = 0
    head: int = 0


@dataclass(eq=False)
class Attempt:
    target: Target
    key: str
    messages: list
    after_key: str | None
    in_doubt: bool


def opens_otherwise(stored, retried):
    def opening(messages):
        return list(takewhile(lambda message: message["role"] in ("system", "user"), messages))

    pairs = zip(opening(stored), opening(retried), strict=False)  # steering may follow the input
    return MARKER not in str(stored) and any(this != that for this, that in pairs)


def links(message):
    return message["role"], message.get("tool_calls"), message.get("tool_call_id")


class Reference:
    def __init__(self):
        self.logs = {}

    def log(self, name):
        """An unwritten key reads as empty."""
        return self.logs.get(name) or Log(name)

    def target(self, name):
        log = self.logs.get(name)
        return Target(name, log, log.live.seq, len(log.entries)) if log else Target(name)

    def stale(self, target):
        log = self.logs.get(target.name)
        gone = target.log and (target.log is not log or target.session < log.reset_at)
        return StaleTarget, gone

    def absent(self, target):
        return NotFound, target.name not in self.logs

    def keep(self, log):
        self.logs[log.name] = log
        return log

    # Turns

    def commit(self, target, key, messages, after_key=None, replaces=None, pinned=()):
        """The status, and whether it differs."""
        log = self.log(target.name)
        if log.answer(key):
            return "duplicate", log.retry(key, messages)
        drafted = log.draft and log.draft.key == key
        stopped = bool(drafted and log.draft.stopped)
        refuse(
            self.stale(target),
            (TurnConflict, not stopped and log.has_moved_past(after_key)),
            (NotFound, replaces and not log.turn(replaces)),
            (KeyConflict, key in log.steering),
            (KeyConflict, drafted and opens_otherwise(log.draft.messages, messages)),
        )
        self.keep(log).store(key, messages, replaces, pinned, aborted=stopped)
        return "committed", False

    def admit(self, target, key, messages, after_key, replaces, interrupt):
        """The attempt or, if the turn is in the log, its status."""
        log = self.log(target.name)
        outcome = self._admit(log, target, key, messages, after_key, replaces, interrupt)
        for waiter in log.line:
            waiter.placed &= waiter.key != key
        return outcome

    def _admit(self, log, target, key, messages, after_key, replaces, interrupt):
        if log.answer(key):
            log.retry(key, messages)
            return "duplicate"
        draft = log.draft
        busy = DraftBusy, log.running and not interrupt
        if draft and draft.key == key:
            refuse(
                self.stale(target), busy, (KeyConflict, opens_otherwise(draft.messages, messages))
            )
            return self._take(log)
        if steering := log.steering.get(key):
            other = opens_otherwise([steering.message], messages)
            refuse(self.stale(target), (KeyConflict if other or not draft else DraftBusy, True))
        unknown = replaces and not log.turn(replaces) and not (draft and draft.key == replaces)
        refuse(
            self.stale(target),
            busy,
            (TurnConflict, log.has_moved_past(after_key)),
            (NotFound, unknown),
        )
        self.keep(log).abort()
        seen = None if after_key is None else log.last_key  # its own abort is no conflict
        log.draft = Draft(key, deepcopy(messages), seen, replaces, unrun=True)
        return self._take(log)

    def resume(self, target, interrupt):
        log = self.log(target.name)
        busy = log.running and not interrupt
        refuse(self.stale(target), (NotFound, not log.draft), (DraftBusy, busy))
        return self._take(log)

    def _take(self, log):
        draft = log.draft
        if draft.stopped:
            log.abort()
            return "committed"
        target, messages = self.target(log.name), deepcopy(draft.messages)
        draft.holder = Attempt(target, draft.key, messages, draft.after_key, not draft.unrun)
        draft.unrun = False
        return draft.holder

    def holds(self, attempt):
        draft = self.log(attempt.target.name).draft
        return draft is not None and draft.holder is attempt

    def lost(self, attempt):
        turn = self.log(attempt.target.name).turn(attempt.key)
        return Overtaken if turn and turn[0].aborted else LeaseLost, not self.holds(attempt)

    def add(self, attempt, step, position, final):
        """Whether steering waits, and whether the turn is stopped."""
        log, again = self.log(attempt.target.name), attempt.messages[position:][: len(step)]
        refuse(self.lost(attempt), (Conflict, again != step[: len(again)]))
        attempt.messages += step[len(again) :]
        log.draft.messages = deepcopy(attempt.messages)
        log.draft.closed = final and not log.waiting
        return bool(log.waiting), log.draft.stopped

    def release(self, attempt, unrun):
        log = self.log(attempt.target.name)
        if self.holds(attempt):
            log.draft.holder, log.draft.unrun = None, unrun
            if log.draft.stopped:
                log.abort()
                return "committed", False
        return None

    def finish(self, attempt, step):
        log, messages = self.log(attempt.target.name), attempt.messages + step
        if not log.answer(attempt.key):
            stopped = self.holds(attempt) and log.draft.stopped
            refuse(
                self.lost(attempt),
                self.stale(attempt.target),
                (KeyConflict, attempt.key in log.steering),
                (TurnConflict, not stopped and log.has_moved_past(attempt.after_key)),
            )
        replaces = log.draft and log.draft.replaces
        return self.commit(attempt.target, attempt.key, messages, replaces=replaces)

    def abort(self, attempt, unrun):
        log = self.log(attempt.target.name)
        if log.turn(attempt.key):
            return "duplicate", log.retry(attempt.key, attempt.messages)
        refuse(self.lost(attempt))
        log.draft.unrun = unrun
        log.abort()
        return "committed", False

    def discard(self, attempt):
        log = self.log(attempt.target.name)
        if log.draft or log.turn(attempt.key):  # with nothing left, it is a harmless retry
            refuse(self.lost(attempt))
            log.draft = None
            for each in log.steering.values():
                each.position = None

    # People

    def steer(self, name, key, message):
        log = self.log(name)
        if log.answer(key):
            log.retry(key, [message])
            return True
        if key in log.steering:
            refuse((KeyConflict, opens_otherwise([log.steering[key].message], [message])))
            return True
        if not log.running or log.draft.closed or log.draft.stopped:
            return False
        if key in [each.key for each in (log.draft, *log.line)]:
            return False
        log.steering[key] = Steering(deepcopy(message))
        return True

    def take_steering(self, attempt):
        log = self.log(attempt.target.name)
        refuse(self.lost(attempt))
        for each in () if log.draft.stopped else log.waiting:
            each.position, log.draft.closed = len(attempt.messages), False
            attempt.messages.append(deepcopy(each.message))
        log.draft.messages = deepcopy(attempt.messages)

    def stop(self, name, key):
        """A holder that answers ends the turn itself."""
        log = self.log(name)
        if not log.draft or key not in (None, log.draft.key):
            return False
        log.draft.stopped = True
        if not log.running:
            log.abort()
        return True

    def line_up(self, log, waiter):
        """Behind a running turn. A retry of that turn goes first."""
        waiter.placed = True
        log.line.insert(0 if waiter.key == log.draft.key else len(log.line), waiter)

    def due(self, log):
        """The waiter that goes on now, if any. One whose place was taken may just line up again."""
        for waiter in log.line.copy():
            first = waiter is log.line[0] and not log.running
            if first or not waiter.placed or log is not self.log(log.name):
                log.line.remove(waiter)
                if waiter.placed or log.answer(waiter.key):
                    return waiter
                self.line_up(log, waiter)
        return None

    def go_on(self, log, waiter):
        refuse((LeaseLost, log is not self.log(log.name)))
        return self.admit(*waiter.claim, interrupt=False)

    # Maintenance

    def rewrite(self, target, replacements):
        """Each is an entry, its new message and an expected revision. Returns how many changed."""
        log = self.log(target.name)
        changes = [each for each in replacements if each[0].message != each[1]]
        erased = target.log and any(event.seq > target.head for event in log.of("erasure"))
        refuse(
            self.stale(target),
            self.absent(target),
            (StaleTarget, erased),
            (RewriteRefused, any(entry not in log.entries for entry, _, _ in replacements)),
            (RewriteRefused, any(links(entry.message) != links(new) for entry, new, _ in changes)),
            (StaleRewrite, any(n not in (None, len(entry.revisions)) for entry, _, n in changes)),
        )
        for entry, new, _ in changes:
            entry.revisions.append(deepcopy(new))
        if changes:
            log.append("rewrite", touches=tuple(entry.seq for entry, _, _ in changes))
        return len(changes)

    def restore(self, target, entry, revision):
        self._find(target, entry, RewriteRefused, (NotFound, revision > len(entry.revisions)))
        return self.rewrite(Target(target.name), [(entry, entry.revisions[revision - 1], None)])

    def pin(self, target, entry, pinned):
        log = self._find(target, entry, RewriteRefused)
        if entry.pinned != pinned:
            entry.pinned = pinned
            log.append("rewrite")

    def retract(self, target, entry):
        log = self._find(target, entry, NotFound)
        return log.hide(entry.seq) if entry.visible else 0

    def hide(self, target, entry):
        log, is_new = self._find(target, entry, NotFound), not entry.hidden_at
        if is_new:
            log.hide_alone(entry)
        return is_new

    def pop(self, target):
        if target.name not in self.logs:
            return None
        refuse(self.stale(target))
        log = self.logs[target.name]
        for entry in log.visible(log.reset_at + 1)[-1:]:
            log.hide(entry.seq)
            return entry
        return None

    def branches(self, name, key):
        refuse((NotFound, not self.log(name).turn(key)))
        return self.log(name).branches(key)

    def switch(self, target, key):
        log = self.log(target.name)
        refuse(self.stale(target), (NotFound, not log.turn(key)))
        if not log.turn(key)[0].retracted:
            return False
        refuse((DraftBusy, log.running))
        log.abort()
        log.show(log.turn(key)[0])
        return True

    def _find(self, target, entry, error, *others):
        log = self.log(target.name)
        refuse(self.stale(target), self.absent(target), (error, entry not in log.entries), *others)
        return log

    def succeed(self, target, summary, kept):
        log = self.log(target.name)
        refuse(
            self.stale(target), self.absent(target), (NotFound, kept and kept not in log.entries)
        )
        target = target if target.log else self.target(target.name)
        [session] = [each for each in log.sessions if each.seq == target.session]
        cut = kept.seq if kept else target.head + 1
        refuse((InvalidInput, cut < session.cut))
        if (ahead := log.visible(cut)) and ahead[0].message["role"] == "tool":
            cut = max(e.seq for e in log.visible() if e.seq < cut and e.message["role"] != "tool")
        for first in log.of("compaction"):
            if (first.predecessor, first.cut, first.retracted) == (session.seq, cut, False):
                return first
        changed = any(
            event.kind == "erasure" or min(event.touches, default=cut) < cut
            for event in log.entries[target.head :]
        )
        refuse((StaleTarget, changed or log.live.seq != session.seq))
        return log.append("compaction", summary=summary, cut=cut, predecessor=session.seq)

    def reset(self, target, key):
        log = self.log(target.name)
        for first in log.of("reset"):
            if key and first.key == key:
                return first
        refuse(self.stale(target))
        self.keep(log).abort()
        return log.append("reset", key=key, cut=len(log.entries) + 2, predecessor=log.live.seq)

    def note(self, target, note, key):
        log = self.log(target.name)
        for first in log.of("note"):
            if key and first.key == key:
                return first
        refuse(self.stale(target))
        return self.keep(log).append("note", key=key, revisions=[deepcopy(note)])

    # Copies and removal

    def fork(self, target, name, through_key):
        log, child = self.log(target.name), self.log(name)
        turn = log.turn(through_key)
        through = turn[-1].seq if turn else len(log.entries)
        retry = child.parent is log and child.origin == (log.name, through)
        refuse(
            self.stale(target),
            self.absent(target),
            (InvalidInput, name == log.name or (turn and not any(each.visible for each in turn))),
            (NotFound, through_key and not turn),
            (Conflict, not retry and (child.listed or self.forks(child))),
        )
        if not retry:
            child.entries = deepcopy(log.entries[:through])
            for entry in child.entries:
                entry.id = None
            tail = [entry.seq for entry in turn if entry.retracted]
            path = (*child.path, *tail)
            if untold := [entry for entry in child.entries if entry.hidden_at > through]:
                event = child.append("retraction", touches=(untold[0].seq,), path=path)
                for entry in untold:
                    entry.hidden_at = event.seq
            if tail:
                child.append("retraction", touches=(tail[0],), path=path)
            child.parent, child.origin = log, (log.name, through)
            self.keep(child)

    def forks(self, log):
        children = [each for each in self.logs.values() if each.parent is log]
        return children + [each for child in children for each in self.forks(child)]

    def delete(self, target, forks, dry_run):
        """The keys that go, and those of the forks that survive."""
        if target.name not in self.logs:
            return set(), set()
        refuse(self.stale(target))
        log = self.logs[target.name]
        copies = {each.name for each in self.forks(log)}
        doomed = {log.name} | (copies if forks else set())
        if not dry_run:
            self.logs = {name: each for name, each in self.logs.items() if name not in doomed}
            for each in self.logs.values():
                each.parent = log.parent if each.parent is log else each.parent
        return doomed, copies - doomed

    def erase(self, text, name, dry_run):
        """The keys of the conversations that held it. Without a name, it looks in all."""
        refuse((NotFound, name and name not in self.logs))
        scope = [self.logs[name], *self.forks(self.logs[name])] if name else self.logs.values()
        return {log.name for log in scope if (deepcopy(log) if dry_run else log).erase(text)}

    # Reading

    def read(self, name, last, kinds, newest_first):
        """All that lies beyond the last entry read."""
        log = self.log(name)
        refuse((StaleCursor, last and last not in log.entries))
        entries = log.entries[::-1] if newest_first else log.entries
        beyond = entries[entries.index(last) + 1 :] if last else entries
        if kinds == "messages":
            return [entry for entry in beyond if entry.visible]
        return [entry for entry in beyond if kinds in ("all", entry.kind)]

    def window(self, name, last, budget, before_key, cost):
        """The summary, the entries, those that stand before them, and whether it is complete."""
        log = self.log(name)
        if before_key:
            refuse((NotFound, name in self.logs and not log.turn(before_key)))
            log = deepcopy(log)
            for first in log.turn(before_key)[:1]:
                log.hide(first.seq)
        summary, whole = log.live.summary, log.visible(log.live.cut)
        entries = whole if last is None else whole[max(0, len(whole) - last) :]
        if budget is not None:
            refuse((InvalidInput, cost(summary, []) > budget))
            while cost(summary, entries) > budget:
                entries = entries[1:]
        while entries and entries[0].message["role"] == "tool":
            entries = entries[1:]
        earlier = takewhile(lambda each: each not in entries, log.visible(log.reset_at + 1))
        standing = [each for each in earlier if each.pinned or each.message["role"] == "system"]
        return summary, entries, standing, entries == whole

    def search(self, words, name, current):
        return {
            (log.name, entry.seq)
            for log in ([self.log(name)] if name else self.logs.values())
            for entry in log.visible(log.reset_at + 1 if current else 1)
            if set(words) <= set((entry.message["content"] or "").split())
        }
