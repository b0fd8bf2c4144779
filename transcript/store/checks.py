"""Verifying a store, and rebuilding what can be derived again."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from transcript.db import upkeep
from transcript.errors import StoreError
from transcript.log import derived, heads, inputs, verify
from transcript.log.inputs import Place
from transcript.log.scopes import EVERYWHERE, Scope
from transcript.models import Problem, Verification
from transcript.store.scopes import members, shed

if TYPE_CHECKING:
    from transcript.store.facade import Store

_MOST_PROBLEMS = 1_000


async def verified(store: "Store", conversation: Place | None, prefix: str) -> Verification:
    backend, scope = store.backend, await _scope(store, conversation, prefix)
    result = Verification(0, 0, [])

    async def check(name: str, key: str | None, finding: Awaitable[list[str]]) -> None:
        try:
            texts = await finding
        except verify.UNREADABLE:
            texts = [verify.CANNOT_BE_READ]
        result.problems += [Problem(name, key, text) for text in texts]

    try:
        if scope == EVERYWHERE:
            await check("database", None, backend.read(upkeep.faults))
            await check("database", None, backend.read(verify.orphans))
        async for member in members(backend, scope):
            result.conversations += 1
            result.entries += member.head_seq
            result.problems += await backend.read(verify.problems, member.session_key)
            await check("index", member.session_key, store.index.check(member.session_key))
            if len(result.problems) >= _MOST_PROBLEMS:
                break
    except StoreError as error:
        if not verify.is_damage(error):
            raise
        result.problems.append(Problem("database", None, f"The check stopped. {error}"))
    return result


async def rebuild(store: "Store", conversation: Place | None, prefix: str, state: bool) -> int:
    backend, scope = store.backend, await _scope(store, conversation, prefix)
    await store.index.repair()
    count = 0
    async for member in members(backend, scope):
        await shed(backend, member, with_state=state)
        await backend.write(derived.drop_by_key, member.session_key, state)
        await store.index([member.session_key])
        count += 1
    return count


async def _scope(store: "Store", conversation: Place | None, prefix: str) -> Scope:
    key = None if conversation is None else inputs.session_key(conversation)
    scope = Scope(key, inputs.prefix(prefix))
    if key is not None:
        await store.backend.read(heads.get, key)  # a mistyped key must not pass for a sound one
    return scope
