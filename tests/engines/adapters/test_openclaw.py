"""The bridge, on a transcript that pages as OpenClaw's does. tests/openclaw has the real one."""

import itertools

import pytest

from engines import AssembleResult, ContextEngine, EngineInfo, Host
from engines.adapters.openclaw.bridge import Bridge, gateway_summariser
from engines.adapters.openclaw.wire import GatewayError, InvalidFrame
from transcript.messages import DIALECTS, Call, text_of

KEY = "agent:main:chat"
DIALECT = DIALECTS["openclaw"]
LONG = "The beans grow along the south fence. " * 100
FAILED = DIALECT.assistant_message("") | {"stopReason": "error"}


class Gateway:
    """`branch` is the active branch of the session, and `fence` the admitted message's index."""

    def __init__(self, host_for):
        self.host_for, self.ids = host_for, map("e{}".format, itertools.count())
        self.session, self.branch, self.fence, self.generation = "one", [], None, 0
        self.ended, self.read = {}, 0
        self.restart()

    def restart(self, engine="legacy"):
        self.host = self.host_for(engine, gateway_summariser(self.ask))
        self.bridge = Bridge(self.host, self.ask)

    def add(self, kind, message=None):
        parent = self.branch[-1]["id"] if self.branch else None
        event = {"type": kind, "id": next(self.ids), "parentId": parent, "message": message}
        self.branch.append(event)
        return event["id"]

    def say(self, *texts):
        makers = itertools.cycle([DIALECT.user_message, DIALECT.assistant_message])
        return [self.add("message", next(makers)(text)) for text in texts]

    def look(self):
        asks = [{"type": "toolCall", "id": "c1", "name": "read", "arguments": {}}]
        self.add("message", DIALECT.assistant_message("") | {"content": asks})
        self.add("message", DIALECT.result_message(Call("c1", "read", {}), "Seen"))

    def move_to(self, session, branch):
        self.ended[self.session] = self.branch
        self.session, self.branch = session, branch

    async def call(self, method, **params):
        shared = {"conversation": KEY, "sessionId": self.session}
        return await self.bridge.handle(method, shared | params)

    async def admit(self, prompt, **params):
        self.fence = len(self.branch)
        self.say(prompt)
        return await self.shown(prompt, **params)

    async def shown(self, prompt, **params):
        answer = await self.call("assemble", tokenBudget=50_000, prompt=prompt, **params)
        return list(map(text_of, answer["messages"]))

    def accepted(self):
        first = self.branch[self.fence]["id"]
        last = sum(event["type"] == "message" for event in self.branch) - 1
        turn = {"advancementKey": f"turn-{first}", "firstEntryId": first, "lastPosition": last}
        return turn | {"sessionId": self.session}

    async def turn(self, prompt, reply="Noted."):
        shown = await self.admit(prompt)
        self.add("message", DIALECT.assistant_message(reply))
        answer = await self.call("commitTurn", **self.accepted(), current=True)
        assert answer == {"status": "committed"}
        await self.call("maintain")
        return shown

    async def ask(self, method, params):
        if method == "complete":
            return "## Requests\nNotes on beans."
        branch = (self.ended | {self.session: self.branch}).get(params["sessionId"])
        if not branch:
            return {"kind": "missing"}
        rows = branch[: self.fence] if params["fenced"] else branch
        if method == "messages":
            said = enumerate((each for each in rows if each["message"]), 1)
            rows = [each | {"entryId": each["id"], "seq": seq} for seq, each in said]
        scope = f"{params['sessionId']}{self.generation}"
        cursors = [f"{scope}:", *(f"{scope}:{row['id']}" for row in rows)]
        if params["cursor"] not in (None, *cursors):
            return {"kind": "reset", "reason": "anchor_missing", "cursor": cursors[0]}
        start = cursors.index(params["cursor"] or cursors[0])
        end = min(start + 3, len(rows))
        self.read += (end - start) * (method == "messages")
        page = {"kind": "page", "cursor": cursors[end], "hasMore": end < len(rows)}
        return page | {"entries" if method == "messages" else "events": rows[start:end]}

    async def stored(self, key=KEY):
        return [text_of(each.message) for each in (await self.host.store.read(key)).entries]

    async def retracted(self, key=KEY):
        entries = (await self.host.store.read(key, kinds="all")).entries
        return [text_of(each.message) for each in entries if each.role and each.retracted]


