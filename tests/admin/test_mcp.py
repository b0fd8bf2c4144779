import json
import sys

import pytest
from mcp import Client, StdioServerParameters

from tests.support.messages import tool_turn, user
from tests.support.stores import dump, fill
from transcript import InvalidInput
from transcript_admin.mcp import server


async def use(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    return result.content[0].text if result.is_error else json.loads(result.content[0].text)


@pytest.mark.slow
async def test_the_official_client_lists_reads_searches_and_expands_over_stdio(store, location):
    long = "".join(f"第{n}行 NUL \0 half \ud83d\n" for n in range(2000))
    entries = await fill(
        store, 3, key="u7/chat", make=lambda n: tool_turn(n, long if n == 0 else "x")
    )
    await store.create_successor("u7/chat", summary="Earlier.", first_kept_entry_id=entries[8].id)
    await fill(store, 1, key="u8/chat")
    before = await dump(store)
    arguments = ["-m", "transcript_admin", "mcp", "--db", location, "--prefix", "u7/"]

    async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
        tools = (await client.list_tools()).tools
        assert {tool.name for tool in tools} == {"list_conversations", "read", "search", "expand"}
        assert all(tool.annotations.read_only_hint for tool in tools)
        [listed] = (await use(client, "list_conversations"))["conversations"]
        first = await use(client, "read", key=listed["key"], limit=5)
        rest = await use(client, "read", key="u7/chat", cursor=first["cursor"])
        [hit] = (await use(client, "search", query='"question 0"'))["hits"]
        pages = [await use(client, "expand", key="u7/chat", id="m3")]
        while cursor := pages[-1]["cursor"]:
            pages.append(await use(client, "expand", key="u7/chat", id="m3", cursor=cursor))

    assert (first["summary"], len(first["messages"]), len(rest["messages"])) == ("Earlier.", 5, 7)
    assert (
        len(first["messages"][2]) < 2000
        and hit["key"] == "u7/chat"
        and "[m1 user" in hit["message"]
    )
    assert len(pages) > 2 and "".join(page["text"] for page in pages).count("NUL") >= 2000 - len(
        pages
    )
    assert await dump(store) == before


@pytest.mark.parametrize(
    ("tool", "arguments"), [("read", {}), ("search", {"query": "secret"}), ("expand", {"id": "m1"})]
)
async def test_a_key_outside_the_prefix_looks_like_one_that_does_not_exist(store, tool, arguments):
    await store.commit_turn("u8/chat", [user("secret")], advancement_key="k")
    async with Client(server(store, "u7/")) as client:
        hidden, absent = [
            await use(client, tool, key=key, **arguments) for key in ("u8/chat", "u7/chat")
        ]
    assert hidden.replace("u8", "u7") == absent and "no conversation" in absent


async def test_a_prefix_that_would_take_in_a_neighbour_is_refused(store):
    with pytest.raises(InvalidInput, match="separator"):
        server(store, "u7")
