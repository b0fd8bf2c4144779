"""The turns that a cluster commits, and the consumers that apply them.

Turns come in lanes. A lane's next key is begun only once its last was acknowledged, and two hosts
race for each. Every message names its key and its author, so that no two attempts look alike.
"""

import asyncio
import json
import zlib

from engines import ContextEngine, EngineInfo
from tests.faults.history import digest, record
from tests.support.messages import calls, reply, result, user
from transcript.messages import text_of

PREFIX = "chat/"
DIRECT = "commit_turn"  # begins the author of a turn that had no draft
STEERING = "steering"  # what a steering message names in the place of a key
JOB, ENGINE = "job:tally", "engine:ledger"


def chats(count):
    return [f"{PREFIX}{n}" for n in range(count)]


CHATS = chats(3)  # in a cluster's process, that cluster's


def key_of(lane, number):
    return f"{lane}-{number}"


def place_of(key):
    lane, number = map(int, key.split("-"))
    return lane, number


def chat_of(key):
    return CHATS[zlib.crc32(key.encode()) % len(CHATS)]


def length_of(key):
    """A question, up to two calls with their results, and an answer. Steering may add answers."""
    return 2 + 2 * (place_of(key)[1] % 3)


def message(key, position, author):
    """The position counts only the turn's own messages."""
    if position == 0:
        return user(f"{key} 0 asked")
    label = f"{key} {position} {author}"
    if position >= length_of(key) - 1:
        return reply(label)
    if position % 2:
        return {**calls(f"call_{position}"), "content": label}
    return result(f"call_{position - 1}", label + " and so on" * 40)


def item(key, position, author):
    """The same message, as an item of OpenAI's Responses."""
    said, call = message(key, position, author), {"call_id": f"call_{key}_{(position - 1) // 2}"}
    if said["role"] == "tool":
        return {"type": "function_call_output", "output": said["content"], **call}
    if "tool_calls" in said:
        arguments = json.dumps({"label": said["content"]})
        return {"type": "function_call", "name": "read", "arguments": arguments, **call}
    return {"type": "message", **said}


def as_chat(item):
    """Enough of an item for `label_of`."""
    is_call = item.get("type") == "function_call"
    return {"content": json.loads(item["arguments"])["label"] if is_call else text_of(item)}


def label_of(message):
    """The key, position and author that a message names."""
    key, position, author = message["content"].split()[:3]
    return key, int(position), author


def steering(number, speaker):
    return f"{STEERING} {number} {speaker}"


def is_steering(message):
    return label_of(message)[0] == STEERING


def own(messages):
    return [each for each in messages if not is_steering(each)]


async def give_number(state, key):
    """Number the turns as they first come. One that comes twice leaves a gap in the numbers."""
    number = await state.get("tally", 0) + 1
    state.put("tally", number)
    state.put(f"number/{key}", number)


async def think(chat, consumer, seq):
    """Where a consumer spends its time, holding its lease."""
    await asyncio.sleep(0)


async def tally(turn, lease):
    await think(lease.target.session_key, JOB, turn.entries[-1].seq)
    await give_number(lease.state, turn.advancement_key)
    record("applied")


class Ledger(ContextEngine):
    """Keeps a tally too, and a digest of each turn, which a rewrite has it make again."""

    info = EngineInfo(id="ledger", name="Ledger")

    async def commit_turn(self, params):
        state, key = params.state, params.advancement_key
        await think(params.session_key, ENGINE, params.terminal.raw_seq)
        await give_number(state, key)
        source = (params.admission.raw_seq, params.terminal.raw_seq)
        state.put(f"turn/{key}", digest(params.messages), source=source)
        return {"status": "committed"}
