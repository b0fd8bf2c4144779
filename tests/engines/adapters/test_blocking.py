from concurrent.futures import ThreadPoolExecutor

import pytest

from engines.adapters.blocking import Blocking
from tests.support.agents import chat
from transcript import InvalidInput, KeyConflict, SchemaMismatch


def test_threads_share_one_host_and_get_its_results_and_errors(sqlite_path):
    with (
        Blocking(sqlite_path, "legacy", system_prompt="Hi.") as blocking,
        ThreadPoolExecutor(8) as pool,
    ):

        def turn(n):
            async def identified(host):
                return id(host), (await chat(host, n)).system_prompt

            return blocking.run(identified)

        assert len(set(pool.map(turn, range(16)))) == 1
        assert blocking.run(lambda host: host.store.conversation("chat")).turns == 16
        with pytest.raises(KeyConflict):
            blocking.run(lambda h: h.store.commit_turn("chat", [{}], advancement_key="turn-0"))
        with pytest.raises(InvalidInput):
            blocking.run(lambda _: blocking.run(lambda host: host.idle()))


def test_a_store_that_could_not_be_opened_is_tried_again(tmp_path):
    path = tmp_path / "store.db"
    path.write_text("not a database, but long enough to have a header" * 9)
    with Blocking(path) as blocking:
        with pytest.raises(SchemaMismatch):
            blocking.run(lambda host: host.status())
        path.unlink()
        assert blocking.run(lambda host: host.status()).active == "legacy"
