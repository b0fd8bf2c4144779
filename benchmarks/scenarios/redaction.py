"""What the ready redactor adds to the storing of a message."""

import json
import time
from statistics import median

from benchmarks.bench import Bench
from benchmarks.lines import Line
from transcript import Store, redact_secrets

_PROSE = "The build failed at step 12, so I read src/main.py and ran it again.\n"
_RECORDS = [{"id": n, "name": f"the item {n}", "text": "A line\nand more"} for n in range(14_000)]
_TEXTS = {
    "200 bytes of prose": (_PROSE * 3)[:200],
    "1 MB of prose": (_PROSE * 15_000)[: 10**6],
    "1 MB of JSON with escapes": json.dumps(_RECORDS),
}


async def ready_redactor(bench: Bench) -> list[Line]:
    def cost(text: str) -> float:
        start = time.process_time()
        store.redacted({"role": "user", "content": text})
        return (time.process_time() - start) * 1e3

    rounds = range(bench.size(9, quick=1))
    async with bench.location() as location, Store.open(location, redact=redact_secrets) as store:
        return [
            Line(f"CPU to redact {name}", "ms", median(cost(text) for _ in rounds))
            for name, text in _TEXTS.items()
        ]
