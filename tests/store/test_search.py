import base64
import json
import random
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings, strategies

from tests.support.messages import calls, reply, result, user
from tests.support.searching import say, seqs
from tests.support.stores import dump, fill
from transcript import InvalidInput, Replacement, Store
from transcript.search import ranking, search_index, terms


def marked(hit):
    return [hit.snippet[start:end] for start, end in hit.matches]


KEY = "sk-" + base64.b64encode(random.Random(0).randbytes(60)).decode()
FOUND = [  # a text, a query that finds it and no other, and what is marked
    ("Un CAFÉ à Łódź", "cafe lodz", ["CAFÉ", "Łódź"]),
    ("re\u0301sume\u0301 of the Straße", "résumé STRASSE", ["re\u0301sume\u0301", "Straße"]),
    ("我们的数据库连接失败了", "数据库", ["数据库"]),
    ("数据，据库，一只猫在这里", "猫", ["猫"]),
    ("東京でﾃﾞｰﾀベースを使う", "データ", ["ﾃﾞｰﾀ"]),
    ("使用Python编写", "python", ["Python"]),
    ("서울에서 만나요", "서울", ["서울"]),
    ("ฉันรักภาษาไทย", "ภาษา", ["ภาษา"]),
    ("हिन्दी भाषा", "हिन्दी", ["हिन्दी"]),
    ("see /home/me/src/app.py:12", "src/app.py", ["src/app.py"]),
    ("src app py, ERR 4021, lib/tools.rs", "tools", ["tools"]),
    ("failed with ERR_4021.", "err_4021", ["ERR_4021"]),
    ("call getUserName()", "user name", ["getUserName"]),
    ("released as v1.2.3", "1.2.3", ["v1.2.3"]),
    ("1.3.2 or 3.1.2, on ruby3.11", "3.11", ["ruby3.11"]),
    ("a MockOrderServiceImpl", "OrderService", ["MockOrderServiceImpl"]),
    ("order service: in TaxRule.java", "Rule.java", ["TaxRule.java"]),
    ("written in JavaScript", "javascript", ["JavaScript"]),
    ("she was painting fences", "painted fence", ["painting", "fences"]),
    ("before\0after", "after", ["after"]),
    ("half\ud83demoji", "emoji half", ["half", "emoji"]),
    ("to be, or not to be", '"not to be"', ["not to be"]),
    ("be not to say 🚀", "🚀", ["🚀"]),
    (f"https://example.com/v1/{KEY}/x", KEY, [KEY]),
    (calls("c", name="run_shell"), "run_shell", ["run_shell"]),
    (calls("c", arguments=json.dumps({"a": ["one\nzebra é"]})), "zebra", ["zebra"]),
    (result("c", "permission denied"), "denied", ["denied"]),
]


async def test_words_are_found_in_any_script_before_and_after_indexing(store):
    await say(store, *(text for text, _, _ in FOUND))
    for _ in range(2):
        for seq, (_, query, shown) in enumerate(FOUND, 1):
            hits = await store.search(query, conversation="chat")
            assert [(hit.entry.seq, marked(hit)) for hit in hits] == [(seq, shown)], query
            json.dumps(hits[0].to_json())
            hits[0].snippet.encode()
        await store.index()


async def test_a_5_mb_result_is_found_by_its_last_word_and_base64_adds_few_terms(store):
    noise = base64.encodebytes(random.Random(1).randbytes(57_000)).decode()
    filler = "".join(f"{'=' * 200} line {n}\n" for n in range(25_000))
    await say(store, result("c", f"{filler}the final aardvark"), noise, noise.replace("\n", ""))
    await store.index()

    [hit] = await store.search('"final aardvark"', conversation="chat")

    assert len(hit.entry.message["content"]) > 5_000_000
    assert hit.snippet.endswith("the final aardvark")
    assert len(hit.snippet) < 250
    conversation = (await dump(store))["transcript_conversations"][0].id
    wrapped, whole = await store.backend.read(search_index.stored, conversation, 2, 3)
    assert len(wrapped.codes) < len(noise) / 12
    assert len(whole.codes) == 1


async def test_any_string_is_a_query(store):
    await say(store, "cats AND dogs, near or not")
    await store.index()
    long = " ".join(f"w{n}" for n in range(3000))
    for match in ("all", "any"):
        for query in ("", " ", '"', '""', "*", "\0", "\ud800", "' & | ! <->", "\u0301", long):
            assert await seqs(store, query, match=match) == []
        for query in ('"cats', "cats AND", "NEAR(cats dogs)", "-cats*", "cats:* & !dogs", "or"):
            assert await seqs(store, query, match=match) == [1]
    assert await seqs(store, f"{long} cats", match="any") == [1]


