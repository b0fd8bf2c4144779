"""Making the modes of files count, also when the tests run as root."""

import os
from ctypes import CDLL, c_uint32

from tests.support.stores import fill, stored
from transcript import Store, TranscriptError

_CAPABILITY_VERSION_3, _CAP_DAC_READ_SEARCH = 0x20080522, 1 << 2


def obey_modes(*_):
    """For a child process, before it starts a thread.

    Root keeps only its power to read. As another user, it might not reach Python or the checkout.
    """
    if os.geteuid() == 0:
        header = (c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
        effective_and_permitted = (c_uint32 * 6)(_CAP_DAC_READ_SEARCH, _CAP_DAC_READ_SEARCH)
        assert CDLL(None).capset(header, effective_and_permitted) == 0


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
