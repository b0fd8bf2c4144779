"""The same work through the `Session` interface of openai-agents, on both sides."""

from dataclasses import dataclass, replace

from benchmarks.bench import Bench
from benchmarks.contenders import Contender, openai_agents
from benchmarks.lines import Line
from benchmarks.scenarios import commits, reads


@dataclass(frozen=True)
class _ThroughSessions(Bench):
    @property
    def kinds(self) -> list[type[Contender]]:
        peer = openai_agents.SQLAlchemy if self.server else openai_agents.SQLite
        return [openai_agents.Transcript, *([peer] if peer in self.peers else [])]

    def target(self, *, sqlite: float, postgres: float) -> float:
        return super().target(sqlite=2, postgres=3)


async def through_the_sdk(bench: Bench) -> list[Line]:
    sessions = _ThroughSessions(bench.folder, bench.server, bench.peers, bench.quick)
    lines = await reads.read_then_commit(sessions) + await commits.many_at_once(sessions)
    return [replace(line, name=f"as a Session: {line.name}") for line in lines]