@pytest.fixture
async def gateway(store):
    hosts = []

    def host_for(engine, summariser):
        hosts.append(Host(store, engine, summariser=summariser, background=False, strict=True))
        return hosts[-1]

    yield Gateway(host_for)
    for host in hosts:
        await host.close()


async def test_equal_texts_are_different_messages_and_a_repeated_commit_is_not(gateway):
    assert await gateway.turn("Yes", "Yes") == []
    assert await gateway.turn("Yes", "Yes") == ["Yes", "Yes"]
    gateway.restart()

    assert await gateway.call("commitTurn", **gateway.accepted()) == {"status": "duplicate"}
    assert await gateway.stored() == ["Yes"] * 4


async def test_turns_that_were_never_committed_are_stored_in_order(gateway, store):
    gateway.say("a", "b", "c", "d")
    await gateway.turn("e", "f")
    gateway.add("message", DIALECT.assistant_message("g"))

    assert await gateway.turn("h", "i") == list("abcdefg")
    assert await gateway.stored() == list("abcdefghi")
    assert (await store.conversation(KEY)).turns == 5


async def test_a_late_commit_stores_no_more_than_its_own_turn(gateway):
    await gateway.admit("a")
    gateway.add("message", DIALECT.assistant_message("b"))
    late = gateway.accepted()
    gateway.say("c")

    assert await gateway.call("commitTurn", **late) == {"status": "committed"}
    assert await gateway.stored() == ["a", "b"]
    gateway.fence = 2
    assert await gateway.shown("c") == ["a", "b"]


async def test_a_new_child_reads_only_what_is_new(gateway):
    gateway.say(*"abcdefghijklmnopqrst")
    await gateway.turn("u", "v")
    gateway.restart()
    gateway.read = 0
    await gateway.turn("w", "x")
    assert gateway.read == 3  # the open turn, and then its two messages


@pytest.mark.parametrize("command", [(), ("/new", "Started.")])
async def test_a_reset_empties_the_context_once(gateway, store, command):
    await gateway.turn("a", "b")
    gateway.add("reset")
    gateway.add("custom")
    gateway.say(*command)

    assert await gateway.turn("c", "d") == [*command]
    gateway.restart()
    assert await gateway.turn("e", "f") == [*command, "c", "d"]
    assert len((await store.read(KEY, kinds="reset")).entries) == 1


async def test_a_rewind_retracts_and_the_old_branch_can_be_taken_up_again(gateway):
    await gateway.turn("a", "b")
    await gateway.turn("c", "d")
    old, gateway.branch = gateway.branch, gateway.branch[:2]
    assert await gateway.turn("e", "f") == ["a", "b"]
    gateway.branch = old
    assert await gateway.turn("g", "h") == list("abcd")
    assert await gateway.stored() == list("abcdgh")


async def test_a_rewind_to_before_a_reset_brings_that_history_back(gateway):
    await gateway.turn("a", "b")
    gateway.add("reset")
    await gateway.turn("c", "d")
    gateway.branch = gateway.branch[:2]
    assert await gateway.turn("e", "f") == ["a", "b"]


async def test_a_rewrite_within_a_turn_replaces_its_end(gateway):
    await gateway.turn("a", "b")
    gateway.branch.pop()
    gateway.add("message", DIALECT.assistant_message("shorter"))
    assert await gateway.turn("c", "d") == ["a", "shorter"]


async def test_cursors_that_lapse_lose_and_repeat_nothing(gateway, store):
    await gateway.turn("a", "b")
    gateway.generation += 1
    assert await gateway.turn("c", "d") == ["a", "b"]
    assert len((await store.read(KEY, kinds="all")).entries) == 4


