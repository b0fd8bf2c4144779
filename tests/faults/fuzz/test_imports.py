import gzip
import json

import pytest
import zstandard
from hypothesis import strategies as st

from tests.exchange import files
from tests.exchange.test_export import fill, saved
from tests.faults.fuzz import sources
from tests.faults.fuzz.mangling import fuzz, mangled, spliced
from tests.faults.fuzz.sources import as_database, as_lines
from tests.faults.fuzz.uses import go_on, read_every_way
from tests.support.stores import dump
from transcript import Store


def damaged(valid, write):
    """Mostly field by field, and now and then byte by byte."""
    by_field = mangled(st.sampled_from(valid)).map(write)
    by_byte = spliced(st.sampled_from(list(map(write, valid))))
    return st.integers(0, 3).flatmap(lambda roll: by_byte if roll == 3 else by_field)


FILES = {
    "a.jsonl": damaged(sources.LINES, as_lines),
    "a.json": damaged(sources.DOCUMENTS, lambda value: json.dumps(value, indent=1).encode()),
    "a.sqlite": damaged([sources.OPENCLAW, sources.AGENTS_SDK], as_database),
}


@pytest.mark.parametrize("name", FILES)
@fuzz(short=9, long=60, data=st.data())
def test_a_damaged_file_adds_what_its_report_says_and_only_once(
    run, store, web, tmp_path, tally, name, data
):
    tally["files"] += 1
    path, prefix = tmp_path / name, f"{tally['files']}/"
    path.write_bytes(data.draw(FILES[name]))

    async def use():
        results = await files.run(store, path, prefix=prefix)
        assert results and all(each.reason or each.status == "imported" for each in results)
        tally.update(each.status for each in results)
        held = (await store.conversations(prefix=prefix)).items
        assert sum(each.messages for each in held) == sum(each.messages for each in results)
        await files.run(store, path, prefix=prefix)
        assert (await store.conversations(prefix=prefix)).items == held
        for each in held:
            await read_every_way(store, web, each.session_key)

    run(use())


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
@fuzz(short=4, long=20, data=st.data())
def test_a_damaged_compressed_file_is_refused_with_nothing_written(
    run, store, tmp_path, tally, pack, data
):
    packed = pack(as_lines(sources.PI))
    (tmp_path / "a.jsonl.z").write_bytes(packed[: data.draw(st.integers(4, len(packed) - 1))])
    before = run(dump(store))
    [result] = run(files.run(store, tmp_path / "a.jsonl.z"))
    assert result.status == "refused" and run(dump(store)) == before
    tally["refused"] += 1


@pytest.fixture
def exported(run, tmp_path):
    async def records():
        async with Store.open(tmp_path / "source.db") as source:
            await fill(source)
            path = await saved(source, tmp_path / "export.jsonl", "chat")
        return list(map(json.loads, path.read_bytes().splitlines()))

    return run(records())


@fuzz(short=24, long=160, data=st.data())
def test_a_damaged_export_is_restored_sound_or_not_at_all(
    run, store, web, exported, tmp_path, tally, data
):
    tally["files"] += 1
    path, prefix = tmp_path / "damaged.jsonl", f"{tally['files']}/"
    path.write_bytes(data.draw(damaged([exported], as_lines)))

    async def use():
        before = await dump(store)
        results = await files.run(store, path, prefix=prefix)
        keys = [each.session_key for each in results if each.status == "imported"]
        tally["restored" if keys else "refused"] += 1
        if not keys:
            assert await dump(store) == before
        for key in keys:
            if await store.conversation(key):
                await read_every_way(store, web, key)
                await web.get("/call", params={"key": key, "call": 1})
                await go_on(store, key)
                await store.delete(key)

    run(use())
