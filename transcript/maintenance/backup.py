"""A copy of one moment of the store, taken while writers go on."""

import asyncio
import os
import tempfile
from pathlib import Path

from transcript.db import disk
from transcript.db.backend import Backend
from transcript.errors import Conflict, StoreError


async def back_up(backend: Backend, destination: Path) -> int:
    """Returns the size of the copy, which appears whole or not at all, with mode 0600."""
    taken = Conflict(f"{destination} exists already, and was left untouched. Name a new file.")
    if os.path.lexists(destination):
        raise taken
    try:
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=destination.parent) as folder:
            partial = Path(folder, "partial").absolute()
            partial.touch(0o600)
            await backend.copy(partial)
            await asyncio.to_thread(disk.sync, partial)
            size = partial.stat().st_size
            destination.touch(0o600, exist_ok=False)
            partial.replace(destination)
        await asyncio.to_thread(disk.sync_folder, destination.parent)
    except FileExistsError:
        raise taken from None
    except OSError as error:
        reason = error.strerror
        raise StoreError(f"Cannot write {destination}: {reason}. Check its folder.") from error
    return size
