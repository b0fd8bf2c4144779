"""A summary made with no model, from the conversation's own sentences.

Facts are gathered into sections, ranked within each, and taken in turn until the budget is spent.
An earlier summary is read back into the same sections, and a fact's worth depends only on its
words and its age, so folding again and again keeps the shape and the best of the old facts.
"""

import heapq
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from engines.context.identifiers import identifiers
from engines.context.text import abridge, shorten, valid
from transcript.messages import Call, Result, count_text, count_tokens, dialect_of, role_of
from transcript.messages.parts import Text, as_text, first, objects
from transcript.models import Message

LABEL = "[Extractive summary: excerpts, oldest first]"

_SAID_CHARS = 8_000  # read of each message
_RESULT_CHARS = 2_000
_FACT_CHARS = 1_200
_SMALL = 200  # tokens; a summary may reach this size even if its sources are smaller
_DETAILED = 4_000  # the newest messages; of older ones only the user's words are read
_MISSES = 8  # facts that did not fit, after which a section is closed


@dataclass(frozen=True, eq=False)
class _Section:
    """`share` is its claim on the budget. `heading` knows its like in a model's summary."""

    title: str
    share: float
    heading: str
    inline: bool = False


_REQUESTS = _Section("Requests", 6, "request|goal|objective|目标|请求|需求")
_CONSTRAINTS = _Section("Constraints", 3, "constraint|preference|rule|约束|要求")
_NOTES = _Section("Earlier notes", 4, "note|context|fact")
_DECISIONS = _Section("Decisions and findings", 5, "decision|progress|done|finding|决定|进展")
_ACTIONS = _Section("Actions", 2, "action")
_CHANGED = _Section("Files changed", 2.5, "(?:chang|modifi)ed.files|files.(?:chang|modif)", True)
_READ = _Section("Files read", 0.8, "read.files|files.read", True)
_ERRORS = _Section("Errors met", 1.2, "error|错误")
_GIVEN = _Section("Identifiers from the user", 2, "from the user", True)
_SEEN = _Section("Other identifiers", 1, "identifier|标识", True)
_OPEN = _Section("Open work", 2, "open|next|to.?do|pending|in progress|blocked|待办|下一步")
_LATEST = _Section("Last reply", 2, "last reply")
_SECTIONS = (
    *(_REQUESTS, _CONSTRAINTS, _NOTES, _DECISIONS, _ACTIONS, _CHANGED, _READ, _ERRORS),
    *(_GIVEN, _SEEN, _OPEN, _LATEST),
)


def _cue(english: str, chinese: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{english})\b|{chinese}", re.IGNORECASE)


