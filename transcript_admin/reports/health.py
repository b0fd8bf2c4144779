"""What the store shows to be wrong with work, workers, drafts and engines, and what to do."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from transcript import Consumer, Draft, Json, Model, Notice, Store
from transcript_admin.text import counted

Level = Literal["fault", "warning", "note"]

MOST = 1000  # consumers, and waiting drafts, looked at
LISTED = 50  # of what is in good order, with one more to show that there are others
_LEVELS: list[Level] = ["fault", "warning", "note"]
_WORKERS_ONLY = ("job:", "feed:")  # hosts do the rest too


@dataclass(slots=True)
class Finding(Model):
    """A fault needs someone, a warning may not, and a note tells of what is over."""

    level: Level
    topic: Literal["config", "engine", "memory", "quarantine", "consumer", "worker", "draft"]
    text: str
    advice: str
    details: Json = field(default_factory=dict)


@dataclass(slots=True)
class Health:
    """The findings, the gravest first, and what they were made from."""

    findings: list[Finding]
    quarantines: list[Notice]
    workers: list[Notice]
    failing: list[Consumer]
    due: list[Consumer]
    waiting: list[Draft]


async def examine(store: Store, prefix: str = "") -> Health:
    """`prefix` narrows the work and the drafts to keys that begin with it."""
    quarantines = await store.notices.list("quarantine")
    workers = sorted(await store.notices.list("worker"), key=lambda worker: not worker.live)
    failing = await store.consumers.failing(prefix=prefix, limit=MOST)
    # Work that no one will do may stand behind a long line of work that someone will.
    reach = LISTED + 1 if all(worker.live for worker in workers) else MOST
    work = await store.work.list(prefix=prefix, limit=len(failing) + reach)
    due = [each for each in work if not each.failures]
    waiting = await drafts(store, prefix, running=False, limit=MOST)
    findings = [
        *map(_quarantine, quarantines),
        *_unserved(due, workers, len(due) >= reach),
        *map(_consumer, failing),
        *map(_idle, waiting),
    ]
    if len(failing) == MOST:  # a parked one may be among the rest
        text = f"{MOST:,} or more consumers are failing."
        findings.insert(0, Finding("fault", "consumer", text, "List them with `transcript jobs`."))
    if len(waiting) == MOST:
        text = f"{MOST:,} or more drafts are waiting."
        findings.append(Finding("warning", "draft", text, "List them with `transcript drafts`."))
    return Health(by_level(findings), quarantines, workers, failing, due, waiting)


def by_level(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _LEVELS.index(finding.level))


async def drafts(store: Store, beginning: str, *, running: bool, limit: int) -> list[Draft]:
    """Without their messages, so any beginning of a key will do, and many fit in memory."""
    exact = await store.drafts.get(beginning) if beginning else None
    found, after = [exact] if exact and exact.running == running else [], beginning
    while len(found) < limit:
        page = await store.drafts.list(after=after, running=running, limit=LISTED + 1)
        ours = [each for each in page if each.session_key.startswith(beginning)]
        found += (replace(each, messages=[], steering=[], partial="") for each in ours)
        if len(ours) <= LISTED:
            break
        after = ours[-1].session_key
    return found[:limit]


def _quarantine(notice: Notice) -> Finding:
    facts = notice.details
    text = (
        f"{facts.get('engine_id')!r} failed in {facts.get('operation')} in {_process(notice)}: "
        f"{str(facts.get('reason')).rstrip('.')}."
    )
    if notice.live:
        return Finding("fault", "quarantine", text, "Repair it and restart that host.", facts)
    advice = "If it was repaired, do nothing: this goes after a day."
    return Finding("note", "quarantine", f"{text} That host has ended.", advice, facts)


def _unserved(due: list[Consumer], workers: list[Notice], more: bool) -> Iterator[Finding]:
    """Due work that no live worker takes, by the newest worker that did."""
    left: dict[str | None, list[Consumer]] = {}
    for each in due:
        last = next((worker for worker in workers if _serves(worker, each)), None)
        orphaned = not last.live if last else each.name.startswith(_WORKERS_ONLY)
        if orphaned and not each.running:
            left.setdefault(last.name if last else None, []).append(each)
    for name, work in left.items():
        names = sorted({each.name for each in work})
        where = counted(len({each.session_key for each in work}), "conversation")
        text = f"Work is due for {', '.join(names)} in {'at least ' * more}{where}"
        if worker := next((each for each in workers if each.name == name), None):
            text += (
                f", and its worker has ended: {_process(worker)} last reported at "
                f"{worker.posted_at:%F %T} UTC."
            )
            advice = "See that process's log for why, and start `transcript worker` again."
            yield Finding("fault", "worker", text, advice, worker.details)
        else:
            advice = (
                "Start a worker that runs it or, if it is no longer wanted, run "
                f"`transcript jobs --name {shlex.quote(names[0])} --forget`."
            )
            text += ", and no worker has reported for it in the last day."
            yield Finding("warning", "worker", text, advice, {"consumers": names})


def _serves(worker: Notice, work: Consumer) -> bool:
    prefix = "" if work.name == "index" else worker.details.get("prefix", "")
    return work.name in worker.details.get("consumers", ()) and work.session_key.startswith(prefix)


def _process(notice: Notice) -> str:
    return f"process {notice.details.get('process')} on {notice.details.get('machine')}"


def _consumer(consumer: Consumer) -> Finding:
    text = (
        f"{consumer.name} in {consumer.session_key!r} is "
        f"{'parked' if consumer.parked else 'failing'}, {consumer.lag:,} entries behind: "
        f"{(consumer.error or '').rstrip('.')}."
    )
    if consumer.parked:
        advice = (
            f"Repair it, then run `transcript jobs {shlex.quote(consumer.session_key)} --retry`."
        )
        return Finding("fault", "consumer", text, advice, consumer.to_json())
    advice = "It will be tried again. Repair a cause that lasts, or it will be parked."
    return Finding("warning", "consumer", text, advice, consumer.to_json())


def _idle(draft: Draft) -> Finding:
    text = (
        f"Turn {draft.advancement_key!r} in {draft.session_key!r} has been idle since "
        f"{draft.updated_at:%F %R} UTC."
    )
    advice = (
        f"Resume it, or end it with `transcript drafts {shlex.quote(draft.session_key)} --abort`. "
        "The next turn would abort it too."
    )
    details = {"session_key": draft.session_key, "advancement_key": draft.advancement_key}
    details["updated_at"] = draft.updated_at.isoformat()
    return Finding("warning", "draft", text, advice, details)
