"""LangGraph's checkpointers, at one checkpoint a turn. A real run of a graph writes more."""

from importlib import import_module
from typing import Annotated, Any

from benchmarks.contenders.base import POOL, Contender
from benchmarks.workload import Turn


class Default(Contender):
    name, distribution = "lg-default", "langgraph"
    seed_turns = 10**9  # each write stores the whole history again

    def channel(self) -> Any:
        return import_module("langgraph.graph").add_messages

    def empty_graph(self) -> Any:
        fields = {"messages": Annotated[list, self.channel()]}
        state = import_module("typing").TypedDict("State", fields)
        return import_module("langgraph.graph").StateGraph(state)

    async def open(self) -> None:
        saver = await self._saver()
        await saver.setup()
        graph = self.empty_graph()
        graph.add_node("agent", lambda state: {})
        graph.add_edge(import_module("langgraph.graph").START, "agent")
        self.graph = graph.compile(checkpointer=saver)

    async def _saver(self) -> Any:
        enter = self.cleanup.enter_async_context
        if not self.on_postgres:
            saver = import_module("langgraph.checkpoint.sqlite.aio").AsyncSqliteSaver
            return await enter(saver.from_conn_string(self.location))
        rows = import_module("psycopg.rows").dict_row
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": rows}
        pool = import_module("psycopg_pool").AsyncConnectionPool(
            self.location, max_size=POOL, kwargs=options, open=False
        )
        saver = import_module("langgraph.checkpoint.postgres.aio").AsyncPostgresSaver
        return saver(await enter(pool))

    async def commit(self, key: str, turn: Turn) -> None:
        update = {"messages": [dict(message) for message in turn]}
        await self.graph.aupdate_state({"configurable": {"thread_id": key}}, update, "agent")

    async def load(self, key: str, last: int | None = None) -> list[Any]:
        state = await self.graph.aget_state({"configurable": {"thread_id": key}})
        messages: list[Any] = state.values.get("messages", [])  # there is no partial read
        return messages[-last:] if last else messages

    def gist(self, loaded: Any) -> str:
        return str(loaded.content or loaded.tool_calls[0]["id"])


class Delta(Default):
    """`DeltaChannel`, which stores the writes and only now and then a snapshot."""

    name = "lg-delta"

    def channel(self) -> Any:
        convert = import_module("langchain_core.messages").convert_to_messages

        def append(state: list[Any], writes: list[list[Any]]) -> list[Any]:
            old = convert(state) if state and isinstance(state[0], dict) else state
            return [*old, *convert([each for write in writes for each in write])]

        return import_module("langgraph.channels").DeltaChannel(append)