async def test_another_session_starts_afresh_and_a_late_commit_does_not_undo_that(gateway):
    await gateway.turn("a", "b")
    await gateway.admit("c")
    gateway.add("message", DIALECT.assistant_message("d"))
    late = gateway.accepted()
    gateway.move_to("two", [])

    assert await gateway.turn("e", "f") == []
    assert await gateway.call("commitTurn", **late) == {"status": "duplicate"}
    assert await gateway.turn("g", "h") == ["e", "f"]
    assert await gateway.stored() == list("abcdefgh")


async def test_another_session_with_the_same_beginning_keeps_it(gateway, store):
    await gateway.turn("a", "b")
    await gateway.turn("c", "d")
    gateway.move_to("two", gateway.branch[:2])
    assert await gateway.turn("e", "f") == ["a", "b"]
    assert await gateway.stored() == list("abef")
    assert len((await store.read(KEY, kinds="retraction")).entries) == 1


async def test_a_session_with_no_transcript_is_left_to_the_gateway(gateway, store):
    assert await gateway.call("assemble", tokenBudget=1000, prompt="Hi") is None
    assert await store.conversation(KEY) is None


async def test_after_an_overflow_the_open_turn_is_sent_but_not_stored(gateway):
    for _ in range(4):
        await gateway.turn(LONG)
    await gateway.admit("Look")
    gateway.look()
    answer = await gateway.call("compact", inTurn=True, force=True)
    first = await gateway.shown("Continue")
    gateway.add("message", DIALECT.assistant_message("A step that the gateway sends itself"))

    assert answer["compacted"] and "sessionId" not in answer["result"]
    assert "Notes on beans." in first[0] and (first[-3], first[-1]) == ("Look", "Seen")
    assert await gateway.shown("Continue", resumed=3, spent=10) == first
    assert len(await gateway.stored()) == 8


async def test_compaction_leaves_an_admitted_request_to_its_turn(gateway):
    gateway.say(*[LONG] * 8, "Waiting")
    assert (await gateway.call("compact", force=True))["compacted"]
    assert "Waiting" not in await gateway.stored()


async def test_the_budget_allows_for_tools_and_steps(gateway):
    gateway.say(*[LONG] * 40)
    await gateway.admit("Go")
    for less, budget in (({"toolCount": 40}, 30_000), ({"spent": 46_000, "resumed": 0}, 4_000)):
        answer = await gateway.call("assemble", tokenBudget=50_000, **less)
        assert 0 < answer["estimatedTokens"] <= budget


async def test_an_engine_sees_the_prompt_and_its_passages_come_just_before_it(gateway):
    class Recalling(ContextEngine):
        info = EngineInfo(id="recalling", name="Recalling")

        async def assemble(self, params):
            return AssembleResult(messages=params.messages, recalled=f"About {params.prompt}")

    gateway.restart(Recalling)
    gateway.say("a", "b")
    *history, passages = await gateway.turn("pears")
    assert history == ["a", "b"] and "About pears" in passages and "request below" in passages


async def test_a_subagent_that_openclaw_deletes_stays_in_the_store(gateway, store):
    await gateway.turn("a", "b")
    await gateway.call("prepareSubagentSpawn", child="child", mode="fork")
    await gateway.call("onSubagentEnded", conversation="child", reason="deleted")
    await gateway.call("onSubagentEnded", conversation="stranger", reason="completed")

    assert (await store.subagents.get("child")).reason == "released"
    assert await gateway.stored("child") == ["a", "b"]


@pytest.mark.parametrize("method", ["assemble", "commitTurn", "unheard-of"])
async def test_a_wrong_call_is_refused_without_quoting_it(gateway, method):
    with pytest.raises(InvalidFrame) as raised:
        await gateway.call(method, tokenBudget="private words")
    assert "private" not in str(raised.value)


@pytest.mark.parametrize("cursors_hold", [True, False])
async def test_another_writers_turn_does_not_repeat_the_history(gateway, store, cursors_hold):
    await gateway.turn("a", "b")
    await store.commit_turn(KEY, [DIALECT.user_message("note")], advancement_key="note")
    gateway.generation += not cursors_hold
    await gateway.turn("c", "d")

    assert await gateway.stored() == ["a", "b", "note", "c", "d"]


