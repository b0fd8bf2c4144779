"""The routes, on both backends."""

import asyncio
import json
from base64 import b64decode

import pytest

from engines import AssembleResult, ContextEngine, EngineInfo, Host
from engines.testing import tool_call
from examples import inspector_demo
from tests.admin.web.support import KEYS, PIXEL, converse, links, picture, reply, seqs, user, words
from tests.support.stores import dump, fill
from transcript import Replacement
from transcript_admin.web.query import link


def pair(number):
    return [user(f"ask {number}"), reply(f"answer {number}")]


@pytest.mark.slow
async def test_every_kind_of_link_in_the_demo_leads_to_a_page_and_writes_nothing(web, store):
    await inspector_demo.fill(store)
    before = await dump(store)
    waiting, seen = ["/"], set()
    for url in waiting:
        address = web.base_url.join(url)
        kind = (address.path, address.params.get("key"), *address.params)
        if kind not in seen:
            seen.add(kind)
            response = await web.get(url)
            assert response.status_code == 200, url
            waiting += links(response)

    assert {"/chat", "/entry", "/call", "/summaries", "/json"} <= {path for path, *_ in seen}
    assert await dump(store) == before
    key = inspector_demo.KEY
    chat = words(await web.get(link("/chat", key=key)))
    assert f"Subagents {key}/log-reader completed Forks {key}/what-if at #12" in chat
    assert f"fork of{key} at #12" in words(await web.get(link("/chat", key=f"{key}/what-if")))
    graph = await web.get(link("/summaries", key=key))
    roots = (await store.sessions(key))[-1].metadata["lossless"]
    assert graph.text.count('class="root"') == len(roots) and roots[0]["children"]
    for child in roots[0]["children"]:
        assert f'id="{child}"' in graph.text
        assert f'id="{child}"' in (await web.get(link("/summaries", key=key, node=child))).text


async def test_a_chat_compacted_five_times_is_one_whose_first_message_is_found(web, store):
    for number in range(5):
        await fill(store, 1, make=pair, start=number)
        await store.create_successor("chat", summary="Small talk.")

    assert [url for url in links(await web.get("/")) if url.startswith("/chat")] == [
        "/chat?key=chat"
    ]
    [hit] = [url for url in links(await web.get("/", params={"q": "ask 0"})) if "at=" in url]
    assert "ask 0" in words(await web.get(hit))


async def test_any_key_can_be_linked_to(web, store):
    for number, key in enumerate(KEYS):
        await fill(store, 1, key=key, make=pair, start=number)

    chats = [url for url in links(await web.get("/")) if url.startswith("/chat")]

    assert len(chats) == len(KEYS)
    for number, url in enumerate(reversed(chats)):
        assert f"answer {number}" in words(await web.get(url))


async def test_paging_either_way_shows_each_entry_once(web, store):
    await fill(store, 81, make=pair)

    for start, onward in [("/chat?key=chat", "&to="), ("/chat?key=chat&from=1", "&from=")]:
        seen, urls = [], [start]
        while urls:
            response = await web.get(urls[0])
            seen += seqs(response)
            urls = [url for url in links(response) if onward in url and not url.endswith("from=1")]
        assert sorted(seen) == list(range(1, 163))
    for seq in (1, 2, 13, 14, 15, 162):
        around = seqs(await web.get(f"/chat?key=chat&at={seq}"))
        assert around == list(range(max(1, seq - 12), min(162, seq + 68) + 1))


async def test_notes_do_not_crowd_messages_off_a_page(web, store):
    await fill(store, 1, make=pair)
    await asyncio.gather(*(store.add_note("chat", {"tick": tick}) for tick in range(100)))

    assert seqs(await web.get("/chat?key=chat")) == list(range(1, 103))


async def test_dates_and_filters_narrow_the_list_the_search_and_the_chat(web, store, clock):
    for number, key in enumerate(["team/old", "team/new", "solo", "team/new"]):
        await fill(store, 1, key=key, make=pair, start=number)  # from 14 November 2023
        clock.seconds += 86_400

    async def found(query):
        urls = [web.base_url.join(url) for url in links(await web.get(f"/?{query}"))]
        return sorted({url.params["key"] for url in urls if url.path == "/chat"})

    assert await found("prefix=team/") == ["team/new", "team/old"]
    assert await found("since=2023-11-16&until=2023-11-16") == ["solo", "team/new"]
    assert await found("q=answer&since=2023-11-16&until=2023-11-16") == ["solo"]
    assert await found("prefix=so") == await found("q=answer&key=solo") == ["solo"]
    assert await found("q=answer&prefix=team/") == ["team/new", "team/old"]
    assert "does not end in a separator" in (await web.get("/?q=answer&prefix=so")).text
    assert await found("q=answer&role=user") == []
    for date, seq in [("2001-01-01", 1), ("2023-11-16", 3), ("2090-01-01T10:00", 4)]:
        assert (await web.get(f"/chat?key=team/new&date={date}")).url.fragment == f"e{seq}"


