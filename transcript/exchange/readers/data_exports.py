"""What the data exports of chat sites share: a list of conversations, each a tree of messages."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from transcript.exchange.files import File
from transcript.exchange.steps import ROOT, LeftOut, Problem, Source, Step, titled
from transcript.models import Json


class Node(NamedTuple):
    """One message of the site: what it becomes, and the `rest` of its record."""

    parent: object
    at: int | None
    messages: list[Json]
    rest: Json
    injected: bool = False
    problem: str = ""


class Tree(NamedTuple):
    id: object
    title: object
    at: int | None
    rest: Json
    nodes: dict[str, Node]
    current: object  # the end of the branch that the site shows


def sources(file: File, site: str, read: Callable[[Json], Tree]) -> Iterator[Source | LeftOut]:
    for number, item in enumerate(file.items(), 1):
        tree = read(item if type(item) is dict else {})
        key = file.key_for(f"{site}/{tree.id}" if tree.id else f"{file.name}/{number}")
        if any(node.messages or node.problem for node in tree.nodes.values()):
            yield Source(key, f"{site}:{tree.id or ''}", _steps(tree, number))
        else:
            yield LeftOut(key, f"Conversation {number} has no messages.")


def _steps(tree: Tree, line: int) -> Iterator[Step | Problem]:
    """A site revises the details around a message, so a later export may differ in its notes."""
    yield Step("note", "#conversation", line, tree.at, tree.rest, optional=True)
    yield from titled(tree.title, line)
    ends: dict[object, int] = {}  # the number of the last message up to each node
    count, last = 0, ROOT
    for name in _in_order(tree):
        node = tree.nodes[name]
        last = ends.get(str(node.parent), ROOT)
        for index, message in enumerate(node.messages):
            own = f"{name}:{index}" if index else name
            yield Step("message", own, line, node.at, message, start=last, injected=node.injected)
            last, count = count, count + 1
        ends[name] = last
        if node.rest:
            yield Step("note", name, line, node.at, node.rest, optional=True)
        if node.problem:
            yield Problem(line, f"message {name:.60}: {node.problem}")
    # The sites name the root in several ways, but each conversation in only one.
    if len({str(node.parent) for node in tree.nodes.values()} - tree.nodes.keys()) > 1:
        yield Problem(line, "a message follows one that is missing, so it begins a branch")
    if lost := len(tree.nodes) - len(ends):
        yield Problem(line, f"{lost} of its messages follow each other in a circle; skipped")
    yield Step("switch", "#current", line, None, {}, start=ends.get(str(tree.current), last))


def _in_order(tree: Tree) -> Iterator[str]:
    """Each branch whole, oldest first, but the current one last: so none has to be revived."""
    current, name = set(), str(tree.current)
    while name in tree.nodes and name not in current:
        current.add(name)
        name = str(tree.nodes[name].parent)
    children = defaultdict[str | None, list[str]](list)
    for name in sorted(tree.nodes, key=lambda name: (name in current, tree.nodes[name].at or 0)):
        parent = str(tree.nodes[name].parent)
        children[parent if parent in tree.nodes else None].append(name)
    waiting = children[None][::-1]
    while waiting:
        yield (name := waiting.pop())
        waiting += children[name][::-1]
