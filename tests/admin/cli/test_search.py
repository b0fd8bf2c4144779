import asyncio
import json

from click.testing import CliRunner

from tests.support.messages import reply, user
from tests.support.stores import dump
from transcript_admin.cli import main


async def run(location, *words):
    return await asyncio.to_thread(CliRunner().invoke, main, ["search", *words, "--db", location])


async def test_the_command_finds_filters_and_escapes_without_writing(store, location):
    turn = [user("deploy \x1b[2J\nfailed\u202e"), reply("the deploy is fine")]
    await store.commit_turn("ops/\x07a", turn, advancement_key="1")
    await store.commit_turn("dev", [user("deploy later")], advancement_key="1")
    before = await dump(store)

    async def found(*words):
        hits = json.loads((await run(location, *words, "--json")).stdout)["hits"]
        return sorted(hit["snippet"][slice(*hit["matches"][-1])] for hit in hits)

    shown = (await run(location, "deploy", "failed")).stdout
    assert shown.startswith(r"ops/\x07a  user #1")
    assert r"deploy \x1b[2J failed\u202e" in shown
    assert await found("deploy") == ["deploy"] * 3
    assert await found("fine", "later", "--any") == ["fine", "later"]
    assert await found("deploy", "--prefix", "ops/", "--role", "user") == ["deploy"]
    assert await found("deploy", "--conversation", "dev", "--since", "2020-01-01") == ["deploy"]
    assert await found("deploy", "--until", "2020-01-01T10:00+02:00") == []
    assert await dump(store) == before

    assert "no conversation" in (await run(location, "x", "--conversation", "typo")).stderr
    assert (await run(location, "x", "--since", "soon")).exit_code == 2
