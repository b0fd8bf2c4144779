"""Stored messages as a request that their provider accepts.

The same messages always give the same request, and a later exchange changes nothing before it,
so the provider's cache holds. Messages are opened once; after that only their links are read.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

from msgspec import Struct, structs

from engines.context.pieces import is_request
from engines.context.roles import in_turn, join
from transcript.messages import (
    SUMMARY,
    UNNAMED,
    CachedMessage,
    Call,
    Dialect,
    Links,
    MessageCache,
    Traits,
    pair,
    portable_id,
    text_of,
)

_SUMMARY_MARK = SUMMARY.partition("\n")[0]


class _Form(Struct, eq=False):
    """A sendable item. Its `links` have portable ids, which match across families.

    One without an item stands for calls that were left out, and takes their results with it.
    """

    item: CachedMessage | None
    links: Links
    dangling: bool = False
    settled: bool = True  # it needs nothing from its call, and the ids are as in the item
    own: bool = False  # as an item remembers it, it stands for that item


_AS_IT_IS = (_Form(None, Links("user"), own=True),)  # all that most items need remember


def prepare(
    items: Sequence[CachedMessage],
    *,
    cache: MessageCache,
    dialect: Dialect,
    bare: Container[int] = (),
    model: str | None = None,
) -> list[CachedMessage]:
    """The items as `dialect` sends them to `model`: each call with its result, and roles in turn.

    Reasoning is left out of the items whose indexes are in `bare`.
    """
    forms = _sendable(items, dialect, bare)
    if _in_order(forms, dialect):
        ready = [form.item for form in forms if form.item]
    else:
        ready = _Repair(forms, cache, dialect).items()
    ready = in_turn(ready, cache, dialect)
    if maker := dialect.maker(model):
        return [item.derive(maker, lambda m: [dialect.for_maker(m, maker)])[0] for item in ready]
    return ready


def prepare_ahead(item: CachedMessage, dialect: Dialect) -> int:
    """Work out what `prepare` will most likely send of a message. Returns its tokens."""
    return sum([form.item.tokens for form in _forms(item, dialect, True) if form.item])


def limit_turns(items: Sequence[CachedMessage], limit: int | None) -> int:
    """Where to start, so as to keep from `limit` to 1.5 times `limit` user turns.

    The start moves in steps, so that the prefix rarely changes. A leading summary is not a turn,
    and is the caller's to keep.
    """
    if limit is None or limit <= 0:
        return 0
    turns = [n for n, item in enumerate(items) if is_request(item)]
    while turns and _is_summary(items[turns[0]]):
        del turns[0]
    most = math.ceil(1.5 * limit)
    if len(turns) <= most:
        return 0
    return turns[-(limit + (len(turns) - limit) % (most - limit + 1))]


def _is_summary(item: CachedMessage) -> bool:
    return _SUMMARY_MARK in item.body or '"role":"compactionSummary"' in item.body


def _sendable(
    items: Sequence[CachedMessage], dialect: Dialect, bare: Container[int]
) -> list[_Form]:
    name, itemised = dialect.name, dialect.itemised
    forms: list[_Form] = []
    start = 0  # where the current reply begins among the forms
    for index, item in enumerate(items):
        if index not in bare and item.facts.get(name) is _AS_IT_IS:
            made = [_Form(item, item.links)]
        else:
            made = _forms(item, dialect, index not in bare)
        if item.links.role != "assistant":
            if start < len(forms) and (itemised or forms[-1].dangling or not forms[-1].item):
                forms[start:] = _whole_reply(forms[start:], dialect)
            forms += made
            start = len(forms)
        else:
            forms += made
    forms[start:] = _whole_reply(forms[start:], dialect)
    return [form for form in forms if form.item or form.links.calls]


def _forms(item: CachedMessage, dialect: Dialect, reasoning: bool) -> list[_Form]:
    def find() -> list[_Form]:
        sendable = partial(dialect.sendable, reasoning=reasoning)
        forms = [_form(each, dialect) for each in item.derive((dialect.name, reasoning), sendable)]
        sent = {call for form in forms for call in form.links.calls}
        lost = tuple(call for call in map(portable_id, item.links.calls) if call not in sent)
        return [_Form(None, Links("assistant", lost)), *forms] if lost or not forms else forms

    return _learned(item, dialect.name if reasoning else f"bare {dialect.name}", find)


def _learned(item: CachedMessage, key: str, find: Callable[[], list[_Form]]) -> list[_Form]:
    """An item's forms, found once. It remembers them without a reference to itself."""

    def remember() -> Sequence[_Form]:
        forms = find()
        if [structs.astuple(form) for form in forms] == [structs.astuple(_Form(item, item.links))]:
            return _AS_IT_IS
        return [structs.replace(f, item=None, own=True) if f.item is item else f for f in forms]

    known = item.learn(key, remember)
    if known is _AS_IT_IS:
        return [_Form(item, item.links)]
    return [_Form(item, f.links, f.dangling, f.settled) if f.own else f for f in known]


