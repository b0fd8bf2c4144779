"""Making the modes of files count, also when the tests run as root."""

import os
import pwd
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.stores import fill, stored
from transcript import Store, TranscriptError


def obey_modes(*_):
    """For a child process."""
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.setgroups([])
        os.setgid(nobody.pw_gid)
        os.setuid(nobody.pw_uid)


@contextmanager
def folder_for_anyone():
    with tempfile.TemporaryDirectory(prefix="transcript-modes-") as folder:
        if os.geteuid() == 0:
            os.chown(folder, pwd.getpwnam("nobody").pw_uid, -1)
        yield Path(folder)


async def visit(pipe, path, read_only):
    """Sends the messages that an ordinary user finds, or the error on opening."""
    obey_modes()
    try:
        store = await Store.open(path, read_only=read_only)
    except TranscriptError as error:
        pipe.send(error)
        return
    async with store:
        if not read_only:
            await fill(store, 1)
        messages = await stored(store)
    pipe.send(messages)
