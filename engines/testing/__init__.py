"""For testing agents and engines with no provider: a scripted model, and a conformance suite."""

from engines.testing.conformance import EngineConformance
from engines.testing.model import ScriptedModel, tool_call

__all__ = ["EngineConformance", "ScriptedModel", "tool_call"]