async def test_what_happened_to_a_conversation_is_marked(web, store):
    entries = await fill(store, 3, make=pair)
    await store.rewrite_transcript_entries("chat", [Replacement(entries[1].id, reply("answer 9"))])
    await store.retract("chat", from_entry_id=entries[4].id)
    await store.create_successor("chat", summary="So far.", first_kept_entry_id=entries[2].id)
    await (await store.drafts.admit("chat", [user("never mind")], advancement_key="cut")).abort()
    await store.add_note("chat", {"billed": 3})
    await store.pin("chat", entries[0].id)
    await store.reset("chat")

    chat = words(await web.get("/chat?key=chat"))
    for mark in (
        *("turn turn-0", "ask 0 pinned", "answer 9 revision 2", "ask 2 retracted"),
        *("2 messages hidden, from #5", "what precedes #3", "So far.", "never mind aborted"),
        *("1 note", "sees nothing from before"),
    ):
        assert mark in chat
    assert "<del> 0</del><ins> 9</ins>" in (await web.get("/entry?key=chat&at=2")).text
    assert (await web.get("/json?key=chat&at=2&revision=1")).json() == reply("answer 0")
    assert seqs(await web.get("/summaries?key=chat")) == [13, 9]


class LastTwo(ContextEngine):
    info = EngineInfo(id="last-two", name="Last two")

    async def assemble(self, params):
        return AssembleResult(messages=params.messages[-2:])


async def test_a_call_after_a_switch_tells_the_other_branch_from_what_was_left_out(web, store):
    await fill(store, 3, make=pair)
    await store.commit_turn("chat", pair(9), advancement_key="edit", replaces="turn-0")  # 8 and 9
    await store.switch_branch("chat", "turn-0")
    async with Host(store, LastTwo) as host:
        await converse(host, "t", "Read it", tool_call("read"), "Done.")

    assert words(await web.get("/call?key=chat&call=2"), "omissions") == (
        "Messages #1\u20134 were in the session, but the engine or the host left them out. "
        "Messages #8\u20139 had been retracted."
    )


async def test_a_call_shows_what_was_sent_what_was_not_and_what_came_back(web, store):
    await fill(store, 110, make=pair)
    await store.reset("chat")  # 221
    entries = await fill(store, 220, make=pair, start=110)  # 222 to 661
    await store.retract("chat", from_entry_id=entries[220].id)  # from 442
    await fill(store, 3, make=pair, start=330)  # 663 to 668
    await store.create_successor("chat", summary="Earlier.", first_kept_entry_id=entries[10].id)
    async with Host(store, LastTwo, system_prompt="Be brief.") as host:
        await converse(host, "t", "Read it", tool_call("read"), "Too long.", result="x " * 50_000)

    response = await web.get("/call?key=chat&call=2")

    request = await store.calls.request("chat", 2)
    assert words(response, "omissions") == (
        "Messages #1–220 came before a reset. "
        "Messages #222–231 had been compacted into a summary. "
        "Messages #232–441 were in the session, but the engine or the host left them out. "
        "Messages #442–661 had been retracted. "
        "Messages #663–666 were in the session, but the engine or the host left them out. "
        f"Message #672 was sent cut from 99,999 to {len(request.messages[-1]['content'].strip()):,}"
        " characters."
    )
    seen = words(response, "request")
    assert "Be brief." in seen and "answer 332" in seen and "answer 331" not in seen
    assert "Too long." in words(response, "reply") and "Too long." not in seen
    assert (await web.get("/json?key=chat&call=2")).json()["messages"] == request.messages


async def test_each_reply_links_to_its_own_call_and_a_failed_call_has_none(web, store):
    async with Host(store) as host:
        await converse(host, "a", "One", tool_call("look"), "First.")
        with pytest.raises(OSError):
            await converse(host, "b", "Two", OSError("the provider is down"))
        await converse(host, "b", "Two", "Second.")
    await store.commit_turn("chat", pair(3), advancement_key="no call")

    chat = words(await web.get("/chat?key=chat"))
    for expected in ("call 1#2", "First. call 2#4", "Second. call 4#6", "answer 3 #8"):
        assert expected in chat
    failed = words(await web.get("/call?key=chat&call=3"), "reply")
    assert "the provider is down" in failed and "Second." not in failed
    assert (await web.get("/calls?key=chat")).text.count('class="bar failed"') == 1


async def test_a_message_rewritten_after_a_call_is_not_said_to_have_been_cut(web, store):
    async with Host(store) as host:
        await converse(host, "a", "Short", "Yes.")
    longer = Replacement((await store.entry("chat", 1)).id, user("Much longer now"))
    await store.rewrite_transcript_entries("chat", [longer])

    response = await web.get("/call?key=chat&call=1")

    assert words(response, "omissions") == "Nothing that the log held."
    assert "Short" in words(response, "request")


