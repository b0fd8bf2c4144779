"""Laying a tree of records along one log, so that the log's live messages are the active branch.

Leaving a branch retracts its messages. Coming back to one stores them again, as a log only grows.
"""

from array import array
from collections.abc import Callable, Iterator

from transcript.exchange.steps import Problem, Step
from transcript.models import Json

ROOT = -1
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
        self._active, self._spoke = bytearray(), bytearray()
        self._index: dict[int, int] = {}
        self._indexed = 0

    def add(self, name: str, parent: int, line: int, place: int) -> int:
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

    def descends(self, node: int, ancestor: int) -> bool:
        """Whether a node is at or below one of the active branch."""
        while node != ROOT and not self._active[node]:
            node = self.parents[node]
        return node >= ancestor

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
            if self._spoke[self.leaf]:
                start = self._starts[self.leaf]
            self._active[self.leaf] = False
            self.leaf = self.parents[self.leaf]
        if start is not None:
            yield Step("retraction", cause, line, at, {}, start=start)
        for node in reversed(entering):
            record = self.record(node)
            name = str(record.get("id") or record.get("uuid") or f"#{node}")
            for step in self.enter(node, record, name):
                if isinstance(step, Step) and step.kind != "note":
                    step.id += f"@{cause}"
                    yield step

    def record(self, node: int) -> Json:
        return self._again(self._places[node])

    def between(self, first: int, last: int) -> list[int]:
        """The active nodes from `first` up to, and without, `last`."""
        return [node for node in range(first, last) if self._active[node]]
