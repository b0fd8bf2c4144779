"""What callers, operators and models type: none of it may crash, and reading writes nothing."""

from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
from hypothesis import strategies as st
from mcp.server.mcpserver.exceptions import ToolError

from engines import Host
from tests.exchange.test_export import fill
from tests.faults.fuzz.mangling import fuzz, mangled, near, texts, values
from tests.faults.fuzz.uses import command
from tests.support import recall
from tests.support.messages import tool_turn, user
from tests.support.stores import dump
from transcript import Conflict, InvalidInput, NotFound, RewriteRefused, SessionTarget, Store
from transcript_admin.mcp import server
from transcript_admin.web.app import PAGES

TIMES = near("2026-03-14", "2026-03-14T09:30:00+02:00")
NUMBERS = st.sampled_from("0123") | near("1", "2")
KEYS = st.just("chat") | near("chat", "chat/fork", "only a draft")
QUERIES = near('"question 0"', "src/app.py v1.2.3", "数据库 café", "getUserName OR NOT a*")


@pytest.fixture
def filled(run, store):
    """The ids of a conversation that holds some of everything, and that must not change."""
    run(fill(store))
    before = run(dump(store))
    yield [entry.id for entry in run(store.read("chat", kinds="all")).entries]
    assert run(dump(store)) == before


@contextmanager
def answered(tally):
    """A `StoreError` is typed too, but means that the value got as far as the database."""
    try:
        yield
    except (InvalidInput, NotFound, Conflict, RewriteRefused):
        tally["refused"] += 1
    else:
        tally["answered"] += 1


@fuzz(short=60, long=400, data=st.data(), backwards=st.booleans())
def test_a_damaged_cursor_reads_on_or_is_refused(run, store, filled, tally, data, backwards):
    page = run(store.read("chat", limit=2, newest_first=backwards))
    cursor = data.draw(near(page.cursor, run(store.conversations(limit=1)).cursor) | values)
    with answered(tally):
        following = run(store.read("chat", cursor, newest_first=backwards))
        assert {entry.id for entry in following.entries} <= set(filled)
    with answered(tally):
        run(store.conversations(cursor=cursor))


@fuzz(short=36, long=240, key=KEYS | values, data=st.data())
def test_a_damaged_id_or_key_names_something_or_is_refused(run, store, filled, tally, key, data):
    name = data.draw(near(*filled, "t0") | values)
    for call in (
        lambda: store.entry(key, name),
        lambda: store.revisions(key, name),
        lambda: store.turn(key, name),
        lambda: store.window(key, before_key=name),
        lambda: store.window(key, last=name),
        lambda: store.read(key, store.cursor_at(key, name)),
        lambda: store.conversations(prefix=name),
        lambda: store.calls.request(key, name),
        lambda: store.search.entries([(key, name)]),
        lambda: store.delete(SessionTarget(key, name, name), dry_run=True),
        lambda: store.erase(text=name, conversation=key, dry_run=True),
    ):
        with answered(tally):
            run(call())


@fuzz(short=36, long=240, text=QUERIES, query=QUERIES, match=st.sampled_from(["all", "any"]))
def test_any_text_is_a_query_and_both_backends_answer_it_alike(
    run, both, tally, text, query, match
):
    tally["queries"] += 1
    key = f"chat-{tally['queries']}"

    async def answers(store):
        await store.commit_turn(key, [user(f"{text} sky"), user(query)], advancement_key="k")
        unindexed = await store.search(query, conversation=key, match=match)
        await store.index([key])
        assert await store.search(query, conversation=key, match=match) == unindexed
        own = await store.search(f"{text} sky", conversation=key)
        assert 1 in [hit.entry.seq for hit in own]
        return [(hit.entry.seq, hit.score, hit.snippet, hit.matches) for hit in unindexed]

    assert run(answers(both[0])) == run(answers(both[1]))


@pytest.fixture
def both(run, sqlite_path, postgres_url):
    stores = [run(Store.open(each).__aenter__()) for each in (sqlite_path, postgres_url)]
    yield stores
    for each in stores:
        run(each.close())


