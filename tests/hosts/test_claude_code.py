"""The real Claude Code, which the Claude Agent SDK bundles, with a scripted model on loopback."""

import json
import os

from claude_agent_sdk import ClaudeAgentOptions, query

from engines.adapters.claude_agent_sdk import TranscriptSessionStore
from tests.support.providers import Provider, Say


class Lenient(Provider):
    """Claude Code makes its own requests, so they are not ours to judge."""

    def _rules(self, request):
        return ()


async def test_a_session_resumes_from_the_store_where_no_file_of_it_is(
    store, tmp_path, monkeypatch
):
    for name in os.environ.keys() - {"PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    (tmp_path / "note.txt").write_text("The door code is marzipan.")
    reading = Say(calls=[("Read", {"file_path": str(tmp_path / "note.txt")})])

    async def run(prompt, machine, **more):
        monkeypatch.setenv("HOME", str(tmp_path / machine))
        env = {
            "ANTHROPIC_BASE_URL": provider.url,
            "ANTHROPIC_API_KEY": "mock",
            "HTTPS_PROXY": provider.url,  # so that nothing else is reached
            "NO_PROXY": "127.0.0.1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        options = ClaudeAgentOptions(
            session_store=TranscriptSessionStore(store),
            cwd=tmp_path,
            env=env,
            tools=["Read"],
            setting_sources=[],
            **more,
        )
        return [each async for each in query(prompt=prompt, options=options)][-1]

    async with Lenient(reading, "I have read it.", "Marzipan.") as provider:
        first = await run("Read the note.", "one")
        second = await run("What was the code?", "two", resume=first.session_id)

    assert (first.result, second.result) == ("I have read it.", "Marzipan.")
    assert "The door code is marzipan." in json.dumps(provider.requests[-1].messages)
    [conversation] = (await store.conversations()).items
    roles = [entry.role for entry in (await store.read(conversation.session_key)).entries]
    spoken = ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert [role for role in roles if role != "other"] == spoken
    assert [
        hit.entry.role for hit in await store.search("door", conversation=conversation.session_key)
    ] == ["tool"]
