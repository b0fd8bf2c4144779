from tests.support.stores import fill, run_sql


async def test_verify_exits_with_six_until_the_index_is_rebuilt(store, call, ask, tmp_path):
    await fill(store, 2)
    await store.index()
    await run_sql(store, "DELETE FROM transcript_documents WHERE (posting >> 6) % 256 = 2")

    damaged = await call("verify")

    assert (damaged.exit_code, "--rebuild index" in damaged.stderr) == (6, True)
    assert (await ask("verify --rebuild index"))["problems"] == []
    assert (await ask(f"backup {tmp_path}/copy"))["size"] == (tmp_path / "copy").stat().st_size
