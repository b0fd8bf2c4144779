"""A summary made with no model. It only quotes: requests, calls, identifiers and the last reply.

An earlier summary is read back into the same sections, so folding again and again keeps the shape.
"""

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from transcript.messages.copies import HISTORY
from transcript.messages.dialects import dialect_of
from transcript.messages.identifiers import identifiers
from transcript.messages.mending import valid_text
from transcript.messages.parts import Call, Result, as_text
from transcript.messages.text import abridge, shorten
from transcript.messages.tokens import count_text, count_tokens
from transcript.models import Message

LABEL = "[Extractive summary: excerpts, oldest first]"

_SMALL = 200  # tokens; a summary may reach this size even if its sources are smaller
_MISSES = 8  # excerpts that did not fit, after which a section is closed
_READ_CHARS = 8_000  # of each text
_LINE_CHARS, _ARGUMENT_CHARS, _OUTCOME_CHARS = 1_200, 120, 80
_CALLS = _SEEN = 40  # the newest calls, and the identifiers most often seen


class _Section(NamedTuple):
    title: str
    share: int  # its claim on the budget
    inline: bool = False


NOTES = _Section("Earlier notes", 8)
REQUESTS = _Section("Requests", 8)
CALLS = _Section("Calls", 3)
GIVEN = _Section("Identifiers from the user", 2, inline=True)
SEEN = _Section("Other identifiers", 2, inline=True)
LAST = _Section("Last reply", 3)
_SECTIONS = {each.title: each for each in (NOTES, REQUESTS, CALLS, GIVEN, SEEN, LAST)}

_BULLET = re.compile(r"^(?:[-*•]|\d{1,3}[.)])\s+")
_HEADING = re.compile(r"#{1,6} (.+)|\*\*([^*]+?):?\*\*:?")
_TERM = re.compile(r"[\u3040-\u9fff]{2}|[^\W\u3040-\u9fff]{4,}")
# Hosts put their own instructions into the user's messages. Those are no request.
_INJECTED = re.compile(
    r"<([\w-]{0,30}(?:instructions|context|reminder))>.*?(?:</\1>|\Z)", re.I | re.S
)
_CONTROLS = re.compile(r"\x1b\[[\d;?]{0,20}[A-Za-z]|[\x00-\x08\x0e-\x1f]")


def extract(
    messages: Sequence[Message], *, max_tokens: int, earlier: Sequence[str] = (), focus: str = ""
) -> str:
    """Summarise `earlier` summaries and then the messages, favouring the words of `focus`."""
    size = 0
    for tokens in chain(map(count_text, earlier), map(count_tokens, messages)):
        if (size := size + tokens) >= max_tokens:
            break
    excerpts = _Excerpts(messages, earlier)
    return _written(excerpts, _terms(focus), min(max_tokens, max(size, _SMALL)))


def key_identifiers(messages: Sequence[Message], earlier: Sequence[str] = ()) -> list[str]:
    """The paths, addresses and codes that a summary can least afford to lose, in that order."""
    excerpts = _Excerpts(messages, earlier)
    return _by_turns(excerpts.ranked(GIVEN), excerpts.ranked(SEEN))


