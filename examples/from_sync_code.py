"""One object made at import time, and used from threads and forks as Flask and Celery do."""

import asyncio
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from engines import Context, Host
from engines.adapters.blocking import Blocking
from transcript import Message

transcripts = Blocking(sys.argv[1] if len(sys.argv) > 1 else "sync.db")


def blocking_model(context: Context) -> Message:
    return {"role": "assistant", "content": f"Messages that I see: {len(context.messages)}."}


def task(number: int) -> str | None:
    async def turn(host: Host) -> str | None:
        async with host.turn("chat", f"Task {number}", advancement_key=f"task-{number}") as turn:
            while not turn.done:
                await turn.call_model(lambda context: asyncio.to_thread(blocking_model, context))
        return turn.reply

    return transcripts.run(turn)


if __name__ == "__main__":
    with transcripts:
        with ThreadPoolExecutor(4) as threads:
            first = list(threads.map(task, range(4)))
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as processes:
            again = list(processes.map(task, range(8)))  # the first four are retries
        print("Retries got the same answers:", again[:4] == first)
        print("Stored:", len(transcripts.run(lambda host: host.store.read("chat")).entries))
