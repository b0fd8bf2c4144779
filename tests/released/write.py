"""Write this version's stores, and record what they hold: `python -m tests.released.write 0.2.0`.

Run it once for each release, when its schema is final. What it wrote for a release never changes.
"""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from engines import Host
from engines.testing import ScriptedModel
from examples import inspector_demo
from tests.released import contents, manual
from tests.released.stores import ENCRYPTED, KEY
from tests.support import postgres
from tests.support.messages import user
from transcript import Store
from transcript.exchange import export, session_keys

HERE = Path(__file__).parent
SECRET = "sk-demo-0123456789"
DELETED = "ops/forgotten"
AWKWARD = {"zeta": "NUL \0, half a pair \ud83d, 日本語", "alpha": [2**70, 0.1, None]}


def turn(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def unreachable(_):
    raise ConnectionError("The provider is unreachable.")


async def fill(store):
    """The inspector's demo, and then each kind of record that it lacks. Returns a token."""
    await inspector_demo.fill(store)

    async def commit(name, messages, **options):
        return await store.commit_turn(key, messages, advancement_key=name, **options)

    key = "ops/clé-rotation"
    await commit("before", turn("Is the key old?", "It is."), metadata={"channel": "mail"})
    await store.reset(key, advancement_key="reset-1", metadata={"by": "operator"})
    await commit("leak", turn(f"The new key is {SECRET}.", "Noted."))
    await store.erase(text=SECRET, conversation=key)
    await commit("awkward", [each | AWKWARD for each in turn("Keep 日本語.", "Kept.")], pinned=[0])
    await store.add_note(key, {"ticket": 17}, advancement_key="note-1")
    aside = await commit("aside", turn("Is it raining?", "I cannot tell."))
    await store.hide(key, aside.entries[0].id)
    await commit("first-try", turn("Rotate it today.", "Done."))
    await commit("edited", turn("Rotate it tomorrow.", "I will."), replaces="first-try")
    await commit("regretted", turn("Never rotate it.", "As you wish."), replaces="edited")
    await store.switch_branch(key, "edited")
    await store.update_metadata(key, {"title": "Key rotation"}, advancement_key="title")
    with suppress(ConnectionError):
        async with Host(store) as host, host.turn(key, "Is it done?", advancement_key="cut") as cut:
            await cut.call_model(ScriptedModel(unreachable))
    await (await store.drafts.resume(key)).abort()

    await steered(store, "ops/steered")
    await left_in_mid_reply(store, "ops/streaming")
    await store.commit_turn(DELETED, turn("Forget me.", "I will."), advancement_key="only")

    await store.commit_turn("scratch/1", turn("Testing.", "Heard."), advancement_key="only")
    await store.prune(older_than=timedelta(microseconds=1), prefix="scratch/")
    await store.notices.post(contents.NOTICE, "pricing", {"pool_size": 4}, live_for=0)
    await store.work.subscribe(contents.JOB, prefix="ops/")
    for each in (inspector_demo.KEY, key):
        await store.consumers.catch_up(each, contents.JOB, contents.count_turns)
    await store.work.subscribe(contents.FEED, prefix="ops/")
    await heard(store)
    await store.index()
    # Consumers and the feed trail these.
    await commit("last", turn("Who holds the pool now?", "Nobody."))
    await store.delete(DELETED, advancement_key="forget")
    return await store.tokens.create(prefix="ops/", read_only=True, name="dashboard")


async def heard(store):
    """Run the feed until nothing is due. Returns the session key and kind of each change."""
    changes = []

    async def hear(change):
        changes.append((change.session_key, change.kind))

    while due := await store.work.due([contents.FEED]):
        for key, name in due:
            await store.consumers.feed(key, name, hear)
    return changes


async def steered(store, key):
    async with Host(store) as host, host.turn(key, "Restart it.", advancement_key="go") as running:
        await host.steer(key, "Gently.", advancement_key="how")
        await running.call_model(ScriptedModel("Restarted."))


async def left_in_mid_reply(store, key):
    attempt = await store.drafts.admit(key, [user("Deploy it.")], advancement_key="deploy")
    await store.drafts.steer(key, user("To staging."), advancement_key="where")
    attempt.emitter()("Deploying")
    await attempt.release()


async def write(location, record, keys):
    async with Store.open(location, encryption_keys=keys) as store:
        token = await fill(store)
    async with Store.open(location, encryption_keys=keys, read_only=True) as store:
        found = await contents.of(store)
        found["cursors"] = await contents.cursors(store)
        found["secrets"] = [token]
        places = [n for n, c in enumerate((await store.conversations()).items, 1) if c.entries]
        found["listing cursors"] = [
            (await store.conversations(limit=n)).cursor for n in places[:-1]
        ]
    sections = [
        f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]" for name, rows in found.items()
    ]
    record.write_text("{\n" + ",\n".join(sections) + "\n}\n")


async def write_export(location, path):
    async with Store.open(location, read_only=True) as store:
        with path.open("wb") as out:
            await export(store, await session_keys(store), out)


def dump(server):
    """Statements alone, which any client can run on any supported server."""
    options = ["--inserts", "--no-owner", "--no-privileges"]
    sql = subprocess.check_output([server.binaries / "pg_dump", *options, server.url], text=True)
    return re.sub(r"(?m)^(--.*|\\.*|SET .*|)\n", "", sql)


def main(version):
    if (HERE / version).exists():
        sys.exit(f"{HERE / version} exists. If that version is not released, remove it first.")
    for name, keys in ((version, None), (version + ENCRYPTED, [bytes.fromhex(KEY)])):
        folder = HERE / name
        folder.mkdir()
        asyncio.run(write(folder / "store.sqlite", folder / "sqlite.json", keys))
        if not keys:
            asyncio.run(write_export(folder / "store.sqlite", HERE / f"exports/{version}.jsonl"))
        for side_file in folder.glob("store.sqlite-*"):
            side_file.unlink()
        with postgres.Server(postgres.find_binaries()) as server:
            asyncio.run(write(server.url, folder / "postgres.json", keys))
            (folder / "store.sql").write_text(dump(server), encoding="utf-8")
    manual.record(HERE.parents[1], version)


if __name__ == "__main__":
    main(*sys.argv[1:])