async def test_messages_without_words_are_indexed_and_removed(store):
    [entry] = await say(store, "?!")
    assert await store.index() == 1
    await store.rewrite_transcript_entries("chat", [Replacement(entry.id, user("words"))])
    assert await store.index() == 1
    assert await store.index.check("chat") == []


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(strategies.text("aB1_./ ,\0\ud800é\u0301数据がｶﾞ한，。\u3000ー\u3099") | strategies.text())
def test_a_text_is_indexed_by_the_terms_that_a_query_of_it_has(text):
    words = [word for _, found in terms.words(text) for word in found]
    asked = [term for word in words for term in (word.term, word.pair, *word.parts) if term]
    indexed = [term for runs in terms.runs(text) for run in runs for term in terms.terms(run)]
    assert sorted(indexed) == sorted(asked)


async def test_a_prompt_ranks_rare_words_first_and_ignores_fillers(store):
    await say(store, "the group met", "a group of the poets", "what is the time", "group photo")
    assert await seqs(store, "What did the poet group do?", match="any") == [2, 4, 1]
    assert await seqs(store, 'time "group met"', match="any") == [1, 3]


async def test_other_texts_are_scored_by_how_rare_each_word_was_in_the_search(store):
    await say(store, "a café", *["more beans"] * 20)
    scores = await store.search.scores("the cafes and beans", conversation="chat")
    both, rare, common, neither = scores.of(
        ["Cafés, beans", "CAFE and rice", "bean and rice", "the"]
    )
    assert both > rare > 10 * common > neither == 0


@pytest.mark.parametrize("prefix", ["user-7", ""])
async def test_a_prefix_that_would_take_in_others_is_refused(store, prefix):
    for search in (store.search, store.search.scores):
        with pytest.raises(InvalidInput, match="prefix"):
            await search("beans", prefix=prefix)


async def test_terms_that_share_a_hash_are_told_apart(store):
    seen, rng = {}, random.Random(0)
    while (word := str(rng.getrandbits(60))) == seen.setdefault(ranking._code(word), word):
        pass
    await say(store, word, seen[ranking._code(word)])
    await store.index()
    assert await seqs(store, word) == [1]


async def test_filters_narrow_a_search_that_reaches_back_past_compactions(store, clock):
    await say(store, "apple", reply("apple"))
    await store.create_successor("chat", summary="apple")
    await store.reset("chat")
    clock.seconds += 60
    await say(store, "apple", reply("apple"))
    then = datetime.fromtimestamp(clock.seconds, UTC)

    assert await seqs(store, "apple") == [6, 5, 2, 1]
    assert await seqs(store, "apple", role="user", limit=1) == [5]
    assert await seqs(store, "apple", since=then) == [6, 5]
    assert await seqs(store, "apple", until=then, limit=1) == [2]
    assert await seqs(store, "apple", current=True) == [6, 5]
    assert await seqs(store, "apple", before_seq=5) == [2, 1]


async def test_a_prefix_of_many_conversations_leaves_the_others_out(store):
    for key in ("u1", "u2/x", *(f"u1/{n}" for n in range(40))):
        await say(store, "apple", key=key)
    await store.index()
    hits = await store.search("apple", prefix="u1/", limit=100)
    assert sorted(hit.session_key for hit in hits) == sorted(f"u1/{n}" for n in range(40))
    assert await store.search("apple", conversation="unwritten") == []


async def test_bad_arguments_are_refused(store):
    for options in (
        {},
        {"conversation": "chat", "everywhere": True},
        {"prefix": ""},
        {"everywhere": "no"},
        {"everywhere": True, "before_seq": 3},
        {"everywhere": True, "limit": 0},
        {"everywhere": True, "role": "robot"},
        {"everywhere": True, "match": "some"},
        {"everywhere": True, "since": datetime(2020, 1, 1)},
    ):
        with pytest.raises(InvalidInput):
            await store.search("x", **options)
    with pytest.raises(InvalidInput):
        await store.search(None, everywhere=True)
    with pytest.raises(InvalidInput):
        await store.index("chat")


async def test_a_reader_searches_a_backlog_and_a_writer_indexes_it(store, location):
    entries = await fill(store, 3, make=lambda n: [user(f"item {n} {m}") for m in range(400)])

    async with Store.open(location, read_only=True) as reader:
        assert await seqs(reader, '"2 399"') == [1200]
        await store.rewrite_transcript_entries("chat", [Replacement(entries[0].id, user("pear"))])
        assert await seqs(reader, "pear") == await seqs(reader, "pears") == [1]
    assert (await store.consumers.get("chat", "index")).position == 0

    assert await seqs(store, "pear") == [1]
    assert (await store.consumers.get("chat", "index")).lag == 0


async def test_the_spans_in_any_text_begin_where_the_words_meet_or_at_the_rarest(store):
    apart = "fails " * 300 + "." * 300 + " App"
    together = "app " + "." * 300 + " app failed"

    assert (await store.search.spans(apart, "app fail"))[:2] == [(2101, 2104), (0, 5)]
    assert await store.search.spans(together, "app fail") == [(309, 315), (0, 3), (305, 308)]
    assert await store.search.spans(together, "app works") == []