async def test_awkward_and_huge_messages_neither_break_nor_bloat_a_page(web, store):
    awkward, huge = "nul \0 lone \ud800 flip \u202e", "line of output\n" * 350_000
    sparse = "|a" * 200 + "\n" + "|-" * 200 + "\n" + "|x\n" * 300
    many = tool_call("t") | {"tool_calls": tool_call("t")["tool_calls"] * 500}
    messages = [user(awkward), tool_call("t"), {"role": "tool", "content": huge}]
    messages += [reply(huge[:500_000]), reply(sparse), many, {awkward: [awkward]}]
    messages[2]["tool_call_id"] = "call_0"
    result = await store.commit_turn("chat", messages, advancement_key="t", metadata={"a": awkward})
    await store.update_metadata("chat", {"title": awkward + "x" * 500_000, awkward: 1})
    await store.rewrite_transcript_entries("chat", [Replacement(result.entries[3].id, reply("a"))])

    for url in ("/", "/chat?key=chat", *(f"/entry?key=chat&at={seq}" for seq in (1, 3, 4, 7))):
        response = await web.get(url)
        assert response.status_code == 200 and len(response.content) < 100_000, url
        assert not {"\0", "\u202e"} & set(response.text)
    assert r"nul \x00 lone \ud800 flip \u202e" in words(await web.get("/chat?key=chat"))
    assert (await web.get("/text?key=chat&at=3")).text == huge
    assert json.loads((await web.get("/json?key=chat&at=7")).content) == messages[6]


async def test_only_images_that_cannot_run_are_served(web, store):
    sources = [f"image/png;base64,{PIXEL}", "image/svg+xml;base64,AAAA", "image/png;base64,A\ud800"]
    message = user([picture(f"data:{source}") for source in sources])
    await store.commit_turn("chat", [message], advancement_key="t")

    png, *others = [await web.get(f"/image?key=chat&at=1&n={number}") for number in range(4)]

    assert (png.content, png.headers["content-type"]) == (b64decode(PIXEL), "image/png")
    assert [response.status_code for response in others] == [404] * 3


async def test_health_shows_workers_work_drafts_and_quarantines(web, store):
    assert "0quarantined 0parked or failing" in words(await web.get("/health"))
    await fill(store, 1, make=pair)

    async def broken(turn, lease):
        raise ValueError("cannot digest")

    await store.consumers.catch_up("chat", "digest", broken)
    await (await store.drafts.admit("new", [user("Approve?")], advancement_key="held")).release()
    await store.notices.post("worker", "w", {"process": 7, "machine": "box"}, live_for=60)
    await store.notices.post("quarantine", "q", {"reason": "it hung"}, live_for=60)

    health = words(await web.get("/health"))
    assert "1quarantined 1parked or failing 1drafts waiting 1workers live" in health
    for expected in (
        "it hung",
        "cannot digest",
        "Turn 'held' in 'new' has been idle",
        "boxlive",
        "chatindexdue",
    ):
        assert expected in health
    assert "Approve?" in words(await web.get("/chat?key=new"))


async def test_a_wrong_address_gets_a_page_that_says_so(web, store):
    await fill(store, 1)
    absent = [
        "/chat?key=none",
        "/chat?key=chat&at=99",
        "/chat?key=chat&at=1-abc",
        "/entry?key=chat",
    ]
    absent += ["/call?key=chat&call=1", "/summaries?key=chat&node=s1-2", "/text?key=chat&draft=0"]
    wrong = ["/chat?key=%00", "/chat?key=chat&to=-1", "/?since=soon", "/?until=9999-12-31"]
    wrong += ["/?cursor=x", "/?q=a&role=x", "/call?key=chat", "/live?key=chat&after=x"]

    for status, urls in [(404, absent), (400, wrong), (410, ["/live?key=chat&after=1-abc"])]:
        for url in urls:
            response = await web.get(url)
            assert response.status_code == status and "<h1>" in response.text, url


async def test_a_summary_is_outdated_only_by_later_rewrites_of_what_it_covers(web, store):
    async def rewrite(*seqs):
        entries = [await store.entry("chat", seq) for seq in seqs]
        changes = [Replacement(each.id, each.message | {"content": "new"}) for each in entries]
        await store.rewrite_transcript_entries("chat", changes)

    await fill(store, 1, make=pair)
    await store.reset("chat")
    kept = (await fill(store, 2, make=pair, start=1))[2]  # 4 and 5 are summarised
    await rewrite(4)
    await store.create_successor("chat", summary="So far.", first_kept_entry_id=kept.id)
    await rewrite(1, 6)
    assert "older than" not in words(await web.get("/chat?key=chat"))

    await rewrite(5)

    for url in ("/chat?key=chat", "/summaries?key=chat", "/entry?key=chat&at=9"):
        assert "older than the rewrite of #5, and" in words(await web.get(url))