class _Excerpts:
    """Those of each section, oldest first, each once."""

    def __init__(self, messages: Sequence[Message], earlier: Iterable[str]) -> None:
        self.found: dict[_Section, dict[str, None]] = {each: {} for each in _SECTIONS.values()}
        self._mentions: Counter[str] = Counter()
        self._waiting: dict[str, Call] = {}
        for summary in earlier:
            self._read_summary(summary)
        for message in messages:
            self._read_message(message)
        self._give_up_waiting()

    def ranked(self, section: _Section) -> list[str]:
        """The most important first. A task is set at the start, and goes on from the end."""
        oldest = [*self.found[section]]
        if section is SEEN:
            return sorted(oldest, key=self._mentions.__getitem__)[::-1][:_SEEN]
        if section is CALLS:
            return oldest[::-1][:_CALLS]
        return _by_turns(oldest, oldest[::-1])

    def _add(self, section: _Section, text: str) -> None:
        if line := _line(text, _LINE_CHARS):
            found = self.found[section]
            if section is LAST:
                found.clear()
            elif line != next(iter(found), None):
                found.pop(line, None)
            found[line] = None

    def _mention(self, section: _Section, text: str, weight: int = 1) -> None:
        for name in identifiers(shorten(text, _READ_CHARS)):
            self._add(section, name)
            self._mentions[name] += weight

    def _read_summary(self, summary: str) -> None:
        """Ours goes back into its sections. Anyone else's lines are notes, under their headings."""
        section, lead, ours = NOTES, "", False
        for line in map(str.strip, summary.splitlines()):
            if line == LABEL or (ours and not line):
                section, lead, ours = NOTES, "", bool(line)
            elif heading := _HEADING.fullmatch(line):
                title = "".join(heading.groups(""))
                section, lead = (_SECTIONS.get(title, NOTES), "") if ours else (NOTES, f"{title}: ")
            elif text := _BULLET.sub("", line):
                if not section.inline:
                    self._add(section, lead + text)
                self._mention(GIVEN if section in (REQUESTS, GIVEN) else SEEN, text, 3)

    def _read_message(self, message: Message) -> None:
        dialect = dialect_of(message)
        for result in dialect.results(message):
            self._read_result(result)
        role, said = dialect.role(message), dialect.spoken(message)
        if role == "user" and (request := _INJECTED.sub("", said).strip()):
            self._give_up_waiting()
            self._add(REQUESTS, request)
            # The middle of a long request was mostly pasted, and is not the user's own choice.
            self._mention(GIVEN, shorten(request, _LINE_CHARS))
        elif role == "assistant":
            self._add(LAST, said)
            self._mention(SEEN, said, 3)
        self._waiting |= {call.id: call for call in dialect.calls(message)}

    def _read_result(self, result: Result) -> None:
        call = self._waiting.pop(result.call_id, None)
        if result.text.startswith(HISTORY):  # it repeats what was said before
            return
        self._mention(SEEN, shorten(result.text, _LINE_CHARS))
        if call:
            failed = "failed: " * result.is_error
            self._add_call(call, failed + (_line(result.text, _OUTCOME_CHARS) or "(empty)"))

    def _give_up_waiting(self) -> None:
        while self._waiting:
            self._add_call(self._waiting.pop(next(iter(self._waiting))), "(no result)")

    def _add_call(self, call: Call, outcome: str) -> None:
        given = call.arguments
        if isinstance(given, dict):
            given = ", ".join(f"{k}={_line(as_text(v), _ARGUMENT_CHARS)}" for k, v in given.items())
        self._mention(SEEN, given, 3)
        self._add(CALLS, f"{call.name}({_line(given, 3 * _ARGUMENT_CHARS)}) → {outcome}")


def _written(excerpts: _Excerpts, focus: set[str], max_tokens: int) -> str:
    """Always take the excerpt that leaves its section furthest below its share."""
    taken: dict[tuple[_Section, str], str] = {}
    room, shown = max_tokens - count_text(LABEL), ""
    longest = min(max(max_tokens // 16, 36), 100)

    def offers(section: _Section) -> Iterator[float]:
        """Yield what the section would have had with its next excerpt; take that when resumed."""
        nonlocal room, shown
        ranked, spent, misses = excerpts.ranked(section), 0, 0
        if focus:  # a word that most of them have counts for little
            shared = {line: focus & _terms(line) for line in ranked}
            counts = Counter(chain.from_iterable(shared.values()))
            ranked.sort(key=lambda line: -sum(1 / counts[word] for word in shared[line]))
        for rank, line in enumerate(ranked):
            chief = section is LAST or (section is REQUESTS and rank < 2)
            limit = min(2 * longest, max(max_tokens // 5, 16)) if chief else longest
            text = line if section.inline else abridge(line, limit)
            cost = count_text(text) + 2 + (0 if spent else count_text(f"## {section.title}\n"))
            yield (spent + cost) / section.share
            if cost <= room and text and not (section.inline and line in shown):
                taken[section, line] = text
                room, spent, shown = room - cost, spent + cost, f"{shown}\n{text}"
            elif cost > room and (misses := misses + 1) > _MISSES:
                return

    def rendered() -> str:
        lines = [LABEL]
        for section, found in excerpts.found.items():
            if texts := [taken[section, line] for line in found if (section, line) in taken]:
                items = [", ".join(texts)] if section.inline else texts
                lines += [f"## {section.title}", *(f"- {item}" for item in items)]
        return "\n".join(lines)

    for _ in heapq.merge(*map(offers, excerpts.found)):
        pass
    while count_text(summary := rendered()) > max_tokens and taken:
        taken.popitem()
    return abridge(summary, max_tokens)


def _line(text: str, limit_chars: int) -> str:
    return " ".join(_CONTROLS.sub("", valid_text(shorten(text, limit_chars))).split())


def _terms(text: str) -> set[str]:
    return set(_TERM.findall(text.lower()))


def _by_turns(*rankings: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*rankings)))))
