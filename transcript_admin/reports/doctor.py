"""What is wrong with a deployment's engines and work. A fault needs someone; a warning may not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from engines.errors import ConfigError
from engines.host.host import Host
from engines.plugins.choice import Plugins
from engines.plugins.config import Config, File, load_config
from engines.plugins.documents import closest
from engines.plugins.slots import EngineStatus
from transcript import Consumer, Draft, Json, Model, Notice, Store
from transcript_admin.reports.plugins import listing

MOST = 1000  # consumers, and drafts, looked at


@dataclass(slots=True)
class Finding(Model):
    level: Literal["fault", "warning"]
    topic: Literal["config", "engine", "memory", "quarantine", "consumer", "draft"]
    text: str
    details: Json = field(default_factory=dict)


@dataclass(slots=True)
class Diagnosis(Model):
    """`status` is None if the configuration cannot be read. Faults come first."""

    ok: bool
    status: EngineStatus | None
    findings: list[Finding]


async def diagnose(
    store: Store,
    config: File | None = None,
    *,
    agent_dir: File | None = None,
    workspace_dir: File | None = None,
) -> Diagnosis:
    """Makes the selected plugins, as a host would. Give it a read-only store."""
    status, findings = None, []
    try:
        loaded = load_config(config)
    except ConfigError as error:
        findings.append(Finding("fault", "config", str(error)))
    else:
        host = Host(store, config=loaded, agent_dir=agent_dir, workspace_dir=workspace_dir)
        async with host:
            status = await host.status()
        findings += [*_slots(loaded, status), *_entries(loaded)]
    findings += map(_quarantine, await store.notices.list("quarantine"))
    consumers = await store.consumers.failing(limit=MOST)
    findings += map(_consumer, consumers)
    if len(consumers) == MOST:  # a parked one may be among the rest
        findings.append(Finding("fault", "consumer", f"{MOST:,} or more consumers are failing."))
    findings += await _drafts(store)
    findings.sort(key=lambda finding: finding.level != "fault")
    return Diagnosis(all(finding.level != "fault" for finding in findings), status, findings)


def _slots(config: Config, status: EngineStatus) -> Iterator[Finding]:
    if status.reason:
        text = f"{status.active} serves turns: {status.reason.rstrip('.')}."
        yield Finding("fault" if status.fault else "warning", "engine", text)
    if status.memory_error:
        text = f"{status.memory!r} is not used, {status.memory_error.rstrip('.')}."
        yield Finding("fault", "memory", text)
    if (memory := config.slot("memory")) and (off := Plugins(config).why_off("memory", memory)):
        yield Finding("warning", "memory", f"{off}.")


def _entries(config: Config) -> Iterator[Finding]:
    """An entry for an unknown id may be the application's own plugin, so only a near miss shows."""
    rows = listing(config)
    problems = {row.id: row.problem for row in rows if row.problem}
    for id in sorted(problems.keys() - {row.id for row in rows if row.selected}):
        yield Finding("warning", "config", f"{id!r} cannot be used: {problems[id]}")
    known = {row.id for row in rows}
    for id in sorted(config.plugins.entries.keys() - known):
        if meant := closest(id, known):
            text = f"plugins.entries.{id} names no installed plugin. Did you mean {meant}?"
            yield Finding("warning", "config", text)


def _quarantine(notice: Notice) -> Finding:
    facts = notice.details
    text = (
        f"{facts.get('engine_id')!r} failed in {facts.get('operation')} in process "
        f"{facts.get('process')} on {facts.get('machine')}: {str(facts.get('reason')).rstrip('.')}."
    )
    if notice.live:
        return Finding("fault", "quarantine", f"{text} Repair it and restart that host.", facts)
    return Finding("warning", "quarantine", f"{text} That host has ended.", facts)


def _consumer(consumer: Consumer) -> Finding:
    text = (
        f"{consumer.name} in {consumer.session_key!r} is "
        f"{'parked' if consumer.parked else 'failing'}, {consumer.lag:,} entries behind: "
        f"{(consumer.error or '').rstrip('.')}."
    )
    if consumer.parked:
        text += " Repair it, then run `transcript jobs --retry`."
    return Finding("fault" if consumer.parked else "warning", "consumer", text, consumer.to_json())


async def _drafts(store: Store) -> list[Finding]:
    """In small pages, since each draft comes with its messages."""
    findings: list[Finding] = []
    after, size = "", 50
    for _ in range(MOST // size):
        page = await store.drafts.list(after=after, limit=size)
        findings += (_idle(draft) for draft in page if not draft.running)
        if len(page) < size:
            return findings
        after = page[-1].session_key
    return [*findings, Finding("warning", "draft", f"Only the first {MOST:,} drafts were checked.")]


def _idle(draft: Draft) -> Finding:
    text = (
        f"Turn {draft.advancement_key!r} in {draft.session_key!r} has been idle since "
        f"{draft.updated_at:%F %R} UTC. Resume it, or the next turn will abort it."
    )
    details = {"session_key": draft.session_key, "advancement_key": draft.advancement_key}
    return Finding("warning", "draft", text, details | {"updated_at": draft.updated_at.isoformat()})