_STANDING = _cue(
    r"(?:^|(?<=[,:] )|(?<=please )|(?<=and )|(?<=but )|(?<=you )|(?<=we ))(?:always|never)|must"
    r"|from now on|under no circumstances|remember (?:that|to)"
    r"|at all times|allergic|(?:do not|don.t) ever",
    "必须|务必|永远|始终|一律|禁止|不得|千万|记住|以后都|绝不|过敏",
)
_WISH = _cue(
    r"(?:^|(?<=[,:] )|(?<=please )|(?<=and )|(?<=but ))(?:do not|don.?t|avoid|keep|only)"
    r"|(?:do not|don.?t) want|should(?: not|n.?t| never| always| only)|make sure|prefer"
    r"|only use|use only|no (?:more|later) than|at most|deadline|budget is",
    "不要|不能|只能|只用|请勿|不超过|确保",
)
_DECIDED = _cue(
    r"decided?|decision|chose|agreed|instead of|going with|we.ll use|will use|root cause|because"
    r"|the (?:issue|problem|bug|fix|cause|solution) (?:is|was)|turns out|fixed|resolved|committed"
    r"|ha(?:s|ve) been|successfully|confirmed|cannot|not (?:allowed|possible|eligible)"
    r"|added|removed|renamed|replaced|moved|created|implemented|updated|changed|cancell?ed"
    r"|now (?:uses|has|returns|works|supports)|total|refund(?:ed)?",
    "决定|采用|选择|改为|改用|原因|因为|已经|已|修复|完成|无法",
)
_PENDING = _cue(
    r"todo|next steps?|still (?:needs?|fail\w*|have to|missing|open)|not yet|remains? to"
    r"|follow.up|blocked (?:on|by)|waiting (?:for|on)",
    "待办|下一步|尚未|还需|还没|仍需|稍后",
)
_FILLER = re.compile(
    r"(?:(?:now|ok(?:ay)?|good|great|first|next|so|but|actually|wait)\W+)?"
    r"(?:let me|let's|i(?:'ll| will| need to) (?:now )?(?:check|look|read|see|start))"
    r"|now (?:update|add|fix)|if you "
    r"|thank|feel free|please (?:provide|let me|confirm)|you're welcome|让我",
    re.IGNORECASE,
)
_FAILED = re.compile(r"\s*(?:error\b|traceback \(|fatal:|\{\s*\"error\"|错误)", re.IGNORECASE)
_FAULT = re.compile(r"error|exception|fail|fatal|denied|not found|错误|失败", re.IGNORECASE)
_WRITES = re.compile(r"write|edit|patch|creat|replac|insert|append|delet|remov|mov|renam|sav")
_READS = re.compile(r"read|view|open|^cat$")
_LOOKS = re.compile(
    r"(?:get|list|search|find|grep|rg|glob|ls|cat|head|tail|sed -n"
    r"|wc|nl|think|git (?:status|diff|log|show))(?![a-z])"
)
_PATH_KEY = re.compile(r"(?:target_?|notebook_?)?(?:file_?(?:path|name)?|path)", re.IGNORECASE)
_PATCHED = re.compile(r"\*\*\* (?:Add|Update|Delete) File: ([^\n\\\"]{1,200})")
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s+(?=[^a-z])|(?<=\d\d[.!?])\s+|(?<=[。！？])")
_BULLET = re.compile(r"^(?:[-*•>]|\d{1,3}[.)])\s+")
_HEADING = re.compile(r"#{1,6} (.+)|\*\*([^*]+)\*\*:?|<([\w-]+)>|([^-*].{0,30})[:：]")
_TERM = re.compile(r"[\u3040-\u9fff]{2}|[^\W\u3040-\u9fff]{4,}")
_INJECTED = re.compile(
    r"<([\w-]{0,30}(?:instructions|context|reminder))>.*?(?:</\1>|\Z)", re.I | re.S
)
_UNDER = re.compile(r"under (.+?/): (.+)")
_NOISE = re.compile(r"\x1b\[[\d;?]{0,20}[A-Za-z]|[\x00-\x08\x0e-\x1f]")


def extract(
    messages: Sequence[Message], *, max_tokens: int, earlier: Sequence[str] = (), focus: str = ""
) -> str:
    """Summarise `earlier` summaries and then the messages, favouring the words of `focus`."""
    size = 0
    for tokens in chain(map(count_text, earlier), map(count_tokens, messages)):
        if (size := size + tokens) >= max_tokens:
            break
    return _write(_Facts(messages, earlier, focus), min(max_tokens, max(size, _SMALL)))


def key_identifiers(messages: Sequence[Message], earlier: Sequence[str] = ()) -> list[str]:
    """The identifiers that a summary can least afford to lose, the most important first."""
    facts = _Facts(messages, earlier)
    return _alternate(*(facts.ranked(section) for section in (_GIVEN, _CHANGED, _SEEN)))