def _form(item: CachedMessage, dialect: Dialect) -> _Form:
    role, calls, results, leads = item.links
    links = Links(role, tuple(map(portable_id, calls)), tuple(map(portable_id, results)), leads)
    settled = not (results and UNNAMED in item.body)
    return _Form(item, links, dialect.is_dangling(item.value), settled)


def _whole_reply(reply: list[_Form], dialect: Dialect) -> list[_Form]:
    """A reply without reasoning that leads to nothing, or ids whose reasoning is gone."""

    def bare(form: _Form) -> list[_Form]:
        return _forms(form.item, dialect, False) if form.item else [form]

    if dialect.itemised:
        if any(not form.item for form in reply) and any(form.dangling for form in reply):
            return [each for form in reply for each in bare(form)]
        for index, form in enumerate(reply):
            if form.dangling:
                break
            if (untied := bare(form)[-1]).item:  # a tool that the provider ran keeps its id
                reply[index] = untied
    for index in reversed(range(len(reply))):
        if reply[index].dangling:
            reply[index] = bare(reply[index])[-1]
        if reply[index].item:
            break
    return reply


def _in_order(forms: list[_Form], dialect: Dialect) -> bool:
    """Whether nothing needs repair, which is the usual case and far quicker to confirm."""
    alternates, itemised = dialect.alternates, dialect.itemised
    waiting: tuple[str, ...] = ()
    ids: list[str] = []
    replying = False
    for form in forms:
        if form.item is None or not form.settled:
            return False
        role, calls, results, _ = form.item.links
        if results:
            if waiting[: len(results)] != results:
                return False
            waiting, replying = waiting[len(results) :], False
            if waiting and (alternates or role != "tool"):
                return False
        elif role == "assistant":
            if (replying and alternates) or (waiting and not (replying and itemised)):
                return False
            waiting, replying = waiting + calls, True
            ids += calls
        elif waiting:
            return False
        else:
            replying = False
    return not waiting and (not alternates or len(set(ids)) == len(ids))


