"""A summary made with no model: the sections' best facts, taken in turn while the budget lasts."""

import heapq
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from engines.compaction.facts import (
    CHANGED,
    CONSTRAINTS,
    LABEL,
    LATEST,
    READ,
    REQUESTS,
    SECTIONS,
    Facts,
    Section,
)
from engines.context.text import abridge
from transcript import Message
from transcript.messages import count_text, count_tokens

_SMALL = 200  # tokens; a summary may reach this size even if its sources are smaller
_MISSES = 8  # facts that did not fit, after which a section is closed


def extract(
    messages: Sequence[Message], *, max_tokens: int, earlier: Sequence[str] = (), focus: str = ""
) -> str:
    """Summarise `earlier` summaries and then the messages, favouring the words of `focus`."""
    size = 0
    for tokens in chain(map(count_text, earlier), map(count_tokens, messages)):
        if (size := size + tokens) >= max_tokens:
            break
    return _write(Facts(messages, earlier, focus), min(max_tokens, max(size, _SMALL)))


class _Page:
    """The facts taken so far, and the room that is left."""

    def __init__(self, facts: Facts, max_tokens: int) -> None:
        self._facts = facts
        self._folders = {one: _shared_folder(facts.found[one]) for one in (CHANGED, READ)}
        self._opened: set[Section] = set()
        self._shown = ""
        self.taken: list[tuple[Section, str, str]] = []
        self.room = max_tokens - count_text(LABEL)

    def quote(self, section: Section, fact: str, max_tokens: int) -> tuple[str, int]:
        """A fact as it would be shown, and the tokens that this would take."""
        folder = self._folders.get(section, "")
        text = fact if section.inline else abridge(fact, max_tokens)
        heading = "" if section in self._opened else f"## {section.title}\n{folder}"
        return text, count_text(heading) + count_text(text.removeprefix(folder)) + 2

    def take(self, section: Section, fact: str, text: str, cost: int) -> bool:
        repeated = section not in (REQUESTS, CONSTRAINTS, CHANGED) and fact in self._shown
        if repeated or not text or cost > self.room:
            return False
        self.taken.append((section, fact, text))
        self._opened.add(section)
        self._shown += f"\n{text}"
        self.room -= cost
        return True

    def render(self) -> str:
        lines = [LABEL]
        for section in SECTIONS:
            dates = self._facts.found[section]
            dated = sorted((dates[fact], text) for one, fact, text in self.taken if one is section)
            if texts := list(dict.fromkeys(text for _, text in dated)):
                items = _fold(texts, self._folders.get(section, "")) if section.inline else texts
                lines += [f"## {section.title}", *(f"- {item}" for item in items)]
        return "\n".join(lines)


def _write(facts: Facts, max_tokens: int) -> str:
    """Take the anchors, then always the fact that leaves its section furthest below its share."""
    page = _Page(facts, max_tokens)
    longest = min(max(max_tokens // 16, 36), 100)
    anchors = facts.anchors()
    for fact in anchors:
        limit = min(2 * longest, max(page.room // 5, 16))
        page.take(REQUESTS, fact, *page.quote(REQUESTS, fact, limit))

    def offers(section: Section) -> Iterator[float]:
        """Yield what the section would have had with its next fact; take that when resumed."""
        spent = misses = 0
        for fact in facts.ranked(section):
            if section is not REQUESTS or fact not in anchors:
                text, cost = page.quote(section, fact, longest * (2 if section is LATEST else 1))
                yield (spent + cost) / section.share
                if page.take(section, fact, text, cost):
                    spent += cost
                elif cost > page.room and (misses := misses + 1) > _MISSES:
                    return

    for _ in heapq.merge(*map(offers, SECTIONS)):
        pass
    while count_text(summary := page.render()) > max_tokens and page.taken:
        page.taken.pop()
    return abridge(summary, max_tokens)


def _shared_folder(paths: Iterable[str]) -> str:
    """The long folder that saves most by being named once, if several paths are in one."""
    folders: Counter[str] = Counter()
    for path in paths:
        while len(path := posixpath.dirname(path)) > 24 and path.strip("/"):
            folders[path + "/"] += 1
    shared = (folder for folder, files in folders.items() if files > 2)
    return max(shared, key=lambda folder: len(folder) * folders[folder], default="")


def _fold(names: list[str], folder: str) -> list[str]:
    inside = [name.removeprefix(folder) for name in names if folder and name.startswith(folder)]
    outside = [name for name in names if not (folder and name.startswith(folder))]
    lines = [", ".join(outside), f"under {folder}: {', '.join(inside)}" if inside else ""]
    return list(filter(None, lines))
