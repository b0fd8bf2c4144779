"""The shortest histories that meet a provider's rule in an unusual way."""

import pytest

from engines import Host
from tests.support.providers import Say
from tests.support.providers_strict import CHAT, CLAUDE, DEEPSEEK, FAMILIES, StrictProviders
from tests.support.replay import Round, play
from transcript import Store
from transcript.messages import DIALECTS

OPUS = CLAUDE.models[0]
CALLS = [("read", {"path": "a", "part": "all"})]
ANSWER = Round(Say("Done.", thinking="So."))
READ = Round(Say(calls=CALLS, thinking="Hm."), ["Text."])
TOOLS = [DIALECTS["openai-chat"].tool("read", "Reads a file.", {"type": "object"})]


@pytest.fixture
def accepted(sqlite_path):
    """Plays turns of (model, input, *rounds), and returns the last request."""

    async def playing(*turns):
        async with (
            Store.open(sqlite_path) as store,
            StrictProviders() as providers,
            Host(store, tools=TOOLS, strict=True) as host,
        ):
            for n, (model, opening, *rounds) in enumerate(turns):
                options = {"model": model, "advancement_key": str(n)}
                await play(host, providers, "chat", opening, rounds, **options)
        assert [request.refusal for request in providers.refused] == []
        return providers.requests[-1]

    return playing


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
async def test_the_result_of_a_cut_off_call_stays_before_the_next_reply(accepted, family):
    model, cut = family.models[0], Round(Say(calls=CALLS, thinking="Hm.", cut_short=True))
    request = await accepted((model, "One.", cut, ANSWER), (model, "Two.", ANSWER))
    sent = str(request.messages)
    assert sent.index("Your reply was") < sent.index("Done.")


async def test_a_reply_cut_off_in_its_thinking_is_not_joined_to_the_next(accepted):
    await accepted((OPUS, "One.", Round(Say(thinking="First I", cut_short=True)), READ, ANSWER))


@pytest.mark.parametrize("model", DEEPSEEK.models)
async def test_deepseek_takes_over_from_a_model_that_gave_no_reasoning(accepted, model):
    await accepted((CHAT.models[0], "One.", READ, ANSWER), (model, "Two.", ANSWER))


async def test_claudes_cache_marks_do_not_reach_openai(accepted):
    marked = {"type": "text", "text": "One.", "cache_control": {"type": "ephemeral"}}
    opening = {"role": "user", "content": [marked]}
    await accepted((OPUS, opening, ANSWER), (CHAT.models[0], "Two.", ANSWER))
