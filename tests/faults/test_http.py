"""The checker over HTTP: two replicas, and clients that retry on the other under the same key."""

import asyncio
import random
import signal
from collections import Counter
from contextlib import asynccontextmanager

import httpx

from tests.faults import checks, script
from tests.faults.callers import Adder, Committer, Follower, Looper
from tests.faults.effort import SEED, effort
from tests.faults.history import digest
from tests.faults.replicas import Replicas
from tests.support.children import PATIENCE
from transcript import Store

# By conversation. A tool loop has its own, since another's message would end its turn.
CREW = {
    "chat/verbs": (Committer, Committer, Follower),
    "chat/items": (Adder, Adder),
    "chat/loop-1": (Looper,),
    "chat/loop-2": (Looper,),
}
OF_ALL = checks.acknowledged, checks.once, checks.whole, checks.order, checks.answers
OF_VERBS = checks.receipts, checks.cursors, checks.windows, checks.sessions, checks.maintenance


async def test_replicas_killed_at_random_moments_lose_and_double_nothing(postgres_url):
    rng, ended = random.Random(SEED), Counter()
    async with Replicas(postgres_url) as replicas:
        async with calling(replicas) as progress:
            for number in range(effort(short=8, long=400)):
                await progress(1)
                await asyncio.sleep(rng.uniform(0, 0.1))
                how = signal.SIGTERM if number % 4 == 3 else signal.SIGKILL
                await replicas.restart(rng.randrange(2), how)
                ended[how.name] += 1
            await progress(1)
        found = await violations(replicas)
    assert not found, "\n".join(f"{check}: {wrong}" for check, wrong in found.items())
    counts = replicas.history.counts
    assert counts["retry after RemoteProtocolError"] + counts["retry after ReadError"]
    print(f"{dict(ended)}; {dict(sorted(counts.items()))}")


async def test_a_client_that_drops_its_key_is_caught_on_every_route(postgres_url):
    async with Replicas(postgres_url) as replicas:
        async with calling(replicas, keeps_its_key=False) as progress:
            await progress(10)
        found = await violations(replicas)
    doubled = {text.split(":")[0].split("-")[0] for text in found["once"]}
    assert doubled == {"chat/verbs", "chat/items", "chat/loop"}
    assert "answers" in found


@asynccontextmanager
async def calling(replicas, **options):
    """Yields a function that waits until every client has done so many more turns."""
    async with Store.open(replicas.location) as store:
        bearer = {"authorization": f"Bearer {await store.tokens.create(prefix=script.PREFIX)}"}
        for chat in CREW:
            await store.update_metadata(chat, {})

    async def progress(turns):
        for caller, goal in [(each, each.done + turns) for each in writers]:
            while caller.done < goal:
                async with asyncio.timeout(PATIENCE):
                    before = caller.done
                    while caller.done == before:
                        await asyncio.sleep(0.01)

    http = httpx.AsyncClient(headers=bearer, trust_env=False, verify=False, timeout=PATIENCE)
    async with http, asyncio.TaskGroup() as group:
        parts = enumerate((kind, chat) for chat, kinds in CREW.items() for kind in kinds)
        callers = [kind(replicas, http, lane, chat, **options) for lane, (kind, chat) in parts]
        writers = [each for each in callers if not isinstance(each, Follower)]
        for caller in callers:
            group.create_task(caller.run())
        yield progress
        for caller in callers:
            caller.leaving = True


async def violations(replicas):
    history = replicas.history
    async with Store.open(replicas.location) as store:
        found = {"verify": [*map(str, (await store.verify()).problems)]}
        for chat, crew in CREW.items():
            log = by_labels(await checks.Log.read(store, chat, history), Committer not in crew)
            own = OF_VERBS if Committer in crew else (checks.steps,)
            await checks.apply(log, (*OF_ALL, *own), found)
            if log.draft or (log.aborted and len(crew) == 1):  # or another may have overtaken it
                found.setdefault("unfinished", []).append((chat, log.draft, log.aborted))
    found["errors"] = history.records["error"]
    found["refused"] = [each.refusal for each in replicas.model.requests if each.refusal]
    return {name: wrong[:9] for name, wrong in found.items() if wrong}


def by_labels(log, has_items):
    """A turn of `/v1` is stored under a hash, so each goes by the key that its question names."""
    for entry in log.messages if has_items else ():
        entry.message = script.as_chat(entry.message)
        log.digests[entry.id, 1] = digest(entry.message)
    log.turns = [(script.label_of(entries[0].message)[0], entries) for _, entries in log.turns]
    for key, entries in log.turns:
        for entry in entries:
            entry.advancement_key = key
    return log
