import gc
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from engines.context.preparation import prepare
from transcript import StoredEntry
from transcript.errors import InvalidMessage
from transcript.messages import DIALECTS, MessageCache


def note(text):
    return {"role": "user", "content": [{"type": "text", "text": text}]}


def test_equal_messages_are_one_item_that_no_caller_can_change():
    counted = []
    cache, message = MessageCache(lambda each: counted.append(each) or 7), note("a")
    item = cache.of(message)
    message["content"].clear()
    item.message()["content"].clear()
    assert cache.of(note("a")) is item
    assert (item.tokens, item.tokens, counted) == (7, 7, [note("a")])


def test_a_form_is_derived_once_and_leads_back():
    item = MessageCache(len).of(note("a"))
    [form] = item.derive("key", lambda _: [note("b")])
    assert item.derive("key", None) == [form]
    assert form.roots == item.roots == (item.body,)
    assert item.derive("same", lambda message: [message]) == [item]


def test_a_full_cache_lets_go_of_what_is_unused():
    cache = MessageCache(len, max_bytes=50_000)
    hot, cold = cache.of(note("hot")), cache.of(note("cold"))
    for n in range(100):
        cache.of(note(str(n)))
        assert cache.of(note("hot")) is hot
    assert cache.of(note("cold")) is not cold


def test_what_a_cache_lets_go_is_freed_without_the_cycle_collector():
    """That runs by the count of objects, so a few large ones can wait for it indefinitely."""
    cache = MessageCache(len, max_bytes=2**20)
    gc.disable()
    tracemalloc.start()
    try:
        for n in range(200):
            item = cache.of(note(str(n).ljust(50_000)))
            [form] = item.derive("longer", lambda message: [message | {"name": "n"}])
            for each in (item, form):
                each.derive("same", lambda message: [message])
                prepare([each], cache=cache, dialect=DIALECTS["openai-chat"])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 2**21


def test_a_text_that_many_conversations_have_stays_within_the_bound():
    cache = MessageCache(len, max_bytes=2**20)
    tracemalloc.start()
    try:
        for n in range(200):
            body = json.dumps(note("x" * 50_000))
            facts = "message", "user", "key", 0, 1, False, False, False
            assert cache.copies([StoredEntry(n, 1, 0, *facts, len(body), body)])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 2**20


def test_threads_get_the_same_items():
    cache = MessageCache(len)
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda _: tuple(cache.of(note(str(n))) for n in range(500)), range(4))
    assert len(set(seen)) == 1


@pytest.mark.parametrize("value", ["text", None, {"content": b"bytes"}])
def test_what_is_not_a_json_object_is_refused(value):
    with pytest.raises(InvalidMessage):
        MessageCache(len).of(value)
