from pathlib import Path

import pytest

from tests.exchange import released_logs
from tests.exchange.files import check_settled, log, run, title, window
from tests.exchange.test_codex import A, B, C, D


@pytest.fixture
async def folder(store, tmp_path):
    assert all(
        each.status == "imported"
        for each in await run(store, Path(__file__).with_name("released_logs.jsonl"))
    )
    (folder := tmp_path / "logs").mkdir()
    return folder


def key(day, *ids):
    return f"rollout-2026-09-0{day}T10-00-00-{'_'.join(ids)}"


async def test_logs_that_the_first_release_imported_double_nothing(store, folder):
    keys = {each.session_key for each in (await store.conversations()).items}
    released_logs.write(folder)

    results = await run(store, folder)

    assert {each.session_key for each in results} == keys
    assert {
        (each.status, each.messages, each.compactions, each.problem_count) for each in results
    } == {("imported", 0, 0, 0)}
    assert sum(each.notes for each in results) == 1
    assert (await log(store, "pi", "note"))[-1].message.keys() == {"type", "seq"}
    await check_settled(store, folder)


async def test_they_gain_what_a_log_can_still_take_and_go_on_growing(store, folder):
    released_logs.write(folder, grown=True)

    assert not any(each.problems for each in await run(store, folder))

    assert (await window(store, "claude"), await title(store, "claude")) == (["u3", "u4"], "Garden")
    assert await window(store, "pi") == ["u1", "Less", "u2", "a3", "u3", "a4", "u4", "a5"]
    assert await window(store, "old/rollout-early") == ["early", "later"]
    for name, own in {key(2, A, B): "two", key(3, C): "fork", key(4, D): "child"}.items():
        assert await window(store, name) == [own, own.upper(), "more", "MORE"]
    assert [each.session_key for each in await store.subagents.children(key(1, A))] == [key(4, D)]
    await check_settled(store, folder)