class _Facts:
    """The facts of each section, oldest first. A repeated fact counts as new, bar the first."""

    def __init__(
        self, messages: Sequence[Message], earlier: Iterable[str], focus: str = ""
    ) -> None:
        self._focus = _terms(focus)
        self.found: dict[_Section, dict[str, int]] = {section: {} for section in _SECTIONS}
        self._mentions: Counter[str] = Counter()
        self._waiting: dict[str, Call] = {}
        self._clock = 0
        for summary in earlier:
            self._read_summary(_clean(summary))
        for message in messages[:-_DETAILED]:
            if role_of(message) == "user":
                self._read_request(spoken(message))
        for message in messages[-_DETAILED:]:
            self._read_message(message)
        for call in self._waiting.values():
            self._add(_OPEN, f"No result yet: {_describe(call)}")

    def ranked(self, section: _Section) -> list[str]:
        """The section's facts, the most important first."""
        facts = self._dated(section)
        newest = facts[::-1]
        if section is _SEEN:
            return sorted(newest, key=lambda fact: -self._mentions[fact])[:40]
        if section is _GIVEN:
            return _alternate(facts, newest)
        if section is _CONSTRAINTS:
            standing = [fact for fact in facts if _STANDING.search(fact)]
            return list(dict.fromkeys(_alternate(standing, standing[::-1]) + newest))
        if section is _NOTES:
            return sorted(facts, key=lambda fact: not identifiers(fact))
        if section is _READ:
            return [fact for fact in newest if fact not in self.found[_CHANGED]]
        if section is _OPEN:
            return newest[:10]  # older ones were most likely done since
        if section.inline:
            return newest
        # Recent facts gain, and a fact loses for each newer one that opens with the same words.
        worth: dict[str, float] = {}
        alike: Counter[tuple[str, ...]] = Counter()
        for age, fact in enumerate(newest):
            opening = tuple(re.findall(r"[^\W\d]+", fact[:60])[:4])
            alike[opening] += 1
            focused = bool(self._focus and self._focus & _terms(fact))
            recent = (1 - age / len(facts)) ** 3
            worth[fact] = _worth(fact) + 3 * focused + 2 * recent - math.log2(alike[opening])
        return sorted(newest, key=lambda fact: -worth[fact])

    def anchors(self) -> list[str]:
        """The first request and the last, looking past a greeting or a bare "go on"."""
        requests = self._dated(_REQUESTS)
        opening = next(filter(_says_something, requests[:3]), None)
        last = next(filter(_says_something, requests[:-4:-1]), None)
        return _alternate([opening or requests[0], last or "", requests[-1]]) if requests else []

    def _dated(self, section: _Section) -> list[str]:
        return sorted(self.found[section], key=self.found[section].__getitem__)

    def _add(self, section: _Section, fact: str) -> None:
        if fact := _line(fact):
            self._clock += 1
            found = self.found[section]
            if fact != next(iter(found), None) or section is not _REQUESTS:
                found[fact] = self._clock

    def _mention(self, text: str, weight: int) -> None:
        for name in identifiers(text):
            self._add(_SEEN, name)
            self._mentions[name] += weight

    def _read_summary(self, summary: str) -> None:
        section = _NOTES
        for line in map(str.strip, summary.splitlines()):
            fact = _BULLET.sub("", line)
            if line == LABEL or re.fullmatch(r"</[\w-]+>", line):
                section = _NOTES
            elif heading := _HEADING.fullmatch(line):
                section = _section_of("".join(heading.groups("")))
            elif section.inline:
                for name in _unfold(fact) if summary.startswith(LABEL) else identifiers(fact):
                    self._add(section, name)
                    self._mentions[name] += 4
            else:
                if section is _LATEST:
                    self.found[_LATEST].clear()
                for sentence in _sentences(line) if section is _NOTES else [fact]:
                    self._add(section, sentence)
                if section in (_REQUESTS, _CONSTRAINTS):
                    self._give(fact)
                else:
                    self._mention(fact, 3)

    def _give(self, text: str) -> None:
        for name in identifiers(text):
            self._add(_GIVEN, name)

    def _read_message(self, message: Message) -> None:
        dialect = dialect_of(message)
        role = dialect.role(message)
        for result in dialect.results(message):
            self._read_result(result)
        if role == "user":
            self._read_request(spoken(message))
        elif role == "assistant":
            self._read_reply(spoken(message))
        for call in dialect.calls(message):
            self._waiting[call.id] = call

    def _read_request(self, text: str) -> None:
        said = _excerpt(text, _SAID_CHARS)
        if said.startswith("$ "):  # a command that the user ran, with its output
            self._add(_ACTIONS, "the user ran: " + said[2:].partition("\n")[0])
            return
        for sentence in _sentences(said):
            if sentence[-1] not in "?？" and (_STANDING.search(sentence) or _WISH.search(sentence)):
                self._add(_CONSTRAINTS, sentence)
        # Hosts put their own instructions in the user's messages. Those are no request.
        request = _INJECTED.sub("", said).strip()
        if not request or (request != said and _HEADING.fullmatch(request)):
            return
        self._waiting.clear()
        self._add(_REQUESTS, request)
        # The middle of a long request was mostly pasted, and is not the user's own choice.
        self._give(_excerpt(request, _FACT_CHARS))
        if len(request) > _FACT_CHARS:
            self._mention(request, 1)

    def _read_reply(self, text: str) -> None:
        said = _excerpt(text, _SAID_CHARS)
        if not _TERM.search(said):
            return
        self._mention(said, 3)
        self.found[_LATEST].clear()
        sentences = list(_sentences(said))
        self._add(_LATEST, " ".join(sentences))
        for sentence in sentences:
            if sentence[-1] in "?？" or _FILLER.match(sentence):
                continue
            if _PENDING.search(sentence) and sentence[-1] not in ":：":
                self._add(_OPEN, sentence)
            elif _DECIDED.search(sentence) and _says_something(sentence):
                self._add(_DECISIONS, sentence.rstrip(":："))

    def _read_result(self, result: Result) -> None:
        call = self._waiting.pop(result.call_id, None) or Call(result.call_id, "tool", "")
        text = _excerpt(result.text, _RESULT_CHARS)
        if result.is_error or _FAILED.match(text):
            lines = text.strip().splitlines() or ["failed"]
            fault = next(filter(_FAULT.search, reversed(lines)), lines[0])
            self._add(_ERRORS, f"{_excerpt(_command(call), 60) or valid(call.name)}: {fault}")
            self._mention(fault, 2)
            return
        self._mention(text, 1)
        if plan := _plan(call):
            self.found[_OPEN].clear()
            for task, status in plan:
                if status in ("pending", "in_progress"):
                    self._add(_OPEN, task)
            return
        if files := _files(call):
            for section, path in files:
                self._add(section, path)
            return
        action = _describe(call)
        self._mention(action, 2)
        if call.arguments and not _LOOKS.match(_command(call) or call.name.lower()):
            self._add(_ACTIONS, action)


