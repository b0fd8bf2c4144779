"""Our store and its peers behind one interface.

Each runs with its own defaults and its cheapest public way to store a whole turn. Peers are
imported by name when opened, so the rest works without the `bench` extra.
"""

import os

from benchmarks.contenders import adk, langgraph, openai_agents
from benchmarks.contenders.base import Contender
from benchmarks.contenders.ours import Ours

__all__ = ["PEERS", "Contender", "Ours"]

os.environ.update(  # no peer may send traces anywhere
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
)

PEERS: tuple[type[Contender], ...] = (
    openai_agents.SQLite,
    openai_agents.AsyncSQLite,
    openai_agents.AdvancedSQLite,
    openai_agents.SQLAlchemy,
    langgraph.Default,
    langgraph.Delta,
    adk.SQLite,
    adk.Database,
)
