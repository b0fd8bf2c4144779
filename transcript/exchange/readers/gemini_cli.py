"""Gemini CLI's sessions, as messages of Gemini's API.

It writes a reply again each time that its calls return. So the reply's words, each run of calls
and their results are a message each, and a longer file only adds to them.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from transcript.exchange import documents
from transcript.exchange.files import File, bare, not_a_record
from transcript.exchange.steps import Problem, Source, Step, time_of, titled, unknown
from transcript.messages.mending import without
from transcript.messages.parts import mapping, objects, string
from transcript.models import Json

_ROLES = {"user": "user", "gemini": "model"}
_NOTICES = ("info", "error", "warning")
_CALL, _RESULT = "functionCall", "functionResponse"


class _Said(NamedTuple):
    record: str
    id: str
    at: int | None
    message: Json
    number: int


def claims(file: File) -> bool:
    if file.start.startswith(b"["):
        return False
    return bool(_header(file)) or file.begins_with("projectHash", "sessionId")


def _header(file: File) -> Json:
    return next((each for each in file.opening if each.keys() >= {"projectHash", "sessionId"}), {})


def read(file: File) -> Iterator[Source]:
    records: Iterable[tuple[int, Any]] = ((line, record) for line, _, record in file.lines())
    if not (header := _header(file)):  # older sessions are one document, rewritten whole
        header = documents.whole(file.open())
        records = [(1, header)]
    name, parent = file.stem, None
    if header.get("kind") == "subagent":  # in a folder that has its parent's id
        folder = file.path.absolute().parent
        if found := sorted(folder.parent.glob(f"session-*-{folder.name[:8]}.json*")):
            name, parent = f"{bare(found[0]).name}/{name}", file.prefix + bare(found[0]).name
    origin = f"gemini-cli:{header.get('sessionId')}"
    yield Source(file.key_or(name), origin, _Session().steps(records), parent)


class _Session:
    """It holds the history that is in force, as Gemini CLI does, since that may be stored again."""

    def __init__(self) -> None:
        self._live: list[_Said] = []
        self._known: dict[str, list[_Said]] = {}  # by record, whether in force or not
        self._order: dict[str, None] = {}  # the records in force, with the notices among them
        self._numbers: dict[str, int] = {}  # of each message's newest copy, by its first id
        self._calls: set[tuple[str, str]] = set()  # those given so far, by record and id
        self._answered: set[str] = set()
        self._attached: list[Json] = []  # to the results of the newest reply
        self._messages = 0
        self._name, self._line = "", 0

    def steps(self, records: Iterable[tuple[int, Any]]) -> Iterator[Step | Problem]:
        for position, (self._line, record) in enumerate(records):
            self._name = "#document" if "messages" in mapping(record) else f"#{position}"
            if type(record) is not dict:
                yield not_a_record(self._line, record)
            elif "id" in record and "$patch" not in record:
                yield from self._record(record, self._name)
            else:
                yield from self._change(record)

    def _change(self, record: Json) -> Iterator[Step | Problem]:
        fields, patch = mapping(record.get("$set")) or record, mapping(record.get("$patch"))
        at, rest = time_of(fields.get("lastUpdated")), without(fields, "messages")
        rest = rest if fields is record else {"$set": rest}
        yield Step("note", self._name, self._line, at, rest, optional="messages" in record)
        yield from titled(fields.get("summary"), self._line)
        if "$rewindTo" in record:
            order, target = [*self._order], record["$rewindTo"]
            yield from self._become(order[: order.index(target)] if target in order else [], at)
        elif patch:
            for update in [patch, *objects(patch.get("updates"))]:
                yield from self._revise(update, at)
            gone, last = (
                dict.fromkeys(map(str, _list(patch.get(f)))) for f in ("removeIds", "orderIds")
            )
            order = [n for n in self._order if n not in last] + [
                n for n in last if n in self._order
            ]
            yield from self._become([name for name in order if name not in gone], at)
        elif "messages" in fields:
            given = {str(each.get("id")): each for each in objects(fields["messages"])}
            for each in given.values():
                yield from self._revise(each, at)
            yield from self._become([*given], at, given)

    def _revise(self, record: Json, at: int | None) -> Iterator[Step]:
        """Rewrite the words and results that a known record now gives otherwise."""
        name, content = str(record.get("id")), _parts(record.get("content"))
        given = [p for call in objects(record.get("toolCalls")) for p in _parts(call.get("result"))]
        results = {_id(part[_RESULT]): part for part in content + given if _RESULT in part}
        for place, said in enumerate(self._known.get(name, ())):
            old = said.message["parts"]
            new = [results.get(_id(part[_RESULT]), part) for part in old if _RESULT in part]
            if said.id == name and "content" in record:
                new += _words(content, [part for part in old if part.get("thought")])
            else:
                new += [part for part in old if _RESULT not in part]
            if new and new != old:
                message, number = said.message | {"parts": new}, self._numbers[said.id]
                self._known[name][place] = said._replace(message=message)
                own = f"{self._name}:edit:{said.id}"
                yield Step("rewrite", own, self._line, at, message, start=number)

    def _become(
        self, order: list[str], at: int | None, given: Json | None = None
    ) -> Iterator[Step | Problem]:
        """Make these records the history. One that was put together anew begins a session."""
        old = [name for name in self._order if self._known[name]]
        new = [name for name in order if self._known.get(name, True)]
        kept = [name for name in new if name in self._order]
        wanted = set(kept)
        gone = [said for said in self._live if said.record not in wanted]
        is_tail = not gone or self._live[-len(gone) :] == gone
        in_place = kept == new[: len(kept)] == [name for name in old if name in wanted]
        if not in_place or (gone and new and not kept):
            yield Step("reset", f"{self._name}:reset", self._line, at, {})
            self._live, self._order = [], {}
        elif gone and is_tail:
            yield Step("retraction", self._name, self._line, at, {}, start=gone[0].number)
        else:
            yield from (Step("hide", self._name, self._line, at, {}, start=s.number) for s in gone)
        self._live = [said for said in self._live if said.record in wanted]
        for name in order:
            if name not in self._known:
                yield from self._record((given or {})[name], f"{self._name}:{name}")
            elif name not in self._order:
                for said in self._known[name]:
                    yield self._step(said, f"@{self._name}")
        self._order = dict.fromkeys(order)

    def _record(self, record: Json, note: str) -> Iterator[Step | Problem]:
        name, kind = str(record.get("id")), string(record.get("type"))
        at, is_new = time_of(record.get("timestamp")), name not in self._known
        self._known.setdefault(name, [])
        self._order[name] = None
        if kind not in _ROLES:
            yield Step("note", note, self._line, at, record)
            if kind not in _NOTICES and record.get("content"):
                yield unknown(self._line, kind)
            return
        parts, calls = _parts(record.get("content")), objects(record.get("toolCalls"))
        words = _words(parts, [*map(_thought, objects(record.get("thoughts")))])
        yield from self._revise(record, at)
        parts += [{_CALL: {f: call.get(f) for f in ("id", "name", "args")}} for call in calls]
        if any(_RESULT in part for part in parts):
            words = [part for part in words if part not in self._attached]
        elif is_new:
            self._attached = []
        groups = [
            (name, _ROLES[kind], self._new_results(parts) + words * is_new),
            (f"{name}:calls", "model", self._new_calls(parts, name)),
            (f"{name}:results", "user", self._new_answers(calls)),
        ]
        for own, role, some in groups:
            if some:
                own += f":{count}" if (count := len(self._known[name])) else ""
                said = _Said(name, own, at, {"role": role, "parts": some}, 0)
                self._known[name].append(said)
                yield self._step(said)
        rest = without(record, "content", "thoughts")
        rest |= {"toolCalls": [without(call, "args", "result") for call in calls]} if calls else {}
        if rest.keys() - {"id", "type", "timestamp"}:
            yield Step("note", note, self._line, at, rest, optional=True)

    def _new_calls(self, parts: list[Json], record: str) -> list[Json]:
        calls = {(record, _id(part[_CALL])): part for part in parts if _CALL in part}
        new = {name: part for name, part in calls.items() if name not in self._calls}
        self._calls.update(new)
        self._answered.difference_update(call for _, call in new)  # ids can repeat
        return [*new.values()]

    def _new_results(self, parts: list[Json]) -> list[Json]:
        """A result is in its call's record, and in newer sessions in one of its own too."""
        results = {_id(part[_RESULT]): part for part in parts if _RESULT in part}
        new = {name: part for name, part in results.items() if name not in self._answered}
        self._answered.update(new)
        return [*new.values()]

    def _new_answers(self, calls: list[Json]) -> list[Json]:
        """The new results, and then the files and text that came with them."""
        results, attached = list[Json](), list[Json]()
        for parts in map(_results, calls):
            if new := self._new_results(parts):
                results += new
                attached += [part for part in parts if _RESULT not in part]
        self._attached += attached
        return results + attached

    def _step(self, said: _Said, copy: str = "") -> Step:
        self._live.append(said._replace(number=self._messages))
        self._numbers[said.id] = self._messages
        self._messages += 1
        return Step("message", said.id + copy, self._line, said.at, said.message)


def _id(call: object) -> str:
    """Of a call or a result. Gemini CLI gives ids, but its history may have lost them."""
    return str(mapping(call).get("id") or call)


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _parts(content: object) -> list[Json]:
    return [part if type(part) is dict else {"text": str(part)} for part in _list(content) if part]


def _words(parts: list[Json], thoughts: list[Json]) -> list[Json]:
    """All but calls and results, after the thoughts that were noted apart, if it has none."""
    words = [part for part in parts if _CALL not in part and _RESULT not in part]
    return words if any(part.get("thought") for part in words) else thoughts + words


def _thought(thought: Json) -> Json:
    texts = (string(thought.get("subject")), string(thought.get("description")))
    return {"text": "\n".join(filter(None, texts)), "thought": True}


def _results(call: Json) -> list[Json]:
    parts = _parts(call.get("result"))
    if not parts or any(_RESULT in part for part in parts):
        return parts
    output = "\n".join(string(part.get("text")) for part in parts)
    return [
        {_RESULT: {"id": call.get("id"), "name": call.get("name"), "response": {"output": output}}}
    ]
