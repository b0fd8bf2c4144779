"""Encrypting the columns that hold content. A column is covered by having the type `Encrypted`.

Each path to a driver encrypts parameters and decrypts results of that type: `Query`, the steps,
`bulk.Insert` and SQLAlchemy's own. So features see plain text, and must keep to two rules. SQL may
copy such a value, test it for NULL or take its `Bytes`, and nothing else. And SQL given as `text`
has no types, so it may not touch one.
"""

import os
import struct
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Any

from sqlalchemy import ColumnElement, Connection, Dialect, Text, TypeDecorator

from transcript.errors import needs_extra
from transcript.messages.codec import ENCRYPTED, refuse_encrypted

KEY_BYTES = 32
TAG_LENGTH = len(ENCRYPTED) + 9
_NONCE = 12  # bytes
OVERHEAD = _NONCE + 16  # bytes, with the authentication tag


class Key:
    """A stored value is `gcm1:`, the key's id, a colon, then base64 of a nonce and the ciphertext.

    The id, the cipher's key and the secret of hashes are each derived, so none tells of another.
    """

    def __init__(self, given: bytes) -> None:
        with needs_extra("encryption"):
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        def derived(purpose: bytes) -> bytes:
            return blake2b(key=given, person=purpose, digest_size=KEY_BYTES).digest()

        self.id, self.secret = derived(b"id")[:4].hex(), derived(b"hashes")
        self.tag = f"{ENCRYPTED}{self.id}:"
        self._cipher, self._invalid = AESGCM(derived(b"cipher")), (InvalidTag, ValueError)
        self._nonces: list[tuple[bytes]] = []

    def encrypt(self, text: str) -> str:
        nonce = self._nonce()
        data = nonce + self._cipher.encrypt(nonce, text.encode(errors="surrogatepass"), None)
        # Without padding, the length of a value gives that of its text.
        return self.tag + b2a_base64(data, newline=False).decode().rstrip("=")

    def decrypt(self, stored: str) -> str:
        """What was altered comes back as no JSON, so its reader reports it like other damage."""
        try:
            data = a2b_base64(stored[TAG_LENGTH:] + "==")
            text = self._cipher.decrypt(data[:_NONCE], data[_NONCE:], None)
        except self._invalid:
            return f"damaged: {stored}"
        return text.decode(errors="surrogatepass")

    def _nonce(self) -> bytes:
        """Random, and fetched many at a time, since each fetch gives up the GIL.

        A forked child would repeat those left, but may not use its parent's store.
        """
        while True:
            try:
                return self._nonces.pop()[0]
            except IndexError:
                self._nonces = [*struct.iter_unpack(f"{_NONCE}s", os.urandom(256 * _NONCE))]


class Keys:
    """Those that a store was opened with, which may be none. The first writes, and any reads."""

    def __init__(self, given: Iterable[bytes] = ()) -> None:
        self.by_id = {key.id: key for key in map(Key, given)}
        self.first = next(iter(self.by_id.values()), None)
        self.secret = self.first.secret if self.first else b""  # BLAKE2 takes that as no key
        self._by_tag = {key.tag: key for key in self.by_id.values()}

    def encrypt(self, text: str | None) -> str | None:
        return text if text is None or self.first is None else self.first.encrypt(text)

    def decrypt(self, stored: Any) -> Any:
        """Text from before the store was encrypted comes back as it is."""
        if type(stored) is not str:
            return stored
        if key := self._by_tag.get(stored[:TAG_LENGTH]):
            return key.decrypt(stored)
        refuse_encrypted(stored)
        return stored

    def encrypted(self, row: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
        return _changed(row, places, self.encrypt)

    def decrypted(self, row: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
        return _changed(row, places, self.decrypt)


NO_KEYS = Keys()


def keys_of(source: Connection | Dialect) -> Keys:
    """Each engine has a dialect of its own, which is all that a type or a compiler is shown."""
    return getattr(getattr(source, "dialect", source), "encryption_keys", NO_KEYS)


def give_keys(dialect: Dialect, keys: Keys) -> None:
    vars(dialect)["encryption_keys"] = keys


class Encrypted(TypeDecorator[str]):
    """Text that is encrypted if the store has keys, and otherwise costs nothing."""

    impl, cache_ok, python_type = Text, True, str

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], Any] | None:
        keys = keys_of(dialect)
        return keys.encrypt if keys.first else None

    def result_processor(self, dialect: Dialect, coltype: Any) -> Callable[[Any], Any] | None:
        keys = keys_of(dialect)
        return keys.decrypt if keys.first else None


def encrypted_among(values: Iterable[ColumnElement[Any]]) -> list[int]:
    return [place for place, value in enumerate(values) if isinstance(value.type, Encrypted)]


def _changed(
    row: Sequence[Any], places: Sequence[int], by: Callable[[Any], Any]
) -> tuple[Any, ...]:
    values = [*row]
    for place in places:
        values[place] = by(values[place])
    return (*values,)
