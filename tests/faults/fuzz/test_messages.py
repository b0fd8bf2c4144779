import json

from hypothesis import strategies as st

from engines.context.overflow import overflow_of
from tests.faults.fuzz.mangling import fuzz, mangled, near, values
from tests.faults.fuzz.uses import ENGINES, command, go_on, read_every_way
from tests.messages.test_dialects import EXCHANGES, SHAPES, read_everything
from tests.support.stores import stored
from transcript import InvalidMessage
from transcript.messages import DIALECTS, dialect_of, read_reply
from transcript.search.terms import searchable

shapes = st.sampled_from(SHAPES)
exchanges = st.builds(
    lambda exchange, more: exchange + more,
    st.sampled_from(list(EXCHANGES.values())),
    st.lists(shapes, max_size=2),
)
turns = mangled(exchanges).map(lambda turn: [each for each in turn if isinstance(each, dict)])

USAGE = {"input_tokens": 5, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 1}}
RESPONSES = [
    *(
        {"model": "m", "usage": USAGE, "choices": [{"message": each, "finish_reason": "stop"}]}
        for each in EXCHANGES["openai-chat"][1::2]
    ),
    {"object": "response", "usage": USAGE, "output": EXCHANGES["openai-responses"][1:3]},
    *(exchange[-1] | {"model": "m", "usage": USAGE} for exchange in EXCHANGES.values()),
]
ERRORS = (
    "This model's maximum context length is 8,192 tokens. However, you requested 9000 tokens.",
    "prompt is too long: 210000 tokens > 200000 maximum",
    "input length and max_tokens exceed context limit: 190000 + 20000 > 200000",
    "Request too large on tokens per min (TPM): Limit 30000, Requested 45000.",
)


@fuzz(short=240, long=1_600, message=mangled(shapes))
def test_every_dialect_answers_every_question_about_a_mangled_message(tally, message):
    before = json.dumps(message)
    read_everything(message)
    assert isinstance(searchable(message), str)
    dialect_of(message).shorten(message, lambda text: text[:1])
    for dialect in DIALECTS.values():
        for reasoning in (True, False):
            for sent in dialect.sendable(message, reasoning=reasoning):
                json.dumps(sent, ensure_ascii=False, allow_nan=False).encode()
                dialect.is_dangling(sent)
    assert json.dumps(message) == before
    tally["messages"] += 1


@fuzz(
    short=9,
    long=60,
    turn=turns.filter(bool),
    engine=st.sampled_from(ENGINES),
    dialect=st.sampled_from([None, *DIALECTS]),
)
def test_a_mangled_turn_comes_back_exactly_and_blocks_nothing(
    run, store, web, location, tally, turn, engine, dialect
):
    tally["turns"] += 1
    key = f"chat-{tally['turns']}"

    async def use():
        await store.commit_turn(key, turn, advancement_key="first")
        assert json.dumps(await stored(store, key)) == json.dumps(turn)
        await read_every_way(store, web, key)
        await go_on(store, key, engine, dialect)
        assert (await web.get("/call", params={"key": key, "call": 1})).status_code == 200

    run(use())
    assert command("show", key, "--db", location).exit_code == 0


@fuzz(short=120, long=800, response=mangled(st.sampled_from(RESPONSES)) | values)
def test_a_mangled_reply_is_read_or_refused_and_its_usage_fits_a_column(tally, response):
    try:
        reply = read_reply(response)
    except InvalidMessage:
        tally["refused"] += 1
        return
    tally["read"] += 1
    assert reply.messages
    for count in reply.usage.to_json().values() if reply.usage else ():
        assert type(count) is int and 0 <= count < 2**63


@fuzz(short=120, long=800, text=near(*ERRORS), code=values, body=values, status=values)
def test_any_error_of_a_provider_is_an_overflow_or_is_not(tally, text, code, body, status):
    error = RuntimeError(text)
    error.code, error.body, error.status_code = code, body, status
    error.__cause__ = ExceptionGroup("several", [error])
    found = overflow_of(error)
    tally["overflows" if found else "others"] += 1
    for count in (found.tokens, found.limit) if found else ():
        assert count is None or count >= 0
