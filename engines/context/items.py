"""Messages by their content, so that all that is worked out about one is worked out once."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from transcript.messages import Links, TokenCounter, links_of
from transcript.messages.codec import copier, decode, encode, plain
from transcript.models import Message

_T = TypeVar("_T")
_OVERHEAD = 1_000  # bytes for an item's own objects
_MOST_FORMS = 32  # a long-lived item may be asked for a new form on every call


class Item:
    """One message, which never changes. Items compare by identity.

    Threads that race may each work out the same fact, and all then use the first one's.
    """

    __slots__ = (
        "_cache",
        "_forms",
        "body",
        "counted",
        "facts",
        "links",
        "message",
        "root",
        "value",
    )

    def __init__(self, body: str, cache: "Items", root: str | None = None) -> None:
        message = decode(body)
        self.body = body
        self.value = message  # only to read
        self.links: Links = links_of(message)
        self.facts: dict[Hashable, Any] = {}  # written by `learn`; a hot loop may read it directly
        self.message: Callable[[], Message] = copier(message)  # gives the caller its own copy
        self._cache = cache
        self._forms: dict[Hashable, list[Item]] = {}
        self.counted = 0  # written by `tokens`; a hot loop may read it directly
        self.root = root or body  # the body of the first item that it was derived through

    def __repr__(self) -> str:
        return f"<Item {self.body[:80]}>"

    @property
    def tokens(self) -> int:
        if not self.counted:
            self.counted = self._cache.counter(self.message())
        return self.counted

    def derive(self, key: Hashable, make: Callable[[Message], list[Message]]) -> list["Item"]:
        """What `make` turns this message into, once for each key. If unchanged, it is this item."""
        forms = self._forms.get(key)
        if forms is None:
            bodies = [encode(plain(each))[0] for each in make(self.message())]
            made = [
                self if body == self.body else Item(body, self._cache, self.root) for body in bodies
            ]
            if len(self._forms) >= _MOST_FORMS:
                self._forget()
            forms = self._forms.setdefault(key, made)
            self._cache._charge(sum(form._weight() for form in made if form is not self))
        return forms.copy()

    def learn(self, key: Hashable, find: Callable[[], _T]) -> _T:
        """A small fact about this item, found once for each key."""
        fact: _T | None = self.facts.get(key)
        if fact is None:
            if len(self.facts) >= _MOST_FORMS:
                self.facts = {}
            found: _T = self.facts.setdefault(key, find())
            return found
        return fact

    def _forget(self) -> None:
        """An item may be its own form, and such a cycle would hold its text until a collection."""
        known, self._forms, self.facts = self._forms, {}, {}
        for forms in list(known.values()):
            for form in forms:
                if form is not self:
                    form._forget()

    def _weight(self) -> int:
        """Roughly its bytes: the text, the decoded message, and all that was derived from it."""
        derived = [form for forms in list(self._forms.values()) for form in forms]
        own = _OVERHEAD + 2 * self.body.__sizeof__()
        return own + sum(form._weight() for form in derived if form is not self)


class Items:
    """A cache of items of about `max_bytes`, for any number of threads.

    It has two generations, so that a hit takes no lock and moves nothing. When the young one has
    half the room, it becomes the old one, and what was not used in its time is let go.
    """

    def __init__(self, counter: TokenCounter, max_bytes: int = 64 * 2**20) -> None:
        self.counter = counter
        self._room = max_bytes // 2
        self._young: dict[str, Item] = {}
        self._old: dict[str, Item] = {}
        self._used = 0
        self._lock = threading.RLock()

    def of(self, message: Any) -> Item:
        return self.of_body(encode(plain(message))[0])

    def of_body(self, body: str) -> Item:
        return self._young.get(body) or self._admit(self._old.get(body) or Item(body, self))

    def _admit(self, item: Item) -> Item:
        with self._lock:
            if known := self._young.get(item.body):
                return known
            item = self._old.pop(item.body, item)
            self._charge(item._weight())
            self._young[item.body] = item
            return item

    def _charge(self, size: int) -> None:
        with self._lock:
            if self._used + size > self._room:
                for unused in self._old.values():
                    unused._forget()
                self._old, self._young, self._used = self._young, {}, 0
            self._used += size
