import pytest

from engines import Compaction, Host, Pruning, Worker
from transcript import InvalidInput


async def job(turn, lease):
    pass


MISTAKES = {
    "store is str": lambda store: Host("agent.db"),
    "store is NoneType": lambda store: Worker(None),
    "compaction is dict": lambda store: Host(store, compaction={"timeout": 5}),
    "pruning is bool": lambda store: Host(store, pruning=False),
    "refuse, degrade": lambda store: Host(store, if_unsupported="degraded"),
    "auto, on, off": lambda store: Host(store, citations_mode="yes"),
    "keep_recent_tokens is -1": lambda store: Compaction(keep_recent_tokens=-1),
    "summary_tokens is None": lambda store: Compaction(summary_tokens=None),
    "timeout is 0": lambda store: Compaction(timeout=0),
    "ttl is '5m'": lambda store: Pruning(ttl="5m"),
    "deny is text": lambda store: Pruning(deny="read_file"),
    "jobs is not a list": lambda store: Worker(store, jobs=job),
    "sets strict": lambda store: Worker(store, strict=False),
}


@pytest.mark.parametrize("told", MISTAKES)
async def test_a_mistaken_option_is_refused_at_once_and_named(local, told):
    with pytest.raises(InvalidInput, match=told):
        MISTAKES[told](local)
