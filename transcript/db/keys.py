"""The keys that a process is given, and the store's record of those that its rows may need.

A process may write only while it holds every key in use, and its own is not retired. That is the
*fence*, which each write checks in its transaction. So a process that opened a store before it
was encrypted, or before its key was rotated, writes nothing afterwards.
"""

import logging
import os
import re
from base64 import b64decode
from collections.abc import Collection, Iterable
from pathlib import Path

from sqlalchemy import Connection, exists, insert, select, text

from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.encryption import KEY_BYTES, Keys, keys_of
from transcript.errors import InvalidInput, WrongEncryptionKey

log = logging.getLogger("transcript")

VARIABLE, FILE_VARIABLE = "TRANSCRIPT_ENCRYPTION_KEYS", "TRANSCRIPT_ENCRYPTION_KEYS_FILE"
PLAIN = "plain"  # in the place of an id, while text from before the first key may remain
# A key is written with, then only read with while a rekey runs, and then never used again.
WRITTEN, READ, GONE = "written", "read", "gone"

_MAKE_ONE = "`openssl rand -hex 32` makes one."
# The condition on the id has the index used, since PostgreSQL is told to shun any other plan.
IN_USE = f"SELECT id FROM transcript_keys WHERE id > '' AND state <> '{GONE}'"


def given(encryption_keys: object) -> Keys:
    """By default they are the environment's. No error quotes one."""
    if encryption_keys is None:
        return Keys(_from_environment())
    keys = [*encryption_keys] if isinstance(encryption_keys, Iterable) else []
    if not keys or not all(isinstance(key, bytes) and len(key) == KEY_BYTES for key in keys):
        raise InvalidInput(
            f"encryption_keys must list one or more keys, newest first, each of {KEY_BYTES} random "
            f"bytes. secrets.token_bytes({KEY_BYTES}) makes one."
        )
    return Keys(keys)


def _from_environment() -> list[bytes]:
    """A variable that is set and empty is refused, or a slip in a deployment would store text."""
    source, listed, path = VARIABLE, os.environ.get(VARIABLE), os.environ.get(FILE_VARIABLE)
    if path is not None and listed is not None:
        raise InvalidInput(f"Both {VARIABLE} and {FILE_VARIABLE} are set. Unset one.")
    if path is not None:
        source = f"The file that {FILE_VARIABLE} names"  # its value may be a key, set by mistake
        try:
            listed = Path(path).expanduser().read_text("utf-8-sig", "replace")
        except OSError as error:
            raise InvalidInput(f"{source} cannot be read: {error.strerror}. Check it.") from None
    if listed is None:
        return []
    keys = []
    for number, word in enumerate(listed.replace(",", " ").split() or [""], 1):
        if re.fullmatch("[0-9a-fA-F]{64}", word):
            keys.append(bytes.fromhex(word))
        elif re.fullmatch("[A-Za-z0-9+/_-]{43}=?", word):
            keys.append(b64decode(word + "=", altchars=b"-_"))
        else:
            raise InvalidInput(
                f"{source} should list keys of {KEY_BYTES} bytes, in hex or base64, and its entry "
                f"{number} is not one. {_MAKE_ONE}"
            )
    return keys


async def admit(backend: Backend) -> None:
    """Refuse keys that do not fit. A writer's first key is recorded, and its writes are fenced."""
    first, states = backend.keys.first, await backend.read(_checked, backend.read_only)
    if backend.read_only:
        return
    if first and first.id not in states:
        states = await backend.write(_record, first.id)
    if states.get(PLAIN, GONE) != GONE:
        log.warning("%s holds plain text until `transcript rekey` has run", backend.location)
    backend.fence(_fence(backend.keys))


def require(keys: Keys, in_use: Collection[str]) -> None:
    if lacking := sorted({*in_use} - {PLAIN, *keys.by_id}):
        raise WrongEncryptionKey.lacking(lacking)


def lock(connection: Connection) -> None:
    """Wait for the writes under way, whose fences read this table, and hold up any others."""
    if connection.dialect.name == "postgresql":
        connection.execute(text("LOCK TABLE transcript_keys IN ACCESS EXCLUSIVE MODE"))


def _checked(connection: Connection, read_only: bool = False) -> dict[str, str]:
    keys = keys_of(connection)
    states = {row.id: row.state for row in connection.execute(select(schema.keys))}
    require(keys, [name for name, state in states.items() if state != GONE])
    if keys.first and not read_only and states.get(keys.first.id, WRITTEN) != WRITTEN:
        raise WrongEncryptionKey(
            f"The first encryption key, {keys.first.id}, was retired by a rekey, and nothing may "
            "be written with it again. Put the newest key first."
        )
    return states


def _record(connection: Connection, name: str) -> dict[str, str]:
    lock(connection)
    states = _checked(connection)
    added = {} if name in states else {name: WRITTEN}
    used = (exists().select_from(table) for table in schema.metadata.tables.values())
    if not states and any(connection.execute(select(*used)).one()):
        added[PLAIN] = READ
    for each, state in added.items():
        connection.execute(insert(schema.keys).values(id=each, state=state))
    return states | added


def _fence(keys: Keys) -> str:
    if keys.first is None:
        return f"NOT EXISTS ({IN_USE})"
    held = ", ".join(f"'{name}'" for name in (PLAIN, *keys.by_id))
    ours = f"SELECT 1 FROM transcript_keys WHERE id = '{keys.first.id}' AND state = '{WRITTEN}'"
    return f"EXISTS ({ours}) AND NOT EXISTS ({IN_USE} AND id NOT IN ({held}))"
