"""A scripted chat model for LangChain, and a part for a child that dies in an agent's run."""

import json
import os
import signal
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool

from engines import Host
from engines.adapters.langchain import Transcripts
from transcript import Store

CHAT = {"configurable": {"thread_id": "chat"}}


class Script(BaseChatModel):
    """Each reply is text, a message, an exception to raise, or a function that gives one."""

    replies: Any
    requests: Any
    offered: Any = ()
    model_name: str = "scripted"
    _llm_type = "scripted"

    def __init__(self, *replies):
        super().__init__(replies=list(replies), requests=[])

    def said(self):
        return [message.text for message in self.requests[-1]]

    def bind_tools(self, tools, **_):
        self.offered = [convert_to_openai_tool(tool)["function"]["name"] for tool in tools]
        return self

    def _next(self, messages):
        self.requests.append(messages)
        reply = self.replies.pop(0)
        reply = reply() if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        return AIMessage(reply) if isinstance(reply, str) else reply

    def _generate(self, messages, *_, **__):
        return ChatResult(generations=[ChatGeneration(message=self._next(messages))])

    def _stream(self, messages, *_, **__):
        """A reply may also be an iterator of its pieces."""
        reply = self._next(messages)
        for text in [reply.text] if isinstance(reply, AIMessage) else reply:
            asked = getattr(reply, "tool_calls", ())
            chunks = [{**call, "args": json.dumps(call["args"])} for call in asked]
            yield ChatGenerationChunk(message=AIMessageChunk(text, tool_call_chunks=chunks))


def calls(*names, **arguments):
    return AIMessage("", tool_calls=[{"name": n, "args": arguments, "id": n} for n in names])


def asking(text, key="r"):
    return {"messages": [{"role": "user", "content": text, "id": key}]}


async def die_in_a_run(_, location, moment):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def look():
        """Look."""
        return die() if moment == "tool" else "seen"

    async with Store.open(location) as store, Host(store, lease=0.5) as host:
        agent = create_agent(Script(calls("look"), die), [look], middleware=[Transcripts(host)])
        await agent.ainvoke(asking("go"), CHAT)
