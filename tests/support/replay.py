"""Playing a recorded conversation through a host, with its own replies as the model's."""

import json

from transcript.messages import role_of


def pi_messages(samples):
    lines = (samples / "pi/before-compaction.jsonl").read_bytes().splitlines()
    return [record["message"] for record in map(json.loads, lines) if record["type"] == "message"]


def chat_conversations(samples):
    tau = json.loads((samples / "openai-chat/tau-airline-tasks-0-9.json").read_bytes())
    swe = json.loads((samples / "openai-chat/swe-agent-marshmallow.traj").read_bytes())
    return [each["traj"] for each in tau] + [swe["history"]]


def turns_of(messages):
    """Each as its input and its steps."""
    turns = []
    for message in messages:
        is_input = role_of(message) in ("system", "user")
        if not turns or (is_input and turns[-1][1]):
            turns.append(([], []))
        turns[-1][0 if is_input else 1].append(message)
    return turns


async def replay(host, key, messages, each_request):
    """Awaits `each_request(context, messages so far)` before each reply. Returns how many."""
    said, requests = [], 0
    for number, (opening, steps) in enumerate(turns_of(messages)):
        async with host.turn(key, opening, advancement_key=f"turn-{number}") as turn:
            said += opening
            for step in steps:
                if role_of(step) == "assistant":
                    await each_request(await turn.assemble(), said)
                    requests += 1
                await turn.add(step)
                said.append(step)
            turn.finish()
    return requests
