import asyncio
import stat
import subprocess

import pytest

from tests.store.test_verify import lived_in
from tests.support import postgres
from tests.support.stores import fill, stored
from transcript import Conflict, Store, StoreError
from transcript.db.postgres.url import Url


async def test_a_backup_taken_during_commits_is_a_whole_store(store, location, tmp_path):
    await lived_in(store)
    copy, commits = tmp_path / "copy", 0
    copying = asyncio.ensure_future(store.backup(copy))
    while not copying.done():
        await fill(store, 1, key="busy", start=commits)
        commits += 1

    assert await copying == copy.stat().st_size
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    with pytest.raises(Conflict):
        await store.backup(copy)
    with pytest.raises(StoreError):
        await store.backup(tmp_path / "missing" / "copy")
    assert not list(tmp_path.glob(".*"))
    expected, restored = await stored(store), copy
    if store.backend.name == "postgresql":
        await store.close()
        namespace, restored = location.rpartition("=")[2], location
        await postgres.execute(location, f"DROP SCHEMA {namespace} CASCADE")
        await postgres.execute(location, f"CREATE SCHEMA {namespace}")
        subprocess.run(["pg_restore", "-1", "-d", Url(location).dsn(), copy], check=True)
    async with Store.open(restored) as again:
        assert await stored(again) == expected
        await fill(again, 1, key="new")
        assert await again.search("question", conversation="chat")
        assert (await again.verify()).problems == []
