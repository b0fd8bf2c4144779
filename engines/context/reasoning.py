"""Which replies are sent with their reasoning.

A provider may sign reasoning over all that came before it, and refuse it once any of that differs.
So each reply has an origin: a digest of the request that it answered. The digest is of what goes
into `prepare`, which makes the same request of the same messages.
"""

import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple

from transcript.messages import CachedMessage, Dialect, dialect_of

# What a gateway puts before a model's name, and a snapshot or an alias after it.
_MODEL_AFFIXES = re.compile(
    r"^.*/|^[a-z-]+:(?=[a-z])|^(\w+\.)?anthropic\."
    r"|(-0)?([-@](\d{8}|\d{4}-\d\d-\d\d|latest))?(-v\d+:\d+)?$"
)


class Origin(NamedTuple):
    """Digests, each empty for none. A reply is known by its first message that has reasoning."""

    reply: str
    prefix: str
    previous: str  # the last reply whose signed reasoning was in that prefix
    model: str

    def __str__(self) -> str:
        return ".".join(self)


class Origins:
    """Those of one conversation's recent replies."""

    def __init__(self) -> None:
        self.by_reply: dict[str, Origin] = {}
        self.newest: Origin | None = None

    def add(self, origin: Origin) -> None:
        """Oldest first."""
        self.by_reply[origin.reply] = self.newest = origin

    def sent(self) -> set[str]:
        """The replies whose signed reasoning has never been left out."""
        found, origin = set[str](), self.newest
        while origin and origin.reply not in found:
            found.add(origin.reply)
            origin = self.by_reply.get(origin.previous) if origin.previous else None
        return found


class Verdict(NamedTuple):
    bare: set[int]  # the messages to send without reasoning
    origin: Origin  # of the reply to come, which it does not name yet


def judge(
    items: Sequence[CachedMessage],
    preamble: Sequence[CachedMessage],
    *,
    dialect: Dialect,
    model: str | None,
    origins: Origins,
    spent: int = 0,
    stale: int = 0,
    refused: int = 0,
) -> Verdict:
    """`preamble` stands for the system prompt and the tools.

    The first `refused` items lose all reasoning, and the first `spent` what is signed. A reply with
    no origin, such as an imported one, is taken to be unchanged, unless among the first `stale`.
    """
    name = _MODEL_AFFIXES.sub("", model or "")
    named = name and _digest(name)
    prefix = blake2b(f"{dialect.name} {named}".encode(), digest_size=8)
    for item in preamble:
        prefix.update(digest_of(item).encode())
    sent, bare, previous, spared = origins.sent(), set[int](), "", _open_reply(items)
    began, keeping, decided = "", True, False
    for index, item in enumerate(items):
        if item.links.role != "assistant":
            began, keeping, decided = "", True, False
        else:
            began = began or prefix.hexdigest()
            kind = item.traits.reasoning
            origin = origins.by_reply.get(source_of(item)) if kind else None
            changed = kind == "bound" and (index < spent or item.roots[0] != item.body)
            if changed or (kind and (index < refused or dialect_of(item.value) is not dialect)):
                keeping = False
            elif kind and (origin or item.traits.broken) and _ends_in_reasoning(item, dialect):
                keeping = False  # as it had to be while that reply was the last
            elif origin and kind == "bound":
                keeping = origin.reply in sent and origin.prefix in (began, prefix.hexdigest())
                previous = origin.reply if keeping else previous
            elif origin:
                keeping = not (named and origin.model) or named == origin.model
            elif kind and not decided:
                intact = kind == "plain" or index >= stale
                keeping = intact and (index in spared or _is_from(item, name))
            decided = decided or bool(kind)
            if not keeping:
                bare.add(index)
        prefix.update(f"{digest_of(item)}{keeping:d}".encode())
    return Verdict(bare, Origin("", prefix.hexdigest(), previous, named))


def first_reasoning(items: Sequence[CachedMessage | None]) -> Iterator[CachedMessage]:
    """Of each run of the model's messages, the first that has reasoning."""
    seen = False
    for item in items:
        if item is None or item.links.role != "assistant":
            seen = False
        elif item.traits.reasoning and not seen:
            seen = True
            yield item


def digest_of(item: CachedMessage) -> str:
    return item.facts.get("digest") or item.learn("digest", lambda: _digest(item.body))


def source_of(item: CachedMessage) -> str:
    """The digest of the message that it was made from."""
    return item.facts.get("source") or item.learn("source", lambda: _digest(item.roots[0]))


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _open_reply(items: Sequence[CachedMessage]) -> range:
    """The newest reply, if it made calls and only results have come since."""
    end = len(items)
    while end and items[end - 1].links.results:
        end -= 1
    start = end
    while start and items[start - 1].links.role == "assistant":
        start -= 1
    return range(start, end) if any(item.links.calls for item in items[start:end]) else range(0)


def _ends_in_reasoning(item: CachedMessage, dialect: Dialect) -> bool:
    return dialect.alternates and dialect.is_dangling(item.value)


def _is_from(item: CachedMessage, model: str) -> bool:
    report = dialect_of(item.value).report(item.value)
    named = report.get("model") or report.get("model_name")
    return (
        not (model and named and isinstance(named, str)) or _MODEL_AFFIXES.sub("", named) == model
    )
