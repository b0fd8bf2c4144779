"""Playing a recorded conversation through a host, with its own replies as the model's."""

import json
from dataclasses import dataclass, field
from itertools import groupby

from tests.support.providers import Say
from tests.support.providers_strict import FAMILY_OF
from transcript.messages import dialect_of, role_of


def pi_messages(samples):
    records = _records(samples / "pi/before-compaction.jsonl")
    return [record["message"] for record in records if record["type"] == "message"]


def chat_conversations(samples):
    tau = json.loads((samples / "openai-chat/tau-airline-tasks-0-9.json").read_bytes())
    swe = json.loads((samples / "openai-chat/swe-agent-marshmallow.traj").read_bytes())
    return [each["traj"] for each in tau] + [swe["history"]]


def claude_code_messages(samples):
    records = _records(samples / "claude-code/8463c716-a2ea-4c14-9efa-87158ebd9f20.jsonl")
    return [record["message"] for record in records if record["type"] in ("user", "assistant")]


def codex_messages(samples):
    records = _records(samples / "codex/rollout-full-text.jsonl")
    return [record["payload"] for record in records if record["type"] == "response_item"]


def _records(path):
    return map(json.loads, path.read_bytes().splitlines())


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


@dataclass
class Round:
    """What a provider is to say, and the results for as many of its calls as get one."""

    say: Say
    results: list = field(default_factory=list)
    stream: bool = False


def rounds_of(steps):
    """A turn's recorded steps, for any provider to say again in its own form and sign anew."""
    read = [(dialect_of(step), step) for step in steps]
    results = {each.call_id: each.text for family, step in read for each in family.results(step)}
    for is_reply, run in groupby(read, lambda each: role_of(each[1]) == "assistant"):
        run = list(run)
        calls = [call for family, step in run for call in family.calls(step)]
        text = "".join(family.text(step) for family, step in run).strip()
        if is_reply and (text or calls):
            thinking = "".join(family.thinking(step) for family, step in run) or "Next."
            asked = [(call.name, _as_object(call.arguments)) for call in calls]
            answers = [results[call.id] for call in calls if call.id in results]
            yield Round(Say(text, asked, thinking), answers)


def _as_object(arguments):
    return arguments if isinstance(arguments, dict) else {"input": arguments}


async def by_call_model(turn, send):
    await turn.call_model(lambda context: send(**context.request()))


async def by_own_loop(turn, send):
    while True:
        context = await turn.assemble()
        try:
            response = await send(**context.request())
        except Exception as error:
            if not await turn.recover(error):
                raise
        else:
            return await turn.add(response)


async def play(host, providers, key, opening, rounds, *, model, loop=by_call_model, **options):
    """One turn against a strict provider. If the rounds leave it unfinished, it is aborted."""
    dialect = FAMILY_OF[model].dialect
    async with host.turn(key, opening, model=model, dialect=dialect, **options) as turn:
        for each in rounds:
            say = each.say
            assert not turn.done, "the turn ended before its final reply"

            def send(each=each, **request):
                beta = bool(each.say.summary)  # only the beta types have compaction blocks
                return providers.ask(model, stream=each.stream, beta=beta, **request)

            providers.script.append(say)
            await loop(turn, send)
            assert not providers.script, "the provider was not asked"
            pending = turn.pending_calls
            handed_out = [(call.name, call.arguments) for call in pending]
            assert handed_out == ([] if say.cut_short else list(say.calls))
            for call, result in zip(pending, each.results, strict=False):
                await turn.add_result(call, result(call) if callable(result) else result)
            if turn.pending_calls:
                break
        if not turn.done:
            await turn.abort()
    return turn
