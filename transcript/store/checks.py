"""Verifying a store, and rebuilding what can be derived again."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from transcript.db import upkeep
from transcript.errors import StoreError
from transcript.log import derived, heads, inputs, verify
from transcript.log.inputs import Place
from transcript.log.scopes import EVERYWHERE, Member, Scope
from transcript.models import Problem, Verification
from transcript.store.scopes import pages, shed

if TYPE_CHECKING:
    from transcript.store.facade import Store

_MOST_PROBLEMS = 1_000


async def verified(store: "Store", conversation: Place | None, prefix: str) -> Verification:
    backend, scope = store.backend, await _scope(store, conversation, prefix)
    result = Verification(0, 0, [])

    async def check(member: Member) -> tuple[int, list[Problem], StoreError | None]:
        """An error comes with what was found before it, which may be its cause."""
        key, found = member.session_key, list[Problem]()
        try:
            found += await backend.read(verify.problems, key)
            found += await _problems("index", key, store.index.check(key))
        except StoreError as error:
            return member.head_seq, found, error
        return member.head_seq, found, None

    try:
        for whole in (upkeep.faults, verify.orphans) if scope == EVERYWHERE else ():
            result.problems += await _problems("database", None, backend.read(whole))
        async for page in pages(backend, scope):
            async for entries, problems, failure in backend.overlapping(check, page):
                result.conversations += 1
                result.entries += entries
                result.problems += problems
                if failure:
                    raise failure
                if len(result.problems) >= _MOST_PROBLEMS:
                    return result
    except StoreError as error:
        if not verify.is_damage(error):
            raise
        result.problems.append(Problem("database", None, f"The check stopped. {error}"))
    return result


async def rebuild(store: "Store", conversation: Place | None, prefix: str, state: bool) -> int:
    backend, scope = store.backend, await _scope(store, conversation, prefix)
    await store.index.repair()
    count = 0
    async for page in pages(backend, scope):
        for member in page:
            await shed(backend, member, with_state=state)
            await backend.write(derived.drop_by_key, member.session_key, state)
        await store.index([member.session_key for member in page])
        count += len(page)
    return count


async def _problems(check: str, key: str | None, finding: Awaitable[list[str]]) -> list[Problem]:
    try:
        texts = await finding
    except verify.UNREADABLE:
        texts = [verify.CANNOT_BE_READ]
    return [Problem(check, key, text) for text in texts]


async def _scope(store: "Store", conversation: Place | None, prefix: str) -> Scope:
    key = None if conversation is None else inputs.session_key(conversation)
    scope = Scope(key, inputs.prefix(prefix))
    if key is not None:
        await store.backend.read(heads.get, key)  # a mistyped key must not pass for a sound one
    return scope
