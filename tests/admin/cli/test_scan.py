import json

import pytest

from tests.support.messages import calls, reply, user
from tests.support.secrets import ANTHROPIC, GITHUB, PRIVATE_KEY, holders
from tests.support.stores import dump, stored

pytestmark = pytest.mark.usefixtures("scanner")


async def test_it_lists_secrets_masked_and_erases_them_only_when_told_twice(store, call):
    turn = [user(f"{GITHUB}, {ANTHROPIC}."), calls("a", arguments=json.dumps([PRIVATE_KEY]))]
    await store.commit_turn("chat", turn, advancement_key="k")
    before = await dump(store)

    lines = ["scan", "scan --json", "scan --erase", "scan --erase --dry-run", "scan --yes"]
    runs = [await call(line) for line in lines]
    assert await dump(store) == before and "github-pat" in runs[0].stdout
    runs += [await call("scan --erase --yes"), await call("scan")]

    assert [each.exit_code for each in runs] == [6, 6, 2, 0, 2, 0, 0]
    assert len(json.loads(runs[1].stdout)["secrets"]) == 3
    for part in (GITHUB[4:], ANTHROPIC[13:], PRIVATE_KEY[40:70]):
        assert part not in "".join(each.output for each in runs)
        assert await holders(store, part) == []


async def test_only_the_scope_and_the_kind_are_erased(store, ask):
    for key in ("a/1", "b/1"):
        await store.commit_turn(key, [user(f"{GITHUB} {ANTHROPIC}")], advancement_key="k")
    assert (await ask("scan --prefix a/ --kind github-pat --erase --yes"))["erased"]
    assert await stored(store, "a/1") == [user(f"[erased] {ANTHROPIC}")]
    assert await stored(store, "b/1") == [user(f"{GITHUB} {ANTHROPIC}")]


async def test_a_short_password_is_erased_from_its_url_and_not_from_every_sentence(store, ask):
    turn = [user("mysql://app:sunflower@db.corp.net/shop"), reply("A sunflower is yellow.")]
    await store.commit_turn("chat", turn, advancement_key="k")
    assert (await ask("scan --erase --yes"))["secrets"][0]["masked"] == "…"
    assert await stored(store) == [user("mysql://app[erased]db.corp.net/shop"), turn[1]]


async def test_a_secret_that_stays_in_a_key_is_reported(store, call):
    await store.commit_turn(GITHUB, [user(GITHUB)], advancement_key="k")
    done = await call("scan --erase --yes")
    assert done.exit_code == 6 and "keys cannot change" in done.output and GITHUB not in done.output


async def test_an_import_takes_its_redactor_from_the_environment(store, ask, tmp_path, monkeypatch):
    (tmp_path / "chat.json").write_text(json.dumps([user(GITHUB)]))
    monkeypatch.setenv("TRANSCRIPT_REDACT", "transcript:redact_secrets")
    await ask("import chat.json")
    assert await stored(store) == [user("[redacted]")]