async def test_a_turn_with_no_commit_is_stored_as_it_ends_and_outlasts_its_branch(gateway, store):
    await gateway.turn("a", "b")
    await gateway.admit("c", turn="failing")
    gateway.add("message", FAILED)
    gateway.say("queued")
    await gateway.call("endTurn", turn="failing")
    assert await gateway.stored() == ["a", "b", "c", ""]

    gateway.branch = gateway.branch[:2]
    assert await gateway.turn("e", "f") == ["a", "b"]
    assert await gateway.retracted() == ["c", ""]


async def test_a_late_end_leaves_the_next_turn_whole(gateway, store):
    await gateway.admit("a", turn="first")
    gateway.add("message", FAILED)
    await gateway.admit("b", turn="second")
    gateway.look()
    await gateway.call("endTurn", turn="first")
    await gateway.call("onSubagentEnded", reason="completed")

    assert await gateway.stored() == ["a", ""]


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_subagents_last_request_is_stored_though_it_has_no_reply(gateway, restarts):
    await gateway.call("prepareSubagentSpawn", conversation="parent", child=KEY)
    await gateway.admit("task", turn="only")
    if restarts:
        gateway.restart()
    await gateway.call("endTurn", turn="only")
    await gateway.call("onSubagentEnded", reason="completed")

    assert await gateway.stored() == ["task"]


async def test_what_a_session_left_uncommitted_is_stored_once_when_another_takes_over(gateway):
    await gateway.turn("a", "b")
    gateway.say("c", "d")
    gateway.move_to("two", gateway.branch[:2])

    assert await gateway.turn("e", "f") == ["a", "b"]
    assert (await gateway.stored(), await gateway.retracted()) == (list("abef"), ["c", "d"])


async def test_a_fork_takes_nothing_that_its_parent_said_later(gateway):
    await gateway.turn("a", "b")
    await gateway.call("prepareSubagentSpawn", child="child", mode="fork")
    await gateway.turn("c", "d")
    gateway.move_to("two", gateway.branch[:2])

    assert await gateway.admit("task", conversation="child") == ["a", "b"]
    assert await gateway.retracted("child") == []


@pytest.mark.parametrize("stepped", [True, False])
async def test_a_retry_shows_a_message_that_steered_the_turn(gateway, stepped):
    await gateway.admit("Look")
    if stepped:
        gateway.look()
    gateway.say("Only the beans")
    gateway.add("message", FAILED)
    prompt = "Continue" if stepped else "Look"
    answer = await gateway.call("assemble", tokenBudget=50_000, prompt=prompt)
    gateway.add("message", DIALECT.assistant_message("A step that the gateway sends itself"))

    shown = list(map(text_of, answer["messages"]))
    assert shown[-1] == "Only the beans" and shown.count("Look") == stepped
    assert await gateway.shown(prompt, resumed=answer["resumed"], spent=10) == shown


@pytest.mark.parametrize("session", ["one", "two"])
async def test_a_rewind_past_a_reset_that_no_turn_followed_brings_history_back(gateway, session):
    await gateway.turn("a", "b")
    gateway.add("reset")
    assert await gateway.admit("c") == []
    gateway.branch = gateway.branch[:2]
    gateway.move_to(session, gateway.branch)

    assert await gateway.turn("e", "f") == ["a", "b"]
    assert await gateway.turn("g", "h") == list("abef")


async def test_an_operators_reset_holds(gateway, store):
    await gateway.turn("a", "b")
    await store.reset(KEY)
    assert await gateway.turn("c", "d") == []
    assert await gateway.stored() == list("abcd")


@pytest.mark.parametrize(
    "page", [None, {"kind": "page", "entries": [{}]}, {"kind": "page", "hasMore": True}]
)
async def test_a_page_that_is_wrong_or_goes_nowhere_is_refused(gateway, page):
    async def ask(*_):
        return page

    gateway.bridge = Bridge(gateway.host, ask)
    with pytest.raises((InvalidFrame, GatewayError)):
        await gateway.admit("a")
