"""A whole turn through a graph of LangGraph: the model's node, the tool's, and the model's again.

With `durability="sync"` each step's checkpoint is awaited before the next step begins. The default
stores it while the next step runs.
"""

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from benchmarks.contenders.base import WrongAnswer
from benchmarks.contenders.langgraph import Default
from benchmarks.workload import Turn


@dataclass
class _Script:
    replies: Turn
    sent: list[Any] = field(default_factory=list)


def build(contender: Default) -> Any:
    """On the contender's checkpointer. Plain functions cost it less than `ToolNode` would."""
    graphs = import_module("langgraph.graph")

    async def model(state: Any, runtime: Any) -> Any:
        runtime.context.sent = state["messages"]
        return {"messages": [dict(runtime.context.replies.pop(0))]}

    async def tool(state: Any, runtime: Any) -> Any:
        return {"messages": [dict(runtime.context.replies.pop(0))]}

    async def route(state: Any) -> Any:
        return "tool" if state["messages"][-1].tool_calls else graphs.END

    graph = contender.empty_graph()
    graph.add_node("model", model)
    graph.add_node("tool", tool)
    graph.add_edge(graphs.START, "model")
    graph.add_conditional_edges("model", route)
    graph.add_edge("tool", "model")
    return graph.compile(checkpointer=contender.graph.checkpointer)


async def play(graph: Any, key: str, turn: Turn) -> list[Any]:
    """Returns the messages that its last model call was sent."""
    script, config = _Script(turn[1:]), {"configurable": {"thread_id": key}}
    await graph.ainvoke({"messages": [dict(turn[0])]}, config, context=script, durability="sync")
    if script.replies:
        raise WrongAnswer("The graph took other steps than the script's.")
    return script.sent
