"""A tour of what survives a crash. It needs no key and no network: the model is scripted.

`python examples/demo.py [PATH_OR_URL]` keeps the store, if given one, for `transcript show`.
"""

import asyncio
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from engines import Context, Host, Turn
from engines.testing import ScriptedModel, tool_call
from transcript import Message, Replacement, Store
from transcript.messages import text_of

LOG = "\n".join(f"12:00:{n % 60:02} worker-{n % 7} retried job {4000 + n}" for n in range(90))
FIRST_TURN: list[Message] = [
    {"role": "user", "content": "Why did last night's deploy fail?"},
    tool_call("read_file", {"path": "logs/deploy.log"}),
    {"role": "tool", "tool_call_id": "call_0", "content": f"{LOG}\nERR_4021 disk full"},
    {"role": "assistant", "content": "The disk filled up (ERR_4021)."},
]
REQUEST = "Find what is filling the disk under /var/cache."


def say(label: str, text: object) -> None:
    print(f"   {label:<22}{text}")


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


async def in_a_process(role: str, location: str) -> None:
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, location, role)
    status = await process.wait()
    if status != -signal.SIGKILL:
        raise SystemExit(f"The {role} ended with status {status} before it could be killed.")
    say(f"the {role}", "was killed with SIGKILL")


async def doomed_writer(store: Store) -> None:
    await store.commit_turn("ops", FIRST_TURN, advancement_key="turn-1")
    die()  # before it can tell anyone that the turn is stored


async def show_the_store(store: Store, location: str) -> None:
    print("1. A writer dies before it can pass on the answer, and its turn is retried")
    await in_a_process("writer", location)
    retry = await store.commit_turn("ops", FIRST_TURN, advancement_key="turn-1")
    say("the retry", retry.status)
    page = await store.read("ops")
    say("messages stored", len(page.entries))

    print("\n2. A reader resumes from its cursor")
    second = [
        {"role": "user", "content": "Free some space and deploy again."},
        {"role": "assistant", "content": "Deployed."},
    ]
    latest = await store.commit_turn("ops", second, advancement_key="turn-2", after_key="turn-1")
    for entry in (await store.read("ops", page.cursor)).entries:
        say(f"new entry {entry.seq}", text_of(entry.message))

    print("\n3. A bulky tool result is rewritten in place")
    bulky = page.entries[2]
    shorter = {**bulky.message, "content": "ERR_4021 disk full"}
    rewrite = Replacement(bulky.id, shorter, expected_revision=bulky.revision)
    say("bytes freed", (await store.rewrite_transcript_entries("ops", [rewrite])).bytes_freed)
    say("revisions kept", len(await store.revisions("ops", bulky.id)))

    print("\n4. A successor puts a summary in place of the first turn")
    await store.create_successor(
        (await store.window("ops")).target,
        summary="The deploy failed with ERR_4021 because the disk was full.",
        first_kept_entry_id=latest.entries[0].id,
    )
    window = await store.window("ops", token_budget=8_000)
    say("summary", window.summary)
    say("window", f"{len(window.messages)} messages, {window.tokens} tokens")
    say("still in the log", f"{len((await store.read('ops')).entries)} messages")


async def run_agent(
    host: Host, key: str, request: str, model: Any, *, doomed: bool = False
) -> Turn:
    """The whole agent loop. Running it again with the same key is always safe."""
    async with host.turn("agent", request, advancement_key=key) as turn:
        while not turn.done:
            for call in turn.pending_calls:
                if doomed and call.name == "list_files":
                    die()
                await turn.add_result(call, LOG)
            await turn.call_model(model)
    return turn


async def doomed_agent(store: Store) -> None:
    model = ScriptedModel(tool_call("disk_usage"), tool_call("list_files", call_id="call_1"))
    async with Host(store, "legacy", lease=1) as host:
        await run_agent(host, "turn-1", REQUEST, model, doomed=True)


async def show_the_host(store: Store, location: str) -> None:
    print("\n5. An agent is killed in mid-turn, and another process takes the turn up")
    await in_a_process("agent", location)
    draft = await store.drafts.get("agent")
    say("its draft holds", f"{len(draft.messages) if draft else 0} messages")
    async with Host(store, "legacy", context_window=32_000) as host:
        model = ScriptedModel("Old build caches. I suggest removing them.")
        turn = await run_agent(host, "turn-1", REQUEST, model)
        say(
            "resumed",
            f"{len(model.contexts)} more model call, {len(turn.messages)} messages stored",
        )

        print("\n6. The provider's window proves smaller than the host was told")
        for number in range(2, 8):
            call = tool_call("read_file", {"path": f"logs/worker-{number}.log"})
            model = ScriptedModel(call, f"Worker {number} only retried jobs.", limit=7_000)
            await run_agent(host, f"turn-{number}", f"Check worker {number}'s log.", model)
        for record in reversed(await store.calls.list("agent")):
            if record.error:
                say(f"call {record.number} failed", record.error)
        for session in (await store.sessions("agent"))[1:]:
            sizes = session.metadata["tokens_before"], session.metadata["tokens_after"]
            say("compacted", "from {:,} to {:,} tokens".format(*sizes))

        def recall(context: Context) -> str:
            found = "/var/cache" in text_of(context.messages[0])
            return "You first asked about /var/cache." if found else "I no longer know."

        turn = await run_agent(host, "turn-8", "Where did we start?", ScriptedModel(recall))
        say("it goes on", str(turn.reply))
        say("still in the log", f"{len((await store.read('agent')).entries)} messages")


async def main(location: str, role: str | None = None) -> None:
    async with Store.open(location) as store:
        if role is not None:
            await {"writer": doomed_writer, "agent": doomed_agent}[role](store)
        if await store.conversation("ops") or await store.conversation("agent"):
            raise SystemExit("The demo has run on this store already. Name a new one.")
        await show_the_store(store, location)
        await show_the_host(store, location)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        asyncio.run(main(*sys.argv[1:3]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(main(str(Path(folder) / "demo.db")))