@fuzz(short=72, long=480, path=st.sampled_from(list(PAGES)), key=KEYS, data=st.data())
def test_any_query_string_gets_a_page_or_a_refusal(run, web, filled, tally, path, key, data):
    optional = {
        **dict.fromkeys(("from", "to", "call", "i", "n", "draft", "revision"), NUMBERS),
        **dict.fromkeys(("at", "before", "after"), near(*filled) | NUMBERS),
        **dict.fromkeys(("since", "until", "date"), TIMES),
        **dict.fromkeys(("prefix", "quoted", "cursor", "role", "token"), near("chat", "user")),
        "node": near("s1-2"),
        "q": QUERIES,
    }
    names = data.draw(st.lists(st.sampled_from(list(optional)), max_size=4, unique=True))
    given = {"key": key} | {name: data.draw(optional[name]) for name in names}
    status = run(web.get(f"{path}?{urlencode(given, errors='surrogatepass')}")).status_code
    assert status < 500
    tally[f"with status {status}"] += 1


AGES, SIZES = near("12h", "90d", "99999y"), near("500MB", "1.5GB", "999999999999TB")
COMMANDS = [
    ("prune", "--dry-run", "--older-than", AGES),
    ("prune", "--dry-run", "--max-size", SIZES, "--prefix", KEYS),
    ("search", "--since", TIMES, "--until", TIMES, "question"),
    ("search", "--conversation", KEYS, "--limit", NUMBERS, "--", QUERIES),
    ("list", "--prefix", KEYS, "--limit", NUMBERS),
    ("list", "--cursor", texts),
    ("show", "--limit", NUMBERS, "--", KEYS),
    ("show", "chat", "--cursor", texts),
    ("history", "chat", "--", near("1", "2-abc")),
    ("calls", "chat", "--", NUMBERS),
    ("context", "chat", "--budget", NUMBERS),
    ("stats", "--prefix", KEYS),
    ("delete", "--dry-run", "--", KEYS),
    ("export", "--", KEYS),
]


def _typed(word):
    """As a shell can pass it: no NUL, and a surrogate only in place of a byte."""
    if isinstance(word, str):
        return st.just(word)
    return word.map(
        lambda text: (
            text.replace("\0", "").encode(errors="surrogatepass").decode(errors="surrogateescape")
        )
    )


@fuzz(short=24, long=160, words=st.one_of(st.tuples(*map(_typed, each)) for each in COMMANDS))
def test_any_value_on_the_command_line_gets_an_answer_or_a_message(location, filled, tally, words):
    done = command("--db", location, *words)
    assert done.exit_code == 0 or "Error: " in done.stderr
    assert done.exit_code in (0, 2, 3, 4) or "No conversation" in done.stderr
    tally["refused" if done.exit_code else "answered"] += 1


def _calls(*valid):
    return st.one_of(st.tuples(st.just(name), mangled(st.just(given))) for name, given in valid)


@fuzz(
    short=48,
    long=320,
    call=_calls(
        ("list_conversations", {"cursor": None, "limit": 2}),
        ("read", {"key": "chat", "cursor": None, "limit": 2, "newest_first": False}),
        ("search", {"query": "question", "key": "chat", "limit": 2}),
        ("expand", {"key": "chat", "id": "s1-9", "cursor": [2, 3]}),
    ),
)
def test_any_arguments_of_an_mcp_tool_get_an_answer_or_a_reason(run, store, filled, tally, call):
    try:
        run(server(store).call_tool(*call))
    except ToolError as error:
        assert type(error) is ToolError, error.__cause__  # a crash is of a subclass
        tally["refused"] += 1
    else:
        tally["answered"] += 1


@fuzz(
    short=15,
    long=100,
    call=_calls(
        ("history_search", {"query": "question"}),
        ("history_describe", {"id": "s1-4"}),
        ("history_expand", {"id": "s1-4", "cursor": "2:3"}),
        ("history_result", {"turn": "k", "call_id": "call_0", "cursor": "3"}),
    ),
)
def test_any_arguments_of_a_recall_tool_are_answered_in_words(run, store, tally, call):
    async def use():
        await store.commit_turn("chat", tool_turn(0), advancement_key="k")
        async with Host(store, "lossless", strict=True) as host:
            return await recall.ask(host, call[0], **call[1])

    answer = run(use())
    assert answer.startswith(("Error: ", "History, ", "No "))
    tally["refused" if answer.startswith("Error") else "answered"] += 1
