"""The one tokeniser: from a message to its text, and from text to words and search terms.

A word's term is the word without case, accents or English endings. Two words that touch, as in
`app.py` or in a script without spaces, also make a term as a pair. A name in camel case has its
humps as terms too, and its last hump pairs with a word that touches it, as in `v1.2`.
"""

import re
import threading
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib import import_module
from itertools import pairwise
from typing import Any

from msgspec import Struct

from transcript.messages.dialects import dialect_of
from transcript.messages.parts import RawCall, Text, as_text
from transcript.models import Message

SHORT = 64  # characters; what is worked out from a longer run is not worth remembering

_JOINERS = "_./\\:@+-"
_ACCENTS = "\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0610-\u061a\u064b-\u065f\u0670"
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # whose vowel signs `\w` leaves out
_UNSPACED = (
    "\u0e01-\u0eff\u1000-\u109f\u1780-\u17d3"  # Thai, Lao, Burmese, Khmer
    "\u3005-\u3007\u3041-\u3096\u309d-\u309f\u30a1-\u30fa\u30fc-\u30ff\uff66-\uff9d"  # kana
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af\uac00-\ud7a3"  # Han, Hangul
    "\u2600-\u27bf\U0001f300-\U0001faff"  # emoji
)
_WORD = re.compile(
    f"([{_UNSPACED}][\u3099\u309a\uff9e\uff9f]?|[\u1100-\u115f][\u1160-\u11ff]+)"
    f"|(?:[^\\W_{_UNSPACED}\u1100-\u115f]+|[{_ACCENTS}{_INDIC}])++"
)
_STOPS = re.compile("[、。，！？：；]")
_ALREADY_FOLDED = re.compile("[\u3041-\u3096\u30a1-\u30fa\u30fc\u4e00-\u9fff\uac00-\ud7a3]+")
_ENCODED = re.compile(r"[A-Za-z0-9+/_-]{300,}")  # shorter, it may be a URL with a key in it
_HUMPS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_ACCENT = re.compile(f"[{_ACCENTS}]")
_STROKES = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_RUN = re.compile(r"\S+")
_SPACE = re.compile(r"\s|\Z")
_TO_SPACES = bytes(
    byte if byte > 127 or chr(byte).isalnum() or chr(byte) in _JOINERS else 32
    for byte in range(256)
)
_FOLDED = 256  # characters normalised in one call, which is quadratic in stacked marks
_HUMPS_JOINED = 6  # a name of more humps has none joined, as their runs grow by the square
_PIECE = 1 << 16  # characters split in one call, during which no other thread runs
_local = threading.local()


class Word(Struct, frozen=True, gc=False):
    start: int
    end: int
    term: str
    pair: str | None  # the term that it makes with the word before, if they touch
    parts: tuple[str, ...]  # the terms of its humps and runs of them, if it is in camel case
    tail: str | None  # the last hump of the word before, if that makes a pair with it too


def searchable(message: Message) -> str:
    """What was said, tool results, and each call's name and arguments."""
    texts: list[str] = []
    for part in dialect_of(message).all_parts(message):
        if isinstance(part, Text):
            texts.append(part.text)
        elif isinstance(part, RawCall):
            texts.append(f"{part.name} {_spelled(part.parse().arguments)}")
    return "\n".join(filter(None, texts))


def runs(text: str) -> Iterator[list[str]]:
    """The text cut wherever no term can reach across. Runs repeat, so callers cache by them."""
    spaced, start = _spaced(text), 0
    while start < len(spaced):
        space = _SPACE.search(spaced, start + _PIECE)
        end = space.end() if space else len(spaced)
        yield spaced[start:end].split()
        start = end


def terms(run: str) -> Iterator[str]:
    if run.isascii() and run.isalpha() and run[1:].islower() and len(run) <= SHORT:
        yield _term(run)  # one word with no humps, as most runs are
        return
    for clause in [run] if run.isascii() else _STOPS.split(run):
        if _ALREADY_FOLDED.fullmatch(clause):  # the same terms, several times as fast
            yield from clause
            yield from map(" ".join, pairwise(clause))
            continue
        before: tuple[str, ...] = ()
        for word in _words(clause):
            yield word.term
            if word.pair:
                yield word.pair
            if word.tail:
                yield f"{word.tail} {word.term}"
                if word.tail not in before:
                    yield word.tail
            if before := word.parts:
                yield from before


