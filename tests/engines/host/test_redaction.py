"""Turns on a store with `redact`: what models, tools and watchers are given."""

import json
import random
import re

import pytest

from engines import Host, TurnAborted
from engines.adapters.blocking import Blocking
from engines.testing import ScriptedModel
from tests.support.agents import run, shown, words
from tests.support.messages import calls, reply, user
from tests.support.people import Paused, begun, shows
from tests.support.secrets import PRIVATE_KEY, SECRET, holders, redact
from tests.support.stores import stored
from transcript import Store
from transcript.messages.redactor import Redactor
from transcript.redaction.streams import Stream

PHRASE = "open sesame. Now\n\nturn the key"
FILLER = "All is well here. " * 15


def hide(text):
    return redact(text).replace(PRIVATE_KEY, "[key]").replace(PHRASE, "[phrase]")


@pytest.fixture
async def careful(location):
    async with Store.open(location, redact=hide) as store, Host(store) as host:
        yield host


async def test_tools_and_the_model_get_what_was_stored(careful):
    model = ScriptedModel(calls("a", arguments=json.dumps({"key": SECRET})), f"Used {SECRET}")
    async with careful.turn("chat", f"Use {SECRET}", advancement_key="k") as turn:
        [returned] = await turn.call_model(model)
        [call] = turn.pending_calls
        await turn.add_result(call, {"echo": SECRET})
        await turn.call_model(model)

    assert call.arguments == {"key": "[redacted]"} and returned == turn.messages[1]
    assert turn.reply == "Used [redacted]" and SECRET not in "".join(map(shown, model.contexts))
    assert await holders(careful.store) == []


@pytest.mark.parametrize("engine", ["legacy", "lossless", "retrieval"])
async def test_no_engine_stores_what_a_summariser_or_a_system_prompt_says(location, engine):
    async def summariser(request):
        return f"They spoke of {SECRET}. " + words(20)

    options = {"summariser": summariser, "context_window": 6000, "system_prompt": SECRET}
    async with Store.open(location, redact=redact) as store, Host(store, engine, **options) as host:
        for n in range(6):
            await run(host, f"t{n}", f"{SECRET} {words(600, n)}", ScriptedModel("Noted."))
        await host.compact("chat")
        long = ScriptedModel(
            *(calls(f"c{n}") | {"content": words(400, n)} for n in range(10)),
            "Done.",
        )
        turn = await run(host, "long", "Go on", long)

        assert turn.engine == engine and await holders(store) == []
        assert "They spoke of [redacted]" in (await store.window("chat")).summary
        assert SECRET in long.contexts[-1].system_prompt


async def test_a_redacted_reply_keeps_its_signed_reasoning_until_the_prefix_changes(sqlite_path):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
    model = ScriptedModel(reply([thinking, {"type": "text", "text": SECRET}]), "Done.", "Done.")
    async with Store.open(sqlite_path, redact=redact) as store, Host(store) as host:
        for key, prompt in zip("123", "AAB", strict=True):
            await run(host, key, "Think", model, dialect="anthropic", system_prompt=prompt)
    assert model.contexts[1].messages[1]["content"][0] == thinking
    assert "signed" not in shown(model.contexts[2])


def test_a_blocking_host_takes_the_function(sqlite_path):
    with Blocking(sqlite_path, redact=redact) as blocking:
        turn = blocking.run(lambda host: run(host, "k", SECRET, ScriptedModel("ok")))
    assert turn.messages[0] == user("[redacted]")


async def test_watchers_see_up_to_a_secret_under_way_and_a_stop_keeps_the_whole(careful):
    before = f"Take {SECRET} and this key:\n\n"
    task = await begun(careful, "k", model := Paused(emits=[before, PRIVATE_KEY[:900]]))
    await shows(careful.store, redact(before))
    model.context.emit(f"{PRIVATE_KEY[900:]} and {SECRET}")

    await careful.stop("chat")
    with pytest.raises(TurnAborted):
        await task
    assert (await stored(careful.store))[-1] == reply(f"{redact(before)}[key] and [redacted]")
    assert await holders(careful.store) == await holders(careful.store, PRIVATE_KEY[40:70]) == []


async def test_a_stop_takes_back_what_turns_out_to_be_part_of_a_long_secret(sqlite_path):
    def between_tags(text):
        return re.sub("<private>.*</private>", "[private]", text)

    async with Store.open(sqlite_path, redact=between_tags) as store, Host(store) as host:
        task = await begun(host, "k", model := Paused(emits=["<private>Hush. ", "x" * 300]))
        await shows(store, "<private>Hush. ")
        model.context.emit("</private> Bye")
        await host.stop("chat")
        with pytest.raises(TurnAborted):
            await task
        assert (await stored(store))[-1] == reply("[private] Bye")


@pytest.mark.parametrize("seed", range(10))
def test_however_a_text_arrives_no_part_of_a_secret_is_released(seed):
    chance, stream, released = random.Random(seed), Stream(Redactor(hide)), ""
    pieces = [SECRET, PRIVATE_KEY, PHRASE, FILLER, "\n\n", "密钥。", "So. "] * 2
    text, at = " ".join(chance.sample(pieces, len(pieces))) + FILLER * 2, 0
    while at < len(text):
        stream.texts.append(text[at : (at := at + chance.randint(1, 40))])
        released += stream.release(min(at, len(text)))
        assert hide(text).startswith(released)
    assert stream.whole() == hide(text) and len(hide(text)) - len(released) < 350


@pytest.mark.parametrize(
    ("emitted", "kept"),
    [
        (f"Use {SECRET[:-3]}", "Use [redacted]"),
        (f"Use\n{PRIVATE_KEY[:300]}", "Use\n[redacted]"),
        ("It ends in internationalisation", "It ends in internationalisation"),
        ("It begins `-----BEGIN KEY-----`, and", "It begins `-----BEGIN KEY-----`, and"),
    ],
)
def test_half_of_a_secret_is_not_kept_when_a_stop_cuts_it(emitted, kept):
    stream = Stream(Redactor(hide))
    stream.texts.append(emitted)
    assert stream.whole() == kept
