"""What a cluster's processes were told by the store.

Each writes a line to a socket that the test reads. So a record outlives its writer, and needs
no disk. A line that a kill cut short was never told.
"""

import copy
import hashlib
import json
import os
import threading
from collections import Counter, defaultdict
from typing import NamedTuple

_socket = None
_writing = threading.Lock()


def record_to(descriptor):
    global _socket
    _socket = descriptor


def record(kind, *facts):
    """Does nothing outside a cluster's process."""
    line = json.dumps([kind, *facts]).encode() + b"\n"
    with _writing:
        try:
            while line and _socket is not None:
                line = line[os.write(_socket, line) :]
        except OSError:  # the test is gone
            os._exit(1)


def digest(value):
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=6).hexdigest()


class Sight(NamedTuple):
    """An entry as somebody saw it."""

    id: str
    revision: int
    digest: str


def sights(entries):
    return [Sight(entry.id, entry.revision, digest(entry.message)) for entry in entries]


class History:
    def __init__(self):
        self.records = defaultdict(list)  # by kind: the writer's name, then its facts
        self.acknowledged = set()  # of (conversation, advancement key), to hosts
        self.cursors = defaultdict(dict)  # by reader, then conversation
        self.lives = Counter()  # by name; each has a seed of its own, so no key comes twice
        self.counts = Counter()

    def add(self, name, kind, *facts):
        self.counts[f"retry after {facts[0]}" if kind == "retry" else kind] += 1
        if kind not in ("retry", "applied", "opened"):
            self.records[kind].append((name, *facts))
        if kind == "turn" and name.startswith("host"):
            self.acknowledged.add(tuple(facts[:2]))
        elif kind == "page":
            self.cursors[name][facts[0]] = facts[1]

    def copy(self):
        frozen = History()
        frozen.records.update({kind: each.copy() for kind, each in self.records.items()})
        frozen.acknowledged, frozen.counts = self.acknowledged.copy(), self.counts.copy()
        frozen.cursors, frozen.lives = copy.deepcopy(self.cursors), self.lives.copy()
        return frozen

    def __str__(self):
        counts = ", ".join(f"{kind}: {count:,}" for kind, count in sorted(self.counts.items()))
        return f"{len(self.acknowledged):,} turns acknowledged ({counts})"
