from pathlib import Path

from transcript import Store


async def test_verify_finds_damage_in_a_page_that_no_query_reads(sqlite_path):
    await (await Store.open(sqlite_path)).close()
    data = bytearray(Path(sqlite_path).read_bytes())
    data[39] += 1  # the header's count of free pages
    Path(sqlite_path).write_bytes(data)

    async with Store.open(sqlite_path, read_only=True) as store:
        [problem] = (await store.verify()).problems
    assert "freelist" in str(problem).lower()
