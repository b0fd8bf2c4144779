"""Several processes on one database, each with one writer."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from multiprocessing.connection import Connection
from time import perf_counter

from benchmarks.bench import Bench
from benchmarks.contenders import Contender, Ours
from benchmarks.lines import RATE, Line, versus
from benchmarks.measure import PROCESSES, interleave, within
from benchmarks.scenarios.commits import Tally, failures
from benchmarks.workload import make_turns

WRITERS = 4


async def sharing_a_database(bench: Bench) -> list[Line]:
    tallies: dict[str, Tally] = defaultdict(Tally)

    async with bench.contenders() as contenders:
        with ExitStack() as stack:
            crews = {
                name: [stack.enter_context(_writer(contender, n)) for n in range(WRITERS)]
                for name, contender in contenders.items()
            }
            for crew in crews.values():
                for pipe in crew:
                    pipe.recv()  # nobody is timed while anybody is starting

            async def sample(contender: Contender, _: int) -> list[float]:
                tally, start = Tally(), perf_counter()
                for pipe in crews[contender.name]:
                    pipe.send(bench.size(0.5, quick=0.2))
                for pipe in crews[contender.name]:
                    tally.add(pipe.recv())
                tallies[contender.name].add(tally)
                return [tally.done / (perf_counter() - start)]

            figures = await interleave(contenders, bench.rounds, sample)

    name = f"{WRITERS} processes"
    waits = {contender: tally.worst for contender, tally in tallies.items()}
    limit = None if bench.server else 100
    return [
        versus(name, RATE, figures, bench.target(sqlite=1.2, postgres=2)),
        Line(f"{name}: worst wait", "ms", waits.pop(Ours.name), limit, others=waits),
        failures(name, tallies),
    ]


@contextmanager
def _writer(contender: Contender, index: int) -> Iterator[Connection]:
    """A process that commits for as many seconds as it is sent, and answers with a tally."""
    near, far = PROCESSES.Pipe()
    process = PROCESSES.Process(
        target=_serve, args=(type(contender), contender.location, index, far), daemon=True
    )
    process.start()
    far.close()  # so that its death ends our wait
    try:
        yield near
    finally:
        process.kill()
        process.join()
        near.close()


def _serve(kind: type[Contender], location: str, index: int, pipe: Connection) -> None:
    async def serve() -> None:
        turns, number = make_turns(50, index), 0
        async with kind(location) as contender:
            await Tally().write(contender, f"writer-{index}", turns[:1])
            pipe.send("ready")
            while seconds := await asyncio.to_thread(pipe.recv):
                # A conversation for each round: one for all would time the length of history.
                tally, number = Tally(), number + 1
                key = f"writer-{index}-{number}"
                await tally.write(contender, key, within(seconds, cycle(turns)))
                pipe.send(tally)

    asyncio.run(serve())
