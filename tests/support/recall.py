"""What a model can learn through the lossless engine's tools."""

import re

from engines.testing import ScriptedModel, tool_call

SUMMARY_ID = re.compile(r"\[Summary (s(\d+)-(\d+))")


async def ask(host, tool, key="chat", **arguments):
    """A tool's answer as the model is next sent it, in a turn that is then discarded."""
    async with host.turn(key, "Look it up.", advancement_key="look") as turn:
        await turn.call_model(ScriptedModel(tool_call(tool, arguments)))
        answer = (await turn.assemble()).messages[-1]["content"]
        await turn.discard()
    return answer


async def pages(host, tool, key="chat", **arguments):
    found = [await ask(host, tool, key, **arguments)]
    while more := re.search(r'cursor "([\d:]+)"\.\]$', found[-1]):
        found.append(await ask(host, tool, key, **arguments, cursor=more[1]))
    return found


def covered(context):
    """The positions in the log that a context's summaries stand for."""
    ranges = SUMMARY_ID.findall(context.messages[0]["content"])
    return {seq for _, first, last in ranges for seq in range(int(first), int(last) + 1)}


def is_shown(entry, context):
    """Whole, by itself or joined to the summary before it."""
    joined = context.messages[0]["content"].endswith(f"\n\n{entry.message['content']}")
    return joined or entry.message in context.messages
