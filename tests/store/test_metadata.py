import asyncio

import pytest

from transcript import LimitExceeded, limits


async def test_metadata_merges_and_none_removes_a_name(store):
    await store.update_metadata("chat", {"title": "Plans", "tags": ["a"]})

    merged = await store.update_metadata("chat", {"tags": None, "owner": 7})

    [listed] = (await store.conversations()).items
    assert merged == listed.metadata == {"title": "Plans", "owner": 7}
    assert listed.entries == 0


async def test_updates_made_at_once_are_all_kept(store, other):
    await asyncio.gather(
        *(each.update_metadata("chat", {str(n): n}) for n, each in enumerate([store, other] * 3))
    )
    assert (await store.conversation("chat")).metadata == {str(n): n for n in range(6)}


async def test_metadata_cannot_pass_its_limit_by_merging(store):
    half = "x" * (limits.METADATA_BYTES // 2)
    await store.update_metadata("chat", {"a": half})

    with pytest.raises(LimitExceeded):
        await store.update_metadata("chat", {"b": half})
    assert list((await store.conversation("chat")).metadata) == ["a"]
