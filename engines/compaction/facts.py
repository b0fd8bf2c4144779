"""The facts of a conversation, gathered into sections and ranked within each, with no model.

An earlier summary is read back into the same sections, and a fact's worth depends only on its
words and its age, so folding again and again keeps the shape and the best of the old facts.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from engines.compaction.identifiers import identifiers
from engines.context.text import shorten
from transcript import Message
from transcript.messages import Call, Result, as_text, dialect_of, role_of, valid_text

LABEL = "[Extractive summary: excerpts, oldest first]"

_SAID_CHARS = 8_000  # read of each message
_RESULT_CHARS = 2_000
_FACT_CHARS = 1_200
_DETAILED = 4_000  # the newest messages; of older ones only the user's words are read


@dataclass(frozen=True, eq=False)
class Section:
    """`share` is its claim on the budget. `heading` knows its like in a model's summary."""

    title: str
    share: float
    heading: str
    inline: bool = False


REQUESTS = Section("Requests", 6, "request|goal|objective|目标|请求|需求")
CONSTRAINTS = Section("Constraints", 3, "constraint|preference|rule|约束|要求")
NOTES = Section("Earlier notes", 4, "note|context|fact")
DECISIONS = Section("Decisions and findings", 5, "decision|progress|done|finding|决定|进展")
ACTIONS = Section("Actions", 2, "action")
CHANGED = Section("Files changed", 2.5, "(?:chang|modifi)ed.files|files.(?:chang|modif)", True)
READ = Section("Files read", 0.8, "read.files|files.read", True)
ERRORS = Section("Errors met", 1.2, "error|错误")
GIVEN = Section("Identifiers from the user", 2, "from the user", True)
SEEN = Section("Other identifiers", 1, "identifier|标识", True)
OPEN = Section("Open work", 2, "open|next|to.?do|pending|in progress|blocked|待办|下一步")
LATEST = Section("Last reply", 2, "last reply")
SECTIONS = (
    *(REQUESTS, CONSTRAINTS, NOTES, DECISIONS, ACTIONS, CHANGED, READ, ERRORS),
    *(GIVEN, SEEN, OPEN, LATEST),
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


def key_identifiers(messages: Sequence[Message], earlier: Sequence[str] = ()) -> list[str]:
    """The identifiers that a summary can least afford to lose, the most important first."""
    facts = Facts(messages, earlier)
    return _alternate(*(facts.ranked(section) for section in (GIVEN, CHANGED, SEEN)))


class Facts:
    """The facts of each section, oldest first. A repeated fact counts as new, bar the first."""

    def __init__(
        self, messages: Sequence[Message], earlier: Iterable[str], focus: str = ""
    ) -> None:
        self._focus = _terms(focus)
        self.found: dict[Section, dict[str, int]] = {section: {} for section in SECTIONS}
        self._mentions: Counter[str] = Counter()
        self._waiting: dict[str, Call] = {}
        self._clock = 0
        for summary in earlier:
            self._read_summary(_clean(summary))
        for message in messages[:-_DETAILED]:
            if role_of(message) == "user":
                self._read_request(dialect_of(message).spoken(message))
        for message in messages[-_DETAILED:]:
            self._read_message(message)
        for call in self._waiting.values():
            self._add(OPEN, f"No result yet: {_describe(call)}")

    def ranked(self, section: Section) -> list[str]:
        """The section's facts, the most important first."""
        facts = self._dated(section)
        newest = facts[::-1]
        if section is SEEN:
            return sorted(newest, key=lambda fact: -self._mentions[fact])[:40]
        if section is GIVEN:
            return _alternate(facts, newest)
        if section is CONSTRAINTS:
            standing = [fact for fact in facts if _STANDING.search(fact)]
            return list(dict.fromkeys(_alternate(standing, standing[::-1]) + newest))
        if section is NOTES:
            return sorted(facts, key=lambda fact: not identifiers(fact))
        if section is READ:
            return [fact for fact in newest if fact not in self.found[CHANGED]]
        if section is OPEN:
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
        requests = self._dated(REQUESTS)
        opening = next(filter(_says_something, requests[:3]), None)
        last = next(filter(_says_something, requests[:-4:-1]), None)
        return _alternate([opening or requests[0], last or "", requests[-1]]) if requests else []

    def _dated(self, section: Section) -> list[str]:
        return sorted(self.found[section], key=self.found[section].__getitem__)

    def _add(self, section: Section, fact: str) -> None:
        if fact := _line(fact):
            self._clock += 1
            found = self.found[section]
            if fact != next(iter(found), None) or section is not REQUESTS:
                found[fact] = self._clock

    def _mention(self, text: str, weight: int) -> None:
        for name in identifiers(text):
            self._add(SEEN, name)
            self._mentions[name] += weight

    def _read_summary(self, summary: str) -> None:
        section = NOTES
        for line in map(str.strip, summary.splitlines()):
            fact = _BULLET.sub("", line)
            if line == LABEL or re.fullmatch(r"</[\w-]+>", line):
                section = NOTES
            elif heading := _HEADING.fullmatch(line):
                section = _section_of("".join(heading.groups("")))
            elif section.inline:
                for name in _unfold(fact) if summary.startswith(LABEL) else identifiers(fact):
                    self._add(section, name)
                    self._mentions[name] += 4
            else:
                if section is LATEST:
                    self.found[LATEST].clear()
                for sentence in _sentences(line) if section is NOTES else [fact]:
                    self._add(section, sentence)
                if section in (REQUESTS, CONSTRAINTS):
                    self._give(fact)
                else:
                    self._mention(fact, 3)

    def _give(self, text: str) -> None:
        for name in identifiers(text):
            self._add(GIVEN, name)

    def _read_message(self, message: Message) -> None:
        dialect = dialect_of(message)
        role = dialect.role(message)
        for result in dialect.results(message):
            self._read_result(result)
        if role == "user":
            self._read_request(dialect.spoken(message))
        elif role == "assistant":
            self._read_reply(dialect.spoken(message))
        for call in dialect.calls(message):
            self._waiting[call.id] = call

    def _read_request(self, text: str) -> None:
        said = _excerpt(text.strip(), _SAID_CHARS)
        if said.startswith("$ "):  # a command that the user ran, with its output
            self._add(ACTIONS, "the user ran: " + said[2:].partition("\n")[0])
            return
        for sentence in _sentences(said):
            if sentence[-1] not in "?？" and (_STANDING.search(sentence) or _WISH.search(sentence)):
                self._add(CONSTRAINTS, sentence)
        # Hosts put their own instructions in the user's messages. Those are no request.
        request = _INJECTED.sub("", said).strip()
        if not request or (request != said and _HEADING.fullmatch(request)):
            return
        self._waiting.clear()
        self._add(REQUESTS, request)
        # The middle of a long request was mostly pasted, and is not the user's own choice.
        self._give(_excerpt(request, _FACT_CHARS))
        if len(request) > _FACT_CHARS:
            self._mention(request, 1)

    def _read_reply(self, text: str) -> None:
        said = _excerpt(text.strip(), _SAID_CHARS)
        if not _TERM.search(said):
            return
        self._mention(said, 3)
        self.found[LATEST].clear()
        sentences = list(_sentences(said))
        self._add(LATEST, " ".join(sentences))
        for sentence in sentences:
            if sentence[-1] in "?？" or _FILLER.match(sentence):
                continue
            if _PENDING.search(sentence) and sentence[-1] not in ":：":
                self._add(OPEN, sentence)
            elif _DECIDED.search(sentence) and _says_something(sentence):
                self._add(DECISIONS, sentence.rstrip(":："))

    def _read_result(self, result: Result) -> None:
        call = self._waiting.pop(result.call_id, None) or Call(result.call_id, "tool", "")
        text = _excerpt(result.text, _RESULT_CHARS)
        if result.is_error or _FAILED.match(text):
            lines = text.strip().splitlines() or ["failed"]
            fault = next(filter(_FAULT.search, reversed(lines)), lines[0])
            self._add(ERRORS, f"{_excerpt(_command(call), 60) or valid_text(call.name)}: {fault}")
            self._mention(fault, 2)
            return
        self._mention(text, 1)
        if plan := _plan(call):
            self.found[OPEN].clear()
            for task, status in plan:
                if status in ("pending", "in_progress"):
                    self._add(OPEN, task)
            return
        if files := _files(call):
            for section, path in files:
                self._add(section, path)
            return
        action = _describe(call)
        self._mention(action, 2)
        if call.arguments and not _LOOKS.match(_command(call) or call.name.lower()):
            self._add(ACTIONS, action)


def _files(call: Call) -> list[tuple[Section, str]]:
    """The files that a call read or changed, going by the words that tools commonly use."""
    if patched := _PATCHED.findall(as_text(call.arguments)):
        return [(CHANGED, valid_text(path)) for path in patched]
    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    verb = f"{_command(call)[:20] or call.name}".lower()
    section = CHANGED if _WRITES.search(verb) else READ if _READS.search(verb) else None
    paths = (value for key, value in arguments.items() if _PATH_KEY.fullmatch(key))
    return [(section, valid_text(path)) for path in paths if section and isinstance(path, str)]


def _plan(call: Call) -> list[tuple[str, object]]:
    """The tasks and their statuses, if the call sets out a to-do list."""
    values = call.arguments.values() if isinstance(call.arguments, dict) else ()
    return [
        (valid_text(as_text(task)), item["status"])
        for item in chain.from_iterable(value for value in values if isinstance(value, list))
        if isinstance(item, dict) and "status" in item
        if (task := item.get("content") or item.get("step") or item.get("task"))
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
    return _NOISE.sub("", valid_text(text))


def _excerpt(text: str, limit_chars: int) -> str:
    return _clean(shorten(text, limit_chars))


def _line(text: str) -> str:
    return " ".join(_excerpt(text, _FACT_CHARS).split())


def _terms(text: str) -> set[str]:
    return set(_TERM.findall(text.lower()))


def _says_something(text: str) -> bool:
    return len(_terms(text)) > 2


def _section_of(title: str) -> Section:
    same = (section for section in SECTIONS if section.title == title)
    alike = (section for section in SECTIONS[::-1] if re.search(section.heading, title, re.I))
    return next(chain(same, alike), NOTES)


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


def _unfold(line: str) -> list[str]:
    """The names in a line that `extract` wrote, which may give their folder once."""
    folder, names = under.groups() if (under := _UNDER.fullmatch(line)) else ("", line)
    return [folder + name for name in names.split(", ")]
