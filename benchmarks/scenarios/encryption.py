"""What a key costs: whole turns on an encrypted store, as a share of those on a plain one."""

import math
import secrets
from contextlib import AsyncExitStack

from benchmarks.bench import Bench
from benchmarks.lines import Line, share
from benchmarks.measure import interleave
from benchmarks.scenarios.players import Hosted
from benchmarks.scenarios.sustained import Load, run
from benchmarks.workload import LENGTH
from engines import Host
from transcript import Store

_PLAIN, _ENCRYPTED = "with no key", "encrypted"


async def whole_turns(bench: Bench) -> list[Line]:
    alone, crowd = Load(bench.size(8, quick=2), 1), Load(64, 64, bench.size(LENGTH, quick=2))
    async with AsyncExitStack() as stack:
        players = {}
        for name, keys in ((_PLAIN, None), (_ENCRYPTED, [secrets.token_bytes(32)])):
            location = await stack.enter_async_context(bench.location())
            store = await stack.enter_async_context(Store.open(location, encryption_keys=keys))
            players[name] = Hosted(await stack.enter_async_context(Host(store)))
            await run(players[name], crowd._replace(length=1))  # connections, and the tokenizer

        async def line(name: str, load: Load) -> Line:
            async def sample(player: Hosted, _: int) -> list[float]:
                return [(await run(player, load)).rate]

            rates = await interleave(players, bench.rounds, sample, patience=math.inf)
            return share(f"encrypted turns, {name}", rates[_ENCRYPTED], rates[_PLAIN], _PLAIN, 0.8)

        return [await line("one at a time", alone), await line("64 at once", crowd)]