def spoken(message: Message) -> str:
    """What a message says itself, apart from the results that it carries."""
    parts = dialect_of(message).parts(message)
    return "\n".join(part.text for part in parts if isinstance(part, Text)).strip()


def _files(call: Call) -> list[tuple[_Section, str]]:
    """The files that a call read or changed, going by the words that tools commonly use."""
    if patched := _PATCHED.findall(as_text(call.arguments)):
        return [(_CHANGED, valid(path)) for path in patched]
    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    verb = f"{_command(call)[:20] or call.name}".lower()
    section = _CHANGED if _WRITES.search(verb) else _READ if _READS.search(verb) else None
    paths = (value for key, value in arguments.items() if _PATH_KEY.fullmatch(key))
    return [(section, valid(path)) for path in paths if section and isinstance(path, str)]


def _plan(call: Call) -> list[tuple[str, object]]:
    """The tasks and their statuses, if the call sets out a to-do list."""
    values = call.arguments.values() if isinstance(call.arguments, dict) else ()
    return [
        (valid(as_text(task)), item["status"])
        for item in chain.from_iterable(map(objects, values))
        if "status" in item and (task := first(item, "content", "step", "task"))
    ]


def _command(call: Call) -> str:
    """The command that a shell-like tool was given, less a leading change of folder."""
    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    command = arguments.get("command") or arguments.get("cmd")
    if isinstance(command, list):
        command = " ".join(map(as_text, command))
    return re.sub(r"^(?:\w*sh -l?c )?(?:cd \S+ && )?", "", as_text(command))


def _describe(call: Call) -> str:
    detail = _command(call) or call.arguments
    if isinstance(detail, dict):
        detail = ", ".join(f"{key}={as_text(value)}" for key, value in detail.items())
    return _clean(f"{call.name}: {detail[:_FACT_CHARS]}")


def _clean(text: str) -> str:
    return _NOISE.sub("", valid(text))


def _excerpt(text: str, limit_chars: int) -> str:
    return _clean(shorten(text, limit_chars))


