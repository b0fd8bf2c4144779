"""All that is done with a conversation once it is stored. One bad record must block none of it."""

import io
import json

from click.testing import CliRunner

from engines import Host
from engines.testing import ScriptedModel
from transcript.exchange import export
from transcript.messages import DIALECTS
from transcript_admin.cli import main

ENGINES = ("legacy", "lossless", "retrieval")


async def read_every_way(store, web, key):
    assert (await store.verify(key)).problems == []
    window = await store.window(key, token_budget=10**9)
    assert window.tokens >= len(window.entries)
    await store.sessions(key)
    await store.drafts.get(key)
    await store.search("sky blue", conversation=key, match="any")
    await store.index([key])
    assert await store.index.check(key) == []
    assert await export(store, [key], io.BytesIO()) == 1
    for path in ("/chat", "/calls", "/summaries"):
        assert (await web.get(path, params={"key": key})).status_code == 200


async def go_on(store, key, engine="legacy", dialect=None):
    """Strict, so that no engine's failure hides behind the fallback."""
    async with Host(store, engine, strict=True, dialect=dialect) as host:
        context = await host.assemble(key, prompt="What about the sky?")
        json.dumps(context.messages, ensure_ascii=False, allow_nan=False).encode()
        async with host.turn(key, "And then?", advancement_key="going on") as turn:
            await turn.call_model(ScriptedModel(DIALECTS["openai-chat"].assistant_message("So.")))
        assert turn.result.status == "committed"
        assert (await host.compact(key, force=True)).ok


def command(*words):
    """An error that the command does not turn into a message is raised in the test."""
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
