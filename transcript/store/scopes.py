"""What erasing, verifying and rebuilding share: a walk over conversations, in short steps."""

from collections.abc import AsyncIterator

from transcript.db.backend import Backend
from transcript.log import derived, scopes
from transcript.log.scopes import Member


async def pages(
    backend: Backend, session_key: str | None, prefix: str
) -> AsyncIterator[list[Member]]:
    after = ""
    while page := await backend.read(scopes.page, session_key, prefix, after):
        yield page
        after = page[-1].session_key


async def members(backend: Backend, session_key: str | None, prefix: str) -> AsyncIterator[Member]:
    async for page in pages(backend, session_key, prefix):
        for member in page:
            yield member


async def shed(backend: Backend, member: Member, *, with_state: bool) -> None:
    """Drop most of a long conversation's derived data, so that one transaction can do the rest."""
    reach = await backend.read(derived.reach, member.id)
    for seq in range(reach - derived.STEP, 0, -derived.STEP):
        await backend.write(derived.rewind, member.session_key, seq, with_state)
