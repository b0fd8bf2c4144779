"""Laying a tree of records along one log, so that the log's live messages are the active branch.

Leaving a branch retracts its messages. Coming back to one stores them again, as a log only grows.
"""

from array import array
from collections.abc import Callable, Iterator

from transcript.errors import LimitExceeded
from transcript.exchange.steps import ROOT, Problem, Step
from transcript.models import Json

REREAD, REREAD_TIMES = 50_000, 20  # records stored again: so many, and so many times the file's
_NEAR = 256  # records searched before an index of them all is worth its memory

Translate = Callable[[Json, str, int], list[Step | Problem]]  # given a record, its id and its line


class Branches:
    """A node is a record's place in the file. Each costs some 50 bytes, whatever it holds."""

    def __init__(self, translate: Translate, again: Callable[[int], Json], messages: int = 0):
        self.leaf = ROOT
        self.messages = messages  # message steps so far
        self.parents = array("q")
        self._translate, self._again = translate, again
        self._names, self._lines, self._places = array("q"), array("q"), array("q")
        self._starts = array("q")  # the message steps before a node's own
        self._active, self._spoke, self._open = bytearray(), bytearray(), bytearray()
        self._edits: dict[int, int] = {}  # the node whose message each of these has changed
        self._fence = ROOT
        self._reread = 0
        self._index: dict[int, int] = {}
        self._indexed = 0

    def add(self, name: str, parent: int, line: int, place: int) -> int:
        self._open.append(self.is_open(parent))
        self.parents.append(parent)
        self._names.append(hash(name))
        self._lines.append(line)
        self._places.append(place)
        self._starts.append(0)
        self._active.append(False)
        self._spoke.append(False)
        return len(self.parents) - 1

    def find(self, name: object) -> int | None:
        wanted, count = hash(str(name)), len(self._names)
        for node in range(count - 1, max(count - _NEAR, 0) - 1, -1):
            if self._names[node] == wanted:
                return node
        self._index.update((self._names[node], node) for node in range(self._indexed, count))
        self._indexed = count
        return self._index.get(wanted)

    def start_of(self, node: int | None) -> int | None:
        """The `start` of a step that keeps from this node, if that is on the active branch."""
        return self._starts[node] if node is not None and self._active[node] else None

    def edits(self, target: int) -> None:
        """The leaf changes the message of an earlier node, but only for its own descendants."""
        self._edits[self.leaf] = target

    def fence(self) -> None:
        """From now on only the newest node, and what descends from it, is `open`."""
        self._fence = len(self.parents) - 1

    def is_open(self, node: int) -> bool:
        return node == self._fence or (node > self._fence and bool(self._open[node]))

    def enter(self, node: int, record: Json, name: str) -> list[Step | Problem]:
        """Make a child of the leaf the leaf."""
        self.leaf, self._active[node] = node, True
        return self.count(node, self._translate(record, name, self._lines[node]))

    def count(self, node: int, steps: list[Step | Problem]) -> list[Step | Problem]:
        self._starts[node] = self.messages
        for step in steps:
            if type(step) is Step and step.kind == "message":
                self.messages += 1
                self._spoke[node] = True
        return steps

    def move(self, target: int, cause: str, line: int, at: int | None) -> Iterator[Step | Problem]:
        """Make any node the leaf. `cause` is the id of the record that asks for it."""
        entering = []
        while target != ROOT and not self._active[target]:
            entering.append(target)
            target = self.parents[target]
        start = None
        while self.leaf != target:
            while target >= self._edits.get(self.leaf, self.leaf):  # to store it as it was
                entering.append(target)
                target = self.parents[target]
            if self._spoke[self.leaf]:
                start = self._starts[self.leaf]
            self._active[self.leaf] = False
            self.leaf = self.parents[self.leaf]
        if start is not None:
            yield Step("retraction", cause, line, at, {}, start=start)
        for node in reversed(entering):
            record = self.record(node)
            again = bool(self._spoke[node])
            name = str(record.get("id") or record.get("uuid") or f"#{node}")
            for step in self.enter(node, record, name):
                if isinstance(step, Step) and step.kind != "note":
                    step.id, step.optional = f"{step.id}@{cause}", step.optional or again
                    yield step

    def record(self, node: int) -> Json:
        """Read again. Going to and fro between two branches would store a file's square."""
        self._reread += 1
        if self._reread > REREAD + REREAD_TIMES * len(self.parents):
            raise LimitExceeded(
                f"By line {self._lines[-1]} the file has gone back to earlier branches so often "
                f"that over {REREAD_TIMES} times its records would be stored again. "
                "Remove the branches that it no longer needs."
            )
        return self._again(self._places[node])

    def between(self, first: int, last: int) -> list[int]:
        """The active nodes from `first` up to, and without, `last`."""
        nodes = []
        while (last := self.parents[last]) >= first:
            nodes.append(last)
        return nodes[::-1]
