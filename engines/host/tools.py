"""Answering a call of one of the engine's own tools."""

from typing import Any

from engines.contract import ToolParams
from engines.errors import EngineError
from engines.host.delivery import tolerated
from engines.host.scope import Scope

UNAVAILABLE = "This tool is not available now."


async def use(
    scope: Scope, name: str, arguments: dict[str, Any] | str, replaces: str | None = None
) -> str | None:
    """The engine's answer as of `scope.target`, or None if it has no such tool or fails."""
    await scope.check()
    if any(tool.name == name for tool in scope.engine.tools):
        async with tolerated(scope):
            answer = await scope.call(
                "call_tool",
                ToolParams,
                context={"replaces": replaces},
                name=name,
                arguments=arguments,
                token_budget=min(4_000, scope.budget // 8),
            )
            if not isinstance(answer, str):
                reason = f"it returned {type(answer).__name__}, not text"
                raise EngineError(scope.engine.id, "call_tool", reason)
            return answer
    return None