def words(text: str) -> Iterator[tuple[int, Iterable[Word]]]:
    """Each run's place in the text, and its words, whose places count from there."""
    for found in _RUN.finditer(_spaced(text)):
        run = found[0]
        yield found.start(), _remembered(run) if len(run) <= SHORT else _words(run)


def _spaced(text: str) -> str:
    """The same length, with a space for each lone surrogate and most ASCII punctuation."""
    return text.encode(errors="replace").translate(_TO_SPACES).decode()


@lru_cache(1 << 15)
def _remembered(run: str) -> tuple[Word, ...]:
    return tuple(_words(run))


def _words(run: str) -> Iterator[Word]:
    start = 0
    for found in _ENCODED.finditer(run) if len(run) > SHORT else ():
        if _is_noise(found[0]):  # one term, however long
            yield from _plain_words(run, start, found.start())
            yield Word(*found.span(), found[0].lower(), None, (), None)
            start = found.end()
    yield from _plain_words(run, start, len(run))


def _plain_words(run: str, begin: int, stop: int) -> Iterator[Word]:
    last, last_end, last_kind = "", 0, None
    last_parts: tuple[str, ...] = ()
    last_hump: str | None = None
    for found in _WORD.finditer(run, begin, stop):
        (start, end), word, kind = found.span(), found[0], found.lastindex
        term, parts, hump = _analysed(word) if end - start <= SHORT else (_folded(word), (), None)
        if not term:
            continue
        gap = run[last_end:start]
        if last and kind == last_kind and not (gap if kind else gap.strip(_JOINERS)):
            tail = last_hump if last_hump and (last_parts or word[0].isdigit()) else None
            yield Word(start, end, term, f"{last} {term}", parts, tail)
        else:
            yield Word(start, end, term, None, parts, None)
        last, last_end, last_kind, last_parts, last_hump = term, end, kind, parts, hump


@lru_cache(1 << 15)
def _analysed(word: str) -> tuple[str, tuple[str, ...], str | None]:
    """A word's term, its parts, and its last hump if it is a name or begins a version."""
    lower = word.isalpha() and word.islower()
    humps = _HUMPS.findall(word) if word.isascii() and not lower else []
    count = len(humps)
    # Humps of a letter or two are those of a hash, not of a name.
    if count < 2 or len(word) < 3 * count:
        return _term(word), (), humps[1] if count == 2 and humps[1].isdigit() else None
    lengths = range(1, count if count <= _HUMPS_JOINED and word.isalpha() else 2)
    parts = ("".join(humps[at : at + n]) for n in lengths for at in range(count - n + 1))
    return _term(word), tuple(map(_term, parts)), _term(humps[-1])


def _term(word: str) -> str:
    folded = _folded(word)
    if len(folded) < 3 or not (folded.isascii() and folded.isalpha()):
        return folded
    if not hasattr(_local, "stem"):  # a stemmer serves one thread
        # Porter's rules are frozen, so an upgrade cannot change the terms of stored text.
        _local.stem = import_module("Stemmer").Stemmer("porter", 0).stemWord
    return str(_local.stem(folded))


def _folded(word: str) -> str:
    if word.isascii():
        return word.lower()
    if len(word) > _FOLDED:
        return "".join(_folded(word[at : at + _FOLDED]) for at in range(0, len(word), _FOLDED))
    bare = _ACCENT.sub("", unicodedata.normalize("NFKD", word).casefold())
    return unicodedata.normalize("NFC", bare).translate(_STROKES)


def _is_noise(run: str) -> bool:
    """Base64 mixes the cases far more evenly than any path or name."""
    sample = run[:1000]
    upper, lower = sum(map(str.isupper, sample)), sum(map(str.islower, sample))
    return upper * 4 >= len(sample) and lower * 10 >= len(sample)


def _spelled(arguments: Any) -> str:
    """Decoded, since in JSON the escape of a newline would stick to the next word."""
    texts, waiting = [], [arguments]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            for name, item in reversed(value.items()):
                waiting += [item, f"{name}:"]
        elif isinstance(value, list):
            waiting += reversed(value)
        else:
            texts.append(as_text(value))
    return " ".join(texts)
