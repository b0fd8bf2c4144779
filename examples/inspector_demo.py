"""Fill a new store with invented conversations, to have something to inspect.

python examples/inspector_demo.py demo.db && transcript serve --db demo.db
"""

import asyncio
import sys

from engines import Host
from engines.testing import ScriptedModel, tool_call
from transcript import Message, Replacement, Store

KEY = "ops/checkout-latency"
SERVICES = ["gateway", "basket", "pricing", "stock", "tax", "search", "email", "ledger", "session"]
FINDING = """The slowdown comes from **pricing**. Its pool shrank in release `4.18`, so requests
 queue for a connection.

| Release | Pool size | p95 latency |
| --- | ---: | ---: |
| 4.17 | 40 | 180 ms |
| 4.18 | 4 | 2,900 ms |

I suggest restoring `pool_size = 40`. Nothing else needs to roll back.""".replace("\n ", " ")


def metrics(service: str, minutes: int) -> str:
    slow = 2700 if service == "pricing" else 0
    return "\n".join(
        f"14:{minute:02} {service} p95={120 + slow + minute * 37 % 90}ms errors={minute % 3}"
        for minute in range(minutes)
    )


def thinking(text: str, message: Message) -> Message:
    return message | {"reasoning_content": text}


async def run(host: Host, key: str, turn_key: str, ask: str, *script: object, result: str) -> None:
    """One turn. If the script ends on a call, the turn is left waiting as a draft."""
    model = ScriptedModel(*script)
    async with host.turn(key, ask, advancement_key=turn_key) as turn:
        while model.replies:
            for call in turn.pending_calls:
                await turn.add_result(call, result)
            await turn.call_model(model)
    await host.idle()


async def investigate(host: Host) -> None:
    for number, service in enumerate(SERVICES * 2):
        call = tool_call("read_metrics", {"service": service}, call_id=f"call_{number}")
        verdict = "is far slower than usual" if service == "pricing" else "looks normal"
        ask = f"Checkout is slow. How has {service} behaved since 14:00?"
        reply, result = f"The {service} service {verdict}.", metrics(service, 24 + number % 5 * 3)
        await run(host, KEY, f"msg-{101 + number}", ask, call, reply, result=result)
    await host.compact(KEY, force=True)
    call = tool_call("diff_release", {"service": "pricing", "release": "4.18"}, call_id="call_diff")
    await run(
        host,
        KEY,
        "msg-119",
        "So what changed? Compare the last two releases.",
        thinking("Only pricing is slow, and it began with a release. Check its settings.", call),
        FINDING,
        result="- pool_size = 40\n+ pool_size = 4",
    )


async def fill(store: Store) -> None:
    prompt = "You help the engineer on call. Read before you change anything."
    host = Host(store, "lossless", token_budget=4_000, system_prompt=prompt, model="scripted")
    async with host:
        await investigate(host)
        await store.fork(KEY, f"{KEY}/what-if", through_key="msg-103")
        await host.spawn(KEY, child := f"{KEY}/log-reader", mode="isolated")
        await run(host, child, "task", "Count timeouts in pricing.", "There are 412.", result="")
        await host.end_subagent(child, "completed")
        refund = tool_call("refund", {"order": 5531, "amount": "84.00"})
        await run(host, "support/order-5531", "msg-1", "My parcel never came.", refund, result="")

    key = "docs/release-notes"
    for number, reply in enumerate(["Release 4.18 makes the pool smaler.", "Pool go small."]):
        turn = [
            {"role": "user", "content": ["Draft the release notes.", "Shorter."][number]},
            {"role": "assistant", "content": reply},
        ]
        await store.commit_turn(key, turn, advancement_key=f"msg-{number + 1}")
    entries = (await store.read(key)).entries
    mended = {"role": "assistant", "content": "Release 4.18 makes the connection pool smaller."}
    await store.rewrite_transcript_entries(key, [Replacement(entries[1].id, mended)])
    await store.retract(key, from_entry_id=entries[2].id)


async def main(location: str) -> None:
    async with Store.open(location) as store:
        if (await store.conversations(limit=1)).items:
            sys.exit("That store has conversations already. Name a new one.")
        await fill(store)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "demo.db"))
