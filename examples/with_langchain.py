"""A LangChain agent that remembers, and whose failed request goes on when it is sent again."""

import asyncio
import sys
from typing import Any

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from engines import Host
from engines.adapters.langchain import Transcripts
from transcript import Store
from transcript.messages import role_of


@tool
def weather(city: str) -> str:
    """The weather in a city."""
    print(f"Looking up {city}.")
    return "It snows."


class Flaky(BaseChatModel):
    """It calls the tool, fails once, and then repeats the tool's result."""

    has_failed: bool = False

    @property
    def _llm_type(self) -> str:
        return "flaky"

    def bind_tools(self, *_: Any, **__: Any) -> Any:
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        if messages[-1].type == "human":
            call = {"name": "weather", "args": {"city": "Oslo"}, "id": "call-1"}
            reply = AIMessage("", tool_calls=[call])
        elif self.has_failed:
            reply = AIMessage(messages[-1].text)
        else:
            self.has_failed = True
            raise ConnectionError("cut off")
        return ChatResult(generations=[ChatGeneration(message=reply)])


async def main(location: str = "langchain.db") -> None:
    async with Store.open(location) as store, Host(store) as host:
        agent = create_agent(Flaky(), [weather], middleware=[Transcripts(host)])
        question = HumanMessage("How is the weather?", id="request-1")
        for _ in range(3):  # the same request each time
            try:
                state = await agent.ainvoke(
                    {"messages": [question]}, {"configurable": {"thread_id": "chat"}}
                )
                print(state["messages"][-1].text)
            except ConnectionError as error:
                print(f"Failed: {error}.")
        print("Stored:", *map(role_of, (await store.window("chat")).messages))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
