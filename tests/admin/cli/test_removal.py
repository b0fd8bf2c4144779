import asyncio

from click.testing import CliRunner

from tests.support.messages import exchange, user
from tests.support.secrets import SECRET, holders
from tests.support.stores import fill, stored
from transcript.exchange import session_keys
from transcript_admin.cli import main


async def test_erase_reads_standard_input_and_never_prints_the_text(store, call, tmp_path):
    await store.commit_turn("chat", [user(SECRET)], advancement_key="k")
    await store.create_successor("chat", summary=SECRET)
    assert SECRET in (await call("export chat")).stdout

    runs = [await call("erase --everywhere --yes", input=f"{SECRET}\r\n")]
    assert await holders(store) == []
    runs.append(await call("export chat"))
    await fill(store, 1, key=SECRET)
    runs.append(await call("erase --everywhere --yes", input=SECRET))
    runs.append(await call(f"erase --everywhere {SECRET} --{SECRET}"))

    assert [each.exit_code for each in runs] == [0, 0, 6, 2]
    assert SECRET not in "".join(each.output for each in runs)


async def test_delete_and_prune_remove_what_they_showed(store, ask, clock):
    await fill(store, 1, key="old")
    await fill(store, 1)
    await store.fork("chat", "fork")
    assert (await ask("delete chat --yes"))["surviving_forks"] == ["fork"]
    clock.seconds += 8 * 86_400
    await fill(store, 1, key="fork", start=1)

    assert (await ask("prune --older-than 2w --yes"))["pruned"] == []
    await ask("prune --older-than 1w --yes")

    assert [each["session_key"] for each in await ask("prune --record")] == ["old"]
    assert [each.session_key for each in (await store.conversations()).items] == ["fork"]
    assert (await ask("vacuum --full"))["complete"]


async def test_an_unset_shell_variable_does_not_widen_a_removal(store, location, monkeypatch):
    await fill(store, 1)
    monkeypatch.setenv("TRANSCRIPT_DB", location)
    for option in ("--prefix", "--db"):
        words = ["prune", "--max-size", "0B", "--yes", option, ""]
        failed = await asyncio.to_thread(CliRunner().invoke, main, words)
        assert (failed.exit_code, f"{option} is empty" in failed.stderr) == (2, True)
    assert await stored(store) == exchange(0)


async def test_a_piped_secret_is_found_whatever_blank_space_surrounds_it(store, call):
    await store.commit_turn("chat", [user(f"Use {SECRET}.")], advancement_key="k")
    assert (await call("erase --everywhere --yes", input=f"\n {SECRET} \n\n")).exit_code == 0
    assert await holders(store) == []


async def test_one_users_data_is_exported_and_deleted_by_prefix(store, call):
    for key in ("user-7/a", "user-70/a"):
        await fill(store, 1, key=key)
    await store.drafts.admit("user-7/b", [user("unsent")], advancement_key="k")
    await store.fork("user-7/a", "shared/copy")
    await store.subagents.spawn("user-7/a", "agents/1", mode="isolated", ttl=None)

    for command in ("export", "delete --yes"):
        assert "separator" in (await call(f"{command} --prefix user-7")).stderr
    for form in ("jsonl", "markdown", "html"):
        exported = await call(f"export --prefix user-7/ --format {form}")
        assert "unsent" in exported.stdout and "user-70" not in exported.stdout
        assert all(key in exported.stderr for key in ("shared/copy", "agents/1"))
        assert "shared/copy" not in exported.stdout
    assert "shared/copy" in (await call("export --prefix user-7/ --forks")).stdout

    deleted = await call("delete --prefix user-7/ --forks --yes")
    assert "These subagents stay (--subagents takes them too):\n  agents/1" in deleted.stdout
    assert await session_keys(store) == ["user-70/a", "agents/1"]


async def test_deleting_a_prefix_names_the_tokens_that_were_made_for_it(store, call):
    await fill(store, 1, key="user-7/a")
    for prefix in ("user-7/", "user-7/work/", "user-70/", ""):
        await store.tokens.create(prefix=prefix)

    for flag in ("--dry-run", "--yes"):
        said = (await call(f"delete --prefix user-7/ {flag}")).stdout
        named = {token.prefix for token in await store.tokens.list() if token.id in said}
        assert named == {"user-7/", "user-7/work/"}


async def test_deleting_a_users_prefix_clears_their_keys_from_the_record_of_pruning(store, call):
    for key in ("user-7/a", "user-70/a"):
        await fill(store, 1, key=key)
    await store.prune(max_bytes=1)

    for flag in ("--dry-run", "--yes"):
        done = await call(f"delete --prefix user-7/ {flag}")
        assert done.exit_code == 0 and "the record of pruning:\n  user-7/a\n" in done.stdout
    record = (await call("prune --record")).stdout
    assert "user-7/" not in record and "user-70/a" in record
