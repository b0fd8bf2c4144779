"""Only a turn that text was really erased from accepts a retry whose input differs."""

from pathlib import Path

import pytest

from tests.exchange.files import run
from tests.support import erasures
from tests.support.erasures import ERASED, ERASED_DRAFT, LEAK, QUOTING, QUOTING_DRAFT
from tests.support.messages import reply, user
from tests.support.secrets import holders
from transcript import KeyConflict, Store
from transcript.exchange import export, session_keys

# What version 0.1.0 exported after `erasures.fill`. It does not say which turns were erased from.
RELEASED = Path(__file__).parents[1] / "released/exports/0.1.0-erasures.jsonl"


@pytest.fixture(params=["as written", "exported and imported", "exported by 0.1.0"])
async def filled(request, store, tmp_path):
    if request.param == "as written":
        await erasures.fill(store)
        return store
    path = RELEASED
    if request.param == "exported and imported":
        async with Store.open(tmp_path / "source.db") as source:
            await erasures.fill(source)
            with (path := tmp_path / "all.jsonl").open("wb") as out:
                await export(source, await session_keys(source), out)
    assert [each.status for each in await run(store, path)] == ["imported"] * 4
    return store


async def test_the_words_of_the_marker_do_not_let_a_key_be_reused(filled):
    for conversation, key in [*QUOTING, QUOTING_DRAFT]:
        for write in (filled.commit_turn, filled.drafts.admit):
            with pytest.raises(KeyConflict):
                await write(conversation, [user("Cancel my order.")], advancement_key=key)


async def test_the_retry_of_an_erased_turn_is_a_duplicate_and_brings_nothing_back(filled):
    conversation, key = ERASED_DRAFT
    attempt = await filled.drafts.admit(conversation, [LEAK], advancement_key=key)
    assert attempt.messages == [user("The key is [erased].")]
    await attempt.commit([reply("Hm.")])

    for conversation, key in [*ERASED, ERASED_DRAFT]:
        whole = await filled.commit_turn(conversation, [LEAK, reply("Hm.")], advancement_key=key)
        admitted = await filled.drafts.admit(conversation, [LEAK], advancement_key=key)
        assert (whole.status, admitted.result.status) == ("duplicate", "duplicate")
    assert await holders(filled) == []
