"""What is wrong with a deployment: with this machine's plugins, and with the store's health."""

from collections.abc import Iterator
from dataclasses import dataclass

from engines.errors import ConfigError
from engines.host.host import Host
from engines.plugins.choice import Plugins
from engines.plugins.config import Config, File, load_config
from engines.plugins.documents import closest
from engines.plugins.slots import EngineStatus
from transcript import Model, Store
from transcript_admin.reports.health import Finding, by_level, examine
from transcript_admin.reports.plugins import listing

_MEND = "Correct the configuration or the plugin, and restart the hosts."
_CHOOSE = "If that is not meant, change it with `transcript plugins`."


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
        findings.append(Finding("fault", "config", str(error), _MEND))
    else:
        host = Host(store, config=loaded, agent_dir=agent_dir, workspace_dir=workspace_dir)
        async with host:
            status = await host.status()
        findings += [*_slots(loaded, status), *_entries(loaded)]
    findings = by_level([*findings, *(await examine(store)).findings])
    return Diagnosis(all(finding.level != "fault" for finding in findings), status, findings)


def _slots(config: Config, status: EngineStatus) -> Iterator[Finding]:
    if status.reason:
        text = f"{status.active} serves turns: {status.reason.rstrip('.')}."
        if status.fault:
            yield Finding("fault", "engine", text, _MEND)
        else:
            yield Finding("warning", "engine", text, _CHOOSE)
    if status.memory_error:
        text = f"{status.memory!r} is not used, {status.memory_error.rstrip('.')}."
        yield Finding("fault", "memory", text, _MEND)
    if (memory := config.slot("memory")) and (off := Plugins(config).why_off("memory", memory)):
        yield Finding("warning", "memory", f"{off}.", _CHOOSE)


def _entries(config: Config) -> Iterator[Finding]:
    """An entry for an unknown id may be the application's own plugin, so only a near miss shows."""
    rows = listing(config)
    problems = {row.id: row.problem for row in rows if row.problem}
    for id in sorted(problems.keys() - {row.id for row in rows if row.selected}):
        yield Finding(
            "warning",
            "config",
            f"{id!r} cannot be used: {problems[id]}",
            "Repair it before you select it.",
        )
    known = {row.id for row in rows}
    for id in sorted(config.plugins.entries.keys() - known):
        if meant := closest(id, known):
            text = f"plugins.entries.{id} names no installed plugin."
            yield Finding("warning", "config", text, f"Did you mean {meant}?")
