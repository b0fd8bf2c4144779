"""Messages by their content, so that all that is worked out about one is worked out once."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from transcript.messages.codec import copier, decode, encode, plain
from transcript.messages.dialects import traits_of
from transcript.messages.pairing import Links, links_of
from transcript.messages.tokens import TokenCounter, count_tokens, is_loaded
from transcript.messages.traits import Traits
from transcript.models import Message, StoredEntry

_T = TypeVar("_T")
_OVERHEAD = 1_000  # bytes for a message's own objects
_PER_VALUE, _PER_ROW = 80, 400  # bytes
_LARGE = 100_000  # characters
_MOST_FORMS = 32  # a long-lived message may be asked for a new form on every call
# What may be worked on without leaving the event loop, which takes a few milliseconds at most:
_QUICK_MESSAGES, _QUICK_BYTES = 1_000, 32_000


class CachedMessage:
    """One message, which never changes. `value` is only to read, and `message()` gives a copy.

    They compare by identity. `roots` are the bodies of the messages that it was derived from, or
    its own. Threads that race may each work out the same fact, and all then use the first one's.
    Nothing that it keeps may refer back to it: a cycle would hold its text until a collection.
    """

    __slots__ = (
        "__weakref__",
        "_cache",
        "_forms",
        "_size",
        "_traits",
        "body",
        "counted",
        "facts",
        "links",
        "message",
        "roots",
        "value",
    )

    def __init__(self, body: str, cache: "MessageCache", roots: tuple[str, ...] = ()) -> None:
        message = decode(body)
        self.body: str = body
        self.value: Message = message
        self.links: Links = links_of(message)
        self.message: Callable[[], Message] = copier(message)
        self.roots: tuple[str, ...] = roots or (body,)
        self._traits: Traits | None = None
        self.counted: int = 0  # `tokens`, once known, for a hot loop
        self.facts: dict[Hashable, Any] = {}  # what `learn` has found, for a hot loop
        self._cache = cache
        self._size = _OVERHEAD + 2 * body.__sizeof__() + _PER_VALUE * body.count(',"')
        self._forms: dict[Hashable, Sequence[CachedMessage] | None] = {}  # None for itself

    def __repr__(self) -> str:
        return f"<CachedMessage {self.body[:80]}>"

    @property
    def tokens(self) -> int:
        """By the store's counter, which may take long: see `MessageCache.is_quick`."""
        if not self.counted:
            self.counted = self._cache.counter(self.message())
        return self.counted

    @property
    def traits(self) -> Traits:
        """It is `PLAIN` itself for a message with nothing but text, calls and results."""
        if self._traits is None:
            self._traits = traits_of(self.value)
        return self._traits

    def derive(
        self,
        key: Hashable,
        make: Callable[[Message], list[Message]],
        also: Sequence["CachedMessage"] = (),
    ) -> list["CachedMessage"]:
        """What `make` turns this message into, once for each key. If unchanged, it is this one.

        `also` are the other messages that go into it.
        """
        known = self._forms
        if key not in known:
            bodies = [encode(plain(each))[0] for each in make(self.message())]
            made = None
            if bodies != [self.body]:
                roots = self.roots + tuple(root for other in also for root in other.roots)
                made = [CachedMessage(body, self._cache, roots) for body in bodies]
                self._cache._charge(sum(form._weight() for form in made))
            if len(known) >= _MOST_FORMS:
                known = self._forms = {}
                self.facts = {}
            known.setdefault(key, made)
        return [self] if (forms := known[key]) is None else [*forms]

    def learn(self, key: Hashable, find: Callable[[], _T]) -> _T:
        """A small fact about this message, found once for each key."""
        fact: _T | None = self.facts.get(key)
        if fact is None:
            if len(self.facts) >= _MOST_FORMS:
                self.facts = {}
            found: _T = self.facts.setdefault(key, find())
            return found
        return fact

    def _weight(self) -> int:
        """Roughly its bytes: the text, the decoded message, and all that was derived from it."""
        derived = [form for forms in list(self._forms.values()) for form in forms or ()]
        return self._size + sum(form._weight() for form in derived)


class MessageCache:
    """`store.cache`: decoded and counted messages, in about `max_bytes`, for any thread."""

    # It has two generations, so that a hit takes no lock and moves nothing. When the young one has
    # half the room, it becomes the old one, and what was not used in its time is let go.

    def __init__(self, counter: TokenCounter, max_bytes: int = 96 * 2**20) -> None:
        self.counter = counter
        self._room = max_bytes // 2
        self._young: dict[str, CachedMessage] = {}
        self._old: dict[str, CachedMessage] = {}
        self._runs: dict[int, tuple[list[StoredEntry], list[Callable[[], Message]]]] = {}
        self._large = WeakValueDictionary[str, CachedMessage]()  # for as long as they are in use
        self._used = 0
        self._lock = threading.RLock()

    def of(self, message: Any) -> CachedMessage:
        """The one for a message with this content."""
        return self.of_body(encode(plain(message))[0])

    def of_body(self, body: str) -> CachedMessage:
        """The one for a message's JSON text, as it is stored."""
        found = self._young.get(body)
        return found or self._admit(self._old.get(body) or self._decoded(body))

    def copies(self, stored: list[StoredEntry]) -> list[Message]:
        """A copy of each message of one conversation, for the caller to keep."""
        if not stored:
            return []
        # A window mostly repeats the one before, and lookups would take as long as the copying.
        runs = self._runs
        before, copiers = runs.get(stored[0].conversation_id, ([], []))
        start = bisect_left(before, stored[0].seq, key=attrgetter("seq"))
        copiers = copiers[start:] if before[start:] == stored[: len(before) - start] else []
        kept = 0
        for row in stored[len(copiers) :]:
            cached = self.of_body(row.body)
            copiers.append(cached.message)
            # A row holds a second copy of a text that the cache had from elsewhere.
            kept += _PER_ROW if row.body is cached.body else _PER_ROW + row.size
        runs[stored[0].conversation_id] = stored.copy(), copiers
        self._charge(kept)
        return [copy() for copy in copiers]

    def is_quick(self, bodies: Sequence[str]) -> bool:
        """Whether decoding and counting these would take less than a trip to a thread is worth."""
        if self.counter is not count_tokens or len(bodies) > _QUICK_MESSAGES or not is_loaded():
            return False
        young = self._young.get
        new = [len(body) for body in bodies if not ((known := young(body)) and known.facts)]
        return sum(new) <= _QUICK_BYTES

    def _decoded(self, body: str) -> CachedMessage:
        """A window of images can outgrow the cache, and must not then be held several times."""
        if len(body) < _LARGE:
            return CachedMessage(body, self)
        return self._large.get(body) or self._large.setdefault(body, CachedMessage(body, self))

    def _admit(self, message: CachedMessage) -> CachedMessage:
        with self._lock:
            if known := self._young.get(message.body):
                return known
            message = self._old.pop(message.body, message)
            self._charge(message._weight())
            self._young[message.body] = message
            return message

    def _charge(self, size: int) -> None:
        with self._lock:
            if self._used + size > self._room:
                self._old, self._young, self._runs, self._used = self._young, {}, {}, 0
            self._used += size