class _Repair:
    """Puts each reply's results after it, in the order of its calls."""

    def __init__(self, forms: list[_Form], cache: MessageCache, dialect: Dialect) -> None:
        self._cache, self._dialect = cache, dialect
        self._forms: list[_Form] = []
        # By its first piece, a message that was split, and its number of pieces.
        self._wholes: dict[int, tuple[CachedMessage, int]] = {}
        for form in forms:
            role, _, results, _ = form.links
            if form.item and results and (len(results) > 1 or role != "tool"):
                pieces = self._pieces(form.item)
                self._wholes[len(self._forms)] = form.item, len(pieces)
                self._forms += pieces
            else:
                self._forms.append(form)
        self._answers = self._paired()
        self._taken: set[int] = set()
        self._ids: dict[str, int] = {}

    def items(self) -> list[CachedMessage]:
        runs = self._dialect.alternates or self._dialect.itemised
        ready: list[CachedMessage] = []
        reply: list[tuple[int, CachedMessage]] = []
        late = self._late()
        for index, form in enumerate(self._forms):
            item = form.item
            if item is None:
                continue
            if index in late:
                ready += [*self._exchange(reply), self._follow_up(item)]
                reply = []
            elif form.links.role == "assistant" and not form.links.results:
                # A result in between ends a reply, unless nothing would then separate the two.
                after_result = index and self._forms[index - 1].links.results
                if reply and (
                    not runs or (after_result and _has_calls(reply)) or self._gave_up(*reply[-1])
                ):
                    ready += self._exchange(reply)
                    reply = []
                reply.append((index, item))
            elif not form.links.results:
                ready += self._exchange(reply)
                reply = []
                if index not in self._taken:
                    ready.append(item)
        return ready + self._exchange(reply)

    def _pieces(self, item: CachedMessage) -> list[_Form]:
        dialect = self._dialect
        return _learned(
            item,
            f"pieces of {dialect.name}",
            lambda: [_form(each, dialect) for each in item.derive("pieces", dialect.split)],
        )

    def _paired(self) -> dict[tuple[int, int], int]:
        """A result that came after the model had moved on counts if only one call can be meant."""
        links = [form.links for form in self._forms]
        answers, unanswered, orphans = pair(links)
        self._has_orphans = bool(orphans)
        if unanswered and orphans:
            waiting = defaultdict(list)
            for index in dict(unanswered):
                for position, call_id in enumerate(links[index].calls):
                    if (index, position) not in answers:
                        waiting[call_id].append((index, position))
            for index, call_id in orphans:
                calls = waiting[call_id]
                if calls and calls[0][0] < index and (len(calls) == 1 or calls[1][0] > index):
                    answers[calls.pop(0)] = index
        return answers

    def _exchange(self, reply: list[tuple[int, CachedMessage]]) -> list[CachedMessage]:
        """A reply, then its results."""
        said, results, places = [], [], []
        for index, item in reply:
            if item.links.calls and self._dialect.alternates:
                item = self._with_unused_ids(item)
            said.append(item)
            for position in range(len(item.links.calls)):
                place = self._answers.get((index, position), -1)
                places.append(place)
                results.append(self._result(item, position, place))
        if places and places[0] in self._wholes:  # a message that was in order stays whole
            whole, count = self._wholes[places[0]]
            span = range(places[0], places[0] + count)
            pieces = [self._forms[n].item for n in span if self._forms[n].links.results]
            if results == pieces and places == list(span[: len(places)]):
                self._taken.update(span)
                results = [whole]
        if self._dialect.alternates:
            return self._joined(said) + self._joined(results)
        return said + results

    def _with_unused_ids(self, item: CachedMessage) -> CachedMessage:
        ids = []
        for call_id in item.links.calls:
            unused = call_id
            while unused in self._ids:
                self._ids[call_id] += 1
                unused = portable_id(f"{call_id}_{self._ids[call_id]}")
            self._ids[unused] = 1
            ids.append(unused)
        if tuple(ids) == item.links.calls:
            return item
        return item.derive(("ids", *ids), lambda m: [self._dialect.with_call_ids(m, ids)])[0]

    def _result(self, reply: CachedMessage, position: int, place: int) -> CachedMessage:
        dialect, call_id = self._dialect, reply.links.calls[position]
        form = self._forms[place] if place >= 0 else None
        if form and form.item and form.settled and form.item.links.results == (call_id,):
            return form.item
        calls: list[Call] = reply.learn(
            "calls", lambda: [replace(c, arguments={}) for c in dialect.calls(reply.message())]
        )
        call = calls[position]
        if not form or not form.item:
            absent = (
                dialect.cut_off_result if self._stored(reply).broken else dialect.missing_result
            )
            return self._cache.of(dialect.sendable(absent(call))[0])
        key = ("answer", call.id, call.name)
        return form.item.derive(key, lambda m: [dialect.readdressed(m, call)])[0]

    def _joined(self, items: list[CachedMessage]) -> list[CachedMessage]:
        joinable = len(items) > 1 and all(self._dialect.joins(item.value) for item in items)
        return [join(items, self._dialect)] if joinable else items

    def _stored(self, item: CachedMessage) -> Traits:
        """Those of the message that it was made from, which has more than a request's fields."""
        return self._cache.of_body(item.roots[0]).traits

    def _gave_up(self, index: int, item: CachedMessage) -> bool:
        """Whether a reply ended at calls that never ran, so that the model was told of that."""
        if not item.links.calls or (index, 0) in self._answers:
            return False
        return self._dialect.alternates or self._stored(item).broken is not None

    def _late(self) -> set[int]:
        """The further results of calls whose first one said that they were still running."""
        taken, running, late = set(self._answers.values()), set[str](), set[int]()
        for index, form in enumerate(self._forms if self._has_orphans else ()):
            if form.item and form.links.results:
                if index not in taken and running.issuperset(form.links.results):
                    late.add(index)
                running.update(map(portable_id, self._stored(form.item).running))
        return late

    def _follow_up(self, item: CachedMessage) -> CachedMessage:
        dialect = self._dialect
        if dialect.alternates:
            return item
        text = f"Call {item.links.results[0]} has a further result:\n{text_of(item.value)}"
        return self._cache.of(dialect.user_message(text))


def _has_calls(reply: list[tuple[int, CachedMessage]]) -> bool:
    return any(item.links.calls for _, item in reply)
