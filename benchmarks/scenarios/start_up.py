"""A short-lived process, from its start to its exit: import, open and one commit."""

import asyncio
import os
import sys
import tempfile
from contextlib import AsyncExitStack

from benchmarks.bench import Bench
from benchmarks.contenders import Ours
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import Line, versus
from benchmarks.measure import interleave, timed

_SCRIPT = """
import asyncio, sys, uuid
location, turn = sys.argv[1], [{{"role": "user", "content": "Hello"}}]
async def main():{}
asyncio.run(main())
"""
_OURS = """
    from transcript import Store
    async with Store.open(location) as store:
        await store.commit_turn("chat", turn, advancement_key=uuid.uuid4().hex)
"""
_PEERS = {
    "oa-sqlite": """
    from agents import SQLiteSession
    await SQLiteSession("chat", location).add_items(turn)
""",
    "oa-sqlalchemy": """
    from agents.extensions.memory import SQLAlchemySession
    url = location.replace("postgresql", "postgresql+asyncpg", 1)
    session = SQLAlchemySession.from_url("chat", url=url, create_tables=True)
    await session.add_items(turn)
    await session.engine.dispose()
""",
}


async def short_lived(bench: Bench) -> list[Line]:
    peer = "oa-sqlalchemy" if bench.server else "oa-sqlite"
    scripts = {Ours.name: _OURS} | {k.name: _PEERS[peer] for k in bench.peers if k.name == peer}

    async with AsyncExitStack() as stack:
        # Everyone's modules are compiled beforehand, as an installer leaves them.
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}

        async def run(script: str, location: str) -> list[float]:
            command = (sys.executable, "-c", _SCRIPT.format(script), location)
            process = await asyncio.create_subprocess_exec(*command, env=environment)
            elapsed, status = await timed(process.wait())
            if status:
                raise WrongAnswer(f"A short-lived process exited with {status}.")
            return [elapsed]

        async def on_a_new_one(script: str, _: int) -> list[float]:
            async with bench.location() as location:
                return await run(script, location)

        used = {}
        for name, script in scripts.items():
            used[name] = script, await stack.enter_async_context(bench.location())
            await run(*used[name])
        current = await interleave(used, bench.rounds, lambda each, _: run(*each), patience=10)
        new = await interleave(scripts, bench.rounds, on_a_new_one, patience=10)
    return [
        versus("start, open and commit", "ms", current, 1),
        versus("start, create and commit", "ms", new, 1),
    ]
