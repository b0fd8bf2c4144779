"""What runs under strace: writes that each carry a mark, which is printed once acknowledged."""

import asyncio
import os
import pickle
import signal
import sys
from pathlib import Path

from tests.support.messages import reply, user
from transcript import Store
from transcript.db.postgres import backend as postgres
from transcript.db.sqlite import file as sqlite_file
from transcript.db.sqlite import wal as sqlite_wal


def mark(number):
    return f"<mark {number}>"


def text(number):
    return mark(number) * 2  # a page's end can cut only one


async def commit(store, number, acknowledge):
    chat, key = f"chat/{number % 8}", str(number)
    result = await store.commit_turn(chat, [user(text(number))], advancement_key=key)
    acknowledge(result.status, number)


async def draft(store, number, acknowledge):
    attempt = await store.drafts.admit(f"d/{number}", [user(text(number))], advancement_key="k")
    acknowledge("admitted", number)
    await attempt.add([reply(text(number + 1))])
    acknowledge("added", number + 1)
    await attempt.commit([reply(text(number + 2))])
    acknowledge("ended", number + 2)


def say(what, number):
    os.write(1, f"{what} {mark(number)}\n".encode())


async def work(store, rounds):
    """Alone, then many at once, each of them racing a retry of itself."""
    for start in range(0, rounds * 100, 100):
        for number in (start, start + 1, start + 1):
            await commit(store, number, say)
        await draft(store, start + 2, say)
        together = [commit(store, start + 10 + n // 2, say) for n in range(32)]
        await asyncio.gather(*together, *(draft(store, start + n, say) for n in (50, 60, 70)))


async def die_unanswered(store, _):
    await commit(store, 0, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


async def retry(store, _):
    await commit(store, 0, say)


def never_syncs():
    connect = sqlite_file.connect

    def careless(*arguments, **options):
        driver = connect(*arguments, **options)
        driver.execute("PRAGMA synchronous=NORMAL")
        return driver

    sqlite_file.connect = careless


def trusts_what_it_recovers():
    sqlite_wal.Wal.sync = lambda _: None


def takes_the_servers_default():
    postgres._terms_of_a_write = lambda _: "SELECT 1"


async def main(location, part, rounds):
    async with Store.open(location) as store:
        await part(store, rounds)


if __name__ == "__main__":
    location, part, rounds, flaw, server = pickle.loads(Path(sys.argv[1]).read_bytes())
    if flaw:
        flaw()
    if server:
        server.start()
    try:
        asyncio.run(main(location, part, rounds))
    finally:
        if server:
            server.stop()
