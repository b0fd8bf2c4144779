"""An OpenAI Agents run that fails and is retried: one user message, and no tool run twice."""

import asyncio
import sys

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from engines import Host, Turn
from engines.adapters.openai_agents import TranscriptSession
from transcript import Store
from transcript.messages import role_of


@function_tool
def weather(city: str) -> str:
    print(f"Looking up {city}.")
    return "snow"


async def ask(host: Host, agent: Agent, question: str, key: str) -> Turn:
    session = TranscriptSession("chat", host)
    agent = agent.clone(tools=[*agent.tools, *await session.tools()])
    config = session.run_config(RunConfig(tracing_disabled=True))
    async with session.turn(question, advancement_key=key) as turn:
        while not turn.done:  # again, if a message has steered it meanwhile
            await Runner.run(agent, question, session=session, run_config=config)
    return turn


async def main(location: str = "agents.db") -> None:
    call = function_call("weather", {"city": "Oslo"}, call_id="call_0")
    model = ScriptedModel([[call], ConnectionError("cut off"), [assistant_message("It snows.")]])
    agent = Agent(name="Forecaster", model=model, tools=[weather])
    async with Store.open(location) as store, Host(store, "lossless") as host:
        for _ in range(3):
            try:
                turn = await ask(host, agent, "How is Oslo?", "turn-1")
            except ConnectionError as error:
                print(f"Failed: {error}.")
            else:
                print(turn.result and turn.result.status, turn.reply)
        print("Stored:", *map(role_of, (await store.window("chat")).messages))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
