"""What any engine must do, as tests that its author runs with pytest."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, ClassVar

from engines.context.request import Context
from engines.contract import Anchor, CommitTurnParams, CommitTurnResult
from engines.host.host import Host
from engines.testing.model import ScriptedModel, tool_call
from transcript import Message, Replacement, Store

_Check = Callable[[Any, Host], Awaitable[None]]


def _hosted(check: _Check) -> Callable[[Any, Path], None]:
    """Run a check under a strict host. The test is synchronous, so it needs no pytest plugin."""

    def test(self: "EngineConformance", tmp_path: Path) -> None:
        async def run() -> None:
            async with (
                Store.open(self.location or tmp_path / "conformance.db") as store,
                self.host(store) as host,
            ):
                await check(self, host)

        asyncio.run(run())

    test.__name__, test.__doc__ = check.__name__, check.__doc__
    return test


class EngineConformance:
    """Subclass it as `TestMyEngine`, and set `engine` to your engine's class, factory or id."""

    engine: ClassVar[Any]
    host_options: ClassVar[dict[str, Any]] = {}
    location: str | None = None  # of an empty store; by default a new SQLite file for each test

    def host(self, store: Store) -> Host:
        """A strict host with the engine under test, and with `host_options`."""
        options = {"context_window": 16_000, "config": {}, **self.host_options}
        return Host(store, type(self).engine, strict=True, **options)

    @_hosted
    async def test_it_is_valid_and_durable(self, host: Host) -> None:
        status = await host.status()
        assert not status.fault, status.reason

    @_hosted
    async def test_it_assembles_an_empty_conversation(self, host: Host) -> None:
        context = await host.assemble("chat", prompt="Is anybody there?")
        assert "Is anybody there?" in _text(context)

    @_hosted
    async def test_the_model_sees_the_previous_exchange_once(self, host: Host) -> None:
        await _talk(host, "chat", 3)
        said = [message.get("content") for message in (await host.assemble("chat")).messages]
        assert said.count("Answer 2 of chat.") == 1, "the newest reply is missing or repeated"

    @_hosted
    async def test_assembling_again_gives_the_same_context(self, host: Host) -> None:
        await _talk(host, "chat", 3)
        first, second = [await host.assemble("chat", prompt="And then?") for _ in range(2)]
        assert _text(first) == _text(second), "a prompt that drifts defeats the provider's cache"

    @_hosted
    async def test_a_turn_delivered_twice_is_a_duplicate(self, host: Host) -> None:
        engine = await host.engine()
        stored = await host.store.commit_turn("chat", _exchange("chat", 0), advancement_key="t0")
        first, last = stored.entries[0], stored.entries[-1]
        params = CommitTurnParams(
            session_key="chat",
            session_id=stored.target.session_id,
            state=host.store.consumers.state(stored.target, "conformance"),
            advancement_key="t0",
            admission=Anchor(entry_id=first.id, raw_seq=first.seq, logical_turn_id="t0"),
            terminal=Anchor(entry_id=last.id, raw_seq=last.seq),
            messages=stored.messages,
            entries=stored.entries,
        )
        answers = [await engine.commit_turn(params) for _ in range(2)]
        statuses = [CommitTurnResult.model_validate(answer).status for answer in answers]
        assert statuses == ["committed", "duplicate"], f"commit_turn answered {statuses}"

    @_hosted
    async def test_a_new_instance_carries_on(self, host: Host) -> None:
        await _talk(host, "chat", 2)
        await host.idle()
        await host.store.commit_turn("chat", _exchange("chat", 2), advancement_key="elsewhere")
        async with self.host(host.store) as restarted:
            seen = _text(await restarted.assemble("chat"))
        assert "Answer 2 of chat." in seen, "a turn committed elsewhere is missing"
        assert "Answer 1 of chat." in seen, "a turn from before the restart is missing"

    @_hosted
    async def test_compaction_makes_room(self, host: Host) -> None:
        for number in range(12):
            turn = _exchange("chat", number, words=300)
            await host.store.commit_turn("chat", turn, advancement_key=f"t{number}")
        before = await host.assemble("chat", compact=False)
        outcome = await host.compact("chat", force=True)
        assert outcome.ok and outcome.compacted, (
            f"a forced compaction did nothing: {outcome.reason}"
        )
        after = await host.assemble("chat", compact=False)
        replaced = after.target.session_id != before.target.session_id
        assert replaced or after.estimated_tokens < before.estimated_tokens, (
            "compact reported success, but made no successor and saved no tokens"
        )
        assert "Answer 11 of chat." in _text(after), "the newest reply was lost"

    @_hosted
    async def test_a_long_conversation_goes_on(self, host: Host) -> None:
        await _talk(host, "chat", 30, words=600)
        assert len((await host.store.read("chat")).entries) == 120

    @_hosted
    async def test_conversations_stay_apart(self, host: Host) -> None:
        await _talk(host, "alpha", 2)
        await _talk(host, "beta", 2)
        assert "of alpha" not in _text(await host.assemble("beta", prompt="What was answer 1?"))

    @_hosted
    async def test_it_forgets_what_was_retracted_rewritten_or_reset(self, host: Host) -> None:
        await _talk(host, "chat", 3)
        await host.idle()
        store, entries = host.store, (await host.store.read("chat")).entries
        await store.retract("chat", from_entry_id=entries[8].id)
        assert "Answer 2 of chat." not in _text(await host.assemble("chat", prompt="Answer 2?"))
        corrected = Replacement(entries[7].id, {"role": "assistant", "content": "Corrected."})
        await store.rewrite_transcript_entries("chat", [corrected])
        assert "Answer 1 of chat." not in _text(await host.assemble("chat", prompt="Answer 1?"))
        await store.reset("chat")
        assert "Answer 0 of chat." not in _text(await host.assemble("chat", prompt="Answer 0?"))

    @_hosted
    async def test_it_follows_a_switch_of_branches(self, host: Host) -> None:
        await _talk(host, "chat", 2)
        store, last = host.store, (await host.store.window("chat")).last_key
        edit = [{"role": "user", "content": "Rather?"}, {"role": "assistant", "content": "Edited."}]
        await store.commit_turn("chat", edit, advancement_key="edit", replaces=last)
        await host.catch_up("chat")
        await store.switch_branch("chat", last)
        assert "Edited." not in _text(await host.assemble("chat", prompt="Rather?"))

    @_hosted
    async def test_it_takes_unusual_turns(self, host: Host) -> None:
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        odd = [
            {"role": "user", "content": [image, {"type": "text", "text": "NUL \0, half \ud83d"}]},
            tool_call("never_answered"),
            {"shape": "unfamiliar"},
        ]
        await host.store.commit_turn("chat", odd, advancement_key="odd")
        async with host.turn(
            "chat", "Anything new?", advancement_key="beat", heartbeat=True
        ) as turn:
            await turn.call_model(ScriptedModel("Nothing."))
        assert turn.fallback_reason is None

    @_hosted
    async def test_its_tools_answer_bad_arguments(self, host: Host) -> None:
        for tool in getattr(await host.engine(), "tools", ()):
            for number, arguments in enumerate(({}, {"unknown": [None]}, "not an object")):
                async with host.turn(
                    "chat", "Look.", advancement_key=f"{tool.name}{number}"
                ) as turn:
                    await turn.call_model(ScriptedModel(tool_call(tool.name, arguments)))
                    assert turn.messages[-1]["role"] == "tool", f"{tool.name} gave no answer"
                    turn.finish()

    @_hosted
    async def test_it_serves_a_subagent(self, host: Host) -> None:
        await _talk(host, "chat", 2)
        await host.spawn("chat", "chat/child", mode="fork")
        assert "Answer 1 of chat." in _text(await host.assemble("chat/child"))
        await host.end_subagent("chat/child", "deleted")
        assert "Answer 1 of chat." in _text(await host.assemble("chat"))


def _exchange(key: str, number: int, words: int = 5) -> list[Message]:
    output = " ".join(f"item{(number * words + n) % 997}" for n in range(words))
    return [
        {"role": "user", "content": f"Question {number} of {key}."},
        tool_call("read"),
        {"role": "tool", "tool_call_id": "call_0", "content": output},
        {"role": "assistant", "content": f"Answer {number} of {key}."},
    ]


async def _talk(host: Host, key: str, turns: int, words: int = 5) -> None:
    for number in range(turns):
        question, call, result, answer = _exchange(key, number, words)
        model = ScriptedModel(call, answer)
        async with host.turn(key, question, advancement_key=f"t{number}") as turn:
            while not turn.done:
                for pending in turn.pending_calls:
                    await turn.add_result(pending, result)
                await turn.call_model(model)
        assert turn.fallback_reason is None, turn.fallback_reason


def _text(context: Context) -> str:
    return json.dumps([context.system_prompt, context.messages], ensure_ascii=False)
