"""The conversations that one call reaches, and a walk over them in short steps."""

from collections.abc import AsyncIterator

from transcript.db.backend import Backend
from transcript.errors import InvalidInput
from transcript.log import derived, inputs, scopes
from transcript.log.inputs import Place
from transcript.log.scopes import Member, Scope


def scope_of(conversation: Place | None, prefix: str | None, everywhere: bool) -> Scope:
    """An empty prefix is refused: a missing user id must not widen a scope to every user."""
    if [conversation is not None, prefix is not None, everywhere is True].count(True) != 1:
        raise InvalidInput("Name exactly one scope: conversation=, prefix= or everywhere=True.")
    if conversation is not None:
        return Scope(inputs.session_key(conversation), "")
    return Scope(None, "" if prefix is None else inputs.key(prefix, "prefix"))


async def pages(backend: Backend, scope: Scope) -> AsyncIterator[list[Member]]:
    after = ""
    while page := await backend.read(scopes.page, scope, after):
        yield page
        after = page[-1].session_key


async def shed(backend: Backend, member: Member, *, with_state: bool) -> None:
    """Drop most of a long conversation's derived data, so that one transaction can do the rest."""
    reach = await backend.read(derived.reach, member.id)
    for seq in range(reach - derived.STEP, 0, -derived.STEP):
        await backend.write(derived.rewind, member.session_key, seq, with_state)
