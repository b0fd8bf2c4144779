"""The plugins that a configuration can see. None is imported."""

from dataclasses import dataclass

from engines.plugins import discovery
from engines.plugins.choice import Plugins
from engines.plugins.config import Config
from engines.plugins.registry import KINDS, UNSELECTED, Kind
from transcript import Model


@dataclass(slots=True)
class PluginRow(Model):
    id: str
    kind: Kind
    selected: bool
    enabled: bool
    origin: str | None
    location: str | None
    problem: str | None


def listing(config: Config) -> list[PluginRow]:
    """A selected plugin is listed even if it is missing."""
    rows, plugins = [], Plugins(config)
    for kind in KINDS:
        selected, known = config.slot(kind) or UNSELECTED[kind], discovery.available(config, kind)
        for id in sorted({*known, selected} - ({UNSELECTED[kind]} - {*known})):
            found = known.get(id)
            origin, location = (found.origin, found.location) if found else (None, None)
            problem = found.problem if found else "not installed"
            enabled = plugins.why_off(kind, id) is None
            rows.append(PluginRow(id, kind, id == selected, enabled, origin, location, problem))
    return rows
