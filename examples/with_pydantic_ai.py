"""A pydantic-ai agent that remembers, with each run stored once under its id."""

import asyncio
import os
import sys

from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from engines import Host
from engines.adapters.pydantic_ai import Transcripts
from transcript import Store


def counting(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
    return ModelResponse([TextPart(f"Messages that I see: {len(messages)}.")])


async def main(location: str = "pydantic.db") -> None:
    async with Store.open(location) as store, Host(store) as host:
        agent = Agent(FunctionModel(counting), capabilities=[Transcripts(host)])
        for run_id, prompt in (("run-1", "Hello"), ("run-2", "Again"), ("run-1", "Hello")):
            result = await agent.run(prompt, conversation_id="chat", run_id=run_id)
            print(run_id, result.output)
        print("Stored:", len((await store.window("chat")).messages))


if __name__ == "__main__":
    os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
    asyncio.run(main(*sys.argv[1:2]))