def _line(text: str) -> str:
    return " ".join(_excerpt(text, _FACT_CHARS).split())


def _terms(text: str) -> set[str]:
    return set(_TERM.findall(text.lower()))


def _says_something(text: str) -> bool:
    return len(_terms(text)) > 2


def _section_of(title: str) -> _Section:
    same = (section for section in _SECTIONS if section.title == title)
    alike = (section for section in _SECTIONS[::-1] if re.search(section.heading, title, re.I))
    return next(chain(same, alike), _NOTES)


def _sentences(text: str) -> Iterator[str]:
    """The sentences of prose: not of code, tables or headings."""
    for prose in text.split("```")[::2]:
        for line in map(str.strip, prose.splitlines()):
            if not line.startswith(("|", "#", "//", "* @", "/*")):
                plain = _BULLET.sub("", line).replace("**", "")
                yield from filter(None, map(str.strip, _SENTENCE_END.split(plain)))


def _worth(fact: str) -> float:
    """How much a sentence says: its distinct words, with more for specifics and for decisions."""
    words = min(len(_terms(fact)), 16)
    return math.log2(1 + words) + bool(identifiers(fact)) + min(len(_DECIDED.findall(fact)), 2) / 2


def _alternate(*rankings: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*rankings)))))


class _Page:
    """The facts taken so far, and the room that is left."""

    def __init__(self, facts: _Facts, max_tokens: int) -> None:
        self._facts = facts
        self._folders = {one: _shared_folder(facts.found[one]) for one in (_CHANGED, _READ)}
        self._opened: set[_Section] = set()
        self._shown = ""
        self.taken: list[tuple[_Section, str, str]] = []
        self.room = max_tokens - count_text(LABEL)

    def quote(self, section: _Section, fact: str, max_tokens: int) -> tuple[str, int]:
        """A fact as it would be shown, and the tokens that this would take."""
        folder = self._folders.get(section, "")
        text = fact if section.inline else abridge(fact, max_tokens)
        heading = "" if section in self._opened else f"## {section.title}\n{folder}"
        return text, count_text(heading) + count_text(text.removeprefix(folder)) + 2

    def take(self, section: _Section, fact: str, text: str, cost: int) -> bool:
        repeated = section not in (_REQUESTS, _CONSTRAINTS, _CHANGED) and fact in self._shown
        if repeated or not text or cost > self.room:
            return False
        self.taken.append((section, fact, text))
        self._opened.add(section)
        self._shown += f"\n{text}"
        self.room -= cost
        return True

    def render(self) -> str:
        lines = [LABEL]
        for section in _SECTIONS:
            dates = self._facts.found[section]
            dated = sorted((dates[fact], text) for one, fact, text in self.taken if one is section)
            if texts := list(dict.fromkeys(text for _, text in dated)):
                items = _fold(texts, self._folders.get(section, "")) if section.inline else texts
                lines += [f"## {section.title}", *(f"- {item}" for item in items)]
        return "\n".join(lines)


def _write(facts: _Facts, max_tokens: int) -> str:
    """Take the anchors, then always the fact that leaves its section furthest below its share."""
    page = _Page(facts, max_tokens)
    longest = min(max(max_tokens // 16, 36), 100)
    anchors = facts.anchors()
    for fact in anchors:
        limit = min(2 * longest, max(page.room // 5, 16))
        page.take(_REQUESTS, fact, *page.quote(_REQUESTS, fact, limit))

    def offers(section: _Section) -> Iterator[float]:
        """Yield what the section would have had with its next fact; take that when resumed."""
        spent = misses = 0
        for fact in facts.ranked(section):
            if section is not _REQUESTS or fact not in anchors:
                text, cost = page.quote(section, fact, longest * (2 if section is _LATEST else 1))
                yield (spent + cost) / section.share
                if page.take(section, fact, text, cost):
                    spent += cost
                elif cost > page.room and (misses := misses + 1) > _MISSES:
                    return

    for _ in heapq.merge(*map(offers, _SECTIONS)):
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


def _unfold(line: str) -> list[str]:
    folder, names = under.groups() if (under := _UNDER.fullmatch(line)) else ("", line)
    return [folder + name for name in names.split(", ")]
