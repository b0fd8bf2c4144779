"""An entry's id is its `seq` and a random nonce.

The `seq` finds the entry with no index of ids. The nonce tells it from whatever takes that place
after a delete or a restore.
"""

import os
import re
import time
from hashlib import blake2b
from random import Random

_ID = re.compile(r"(0|[1-9][0-9]{0,17})-([0-9a-f]{1,12})")

_random = Random()  # our own, so that an application's `random.seed` cannot repeat nonces
os.register_at_fork(after_in_child=_random.seed)


def new_nonce() -> int:
    return _random.getrandbits(46) | 1 << 47


def now() -> int:
    return time.time_ns() // 1000


def entry_id(seq: int, nonce: int) -> str:
    return f"{seq}-{nonce:x}"


def seq_of(entry_id: object) -> int | None:
    """The position that an id names, or None if it is no id of ours."""
    parsed = _ID.fullmatch(entry_id) if isinstance(entry_id, str) else None
    return int(parsed[1]) if parsed else None


def tag(name: str) -> str:
    """What stands for a session key or a prefix in a cursor or a signal."""
    return blake2b(name.encode(), digest_size=6).hexdigest()
