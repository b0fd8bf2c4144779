"""In an encrypted store the index holds keyed hashes of codes, so it confirms no guess at a word.

A document is hashed with one key, its writer's. A lookup tries each that is in use, and so stays
complete while a rekey has got only part of the way.
"""

from collections.abc import Collection, Iterable, Sequence
from hashlib import blake2b
from weakref import WeakKeyDictionary

from transcript.db import keys
from transcript.db.encryption import Key, Keys

_LEVEL = 3  # the bits of a code that say how often its term occurs, which are left as they are
_REMEMBERED = 1 << 16  # codes


class _Hashes(dict[int, int]):
    def __init__(self, secret: bytes) -> None:
        self._blank = blake2b(key=secret, person=b"index", digest_size=4)

    def __missing__(self, code: int) -> int:
        if len(self) >= _REMEMBERED:
            self.clear()
        digest = self._blank.copy()
        digest.update((code & ~_LEVEL).to_bytes(4, signed=True))
        term = (int.from_bytes(digest.digest()) & 0x7FFF_FFFC) - (1 << 31)
        self[code] = found = term | code & _LEVEL
        return found


_by_key = WeakKeyDictionary[Key, _Hashes]()


def hashed(key: Key | None, codes: Iterable[int]) -> list[int]:
    if key is None:
        return [*codes]
    if (hashes := _by_key.get(key)) is None:
        hashes = _by_key[key] = _Hashes(key.secret)
    return [*map(hashes.__getitem__, codes)]


def as_stored(key: Key | None, codes: Sequence[int]) -> Sequence[int]:
    """A document's codes, which stay ascending."""
    return codes if key is None else sorted({*hashed(key, codes)})


def usable(held: Keys, in_use: Collection[str]) -> list[Key | None]:
    """The keys with these ids. None stands for documents that were indexed with no key."""
    keys.require(held, in_use)
    return [held.by_id.get(name) for name in in_use] or [None]
