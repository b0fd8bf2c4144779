"""Which parts of long messages are recalled, and how they name their sources."""

import random

import pytest

from engines import Host
from engines.builtin.retrieval.cutting import cut
from engines.builtin.retrieval.passages import Passages
from engines.testing import ScriptedModel
from tests.support.agents import run, shown
from tests.support.passages import ASKED, FACT, essay, fill, recalled, say, unrecalled
from transcript.limits import END
from transcript.messages import said


@pytest.fixture
async def host(local):
    async with Host(local, "retrieval", strict=True, token_budget=2_000) as opened:
        yield opened


def test_the_passages_of_any_text_join_to_it_and_none_is_long():
    rng = random.Random(0)
    bits = ["word ", "End. ", "\n", "  ", "1. ", "数据库", "。", "x" * 70, '","', "é", "🙂"]
    for _ in range(300):
        text = "".join(rng.choices(bits, [rng.random() ** 4 for _ in bits], k=rng.randrange(400)))
        passages = cut(text)
        assert "".join(passages) == text
        assert max(len("".join(each.split())) for each in passages) < 2_700


@pytest.mark.parametrize(
    ("unit", "end"),
    [
        ("This sentence has a few plain words. ", ". "),
        ("    - an indented item of a list\n", "\n"),
        ("我们下周要把数据库迁移到新的机房。", "。"),
        ('"reservation_id":"ZFA04Y",', ","),
    ],
)
def test_a_passage_ends_with_a_sentence_a_line_or_a_field(unit, end):
    passages = cut(unit * 200)
    assert len(passages) > 3 and all(each.endswith(end) for each in passages)


async def test_the_matching_passages_of_many_long_replies_fit_where_one_reply_would(host, local):
    for n in range(12):
        await say(local, "Go on.", f"{essay(n)}{essay(n + 50)}The ferry leaves from pier {n}.")
    await fill(local)
    text = recalled(await host.assemble("chat", prompt="Where does the ferry leave?"))
    assert [n for n in range(12) if f"The ferry leaves from pier {n}." not in text] == []
    assert "assistant: … " in text


async def test_a_short_instruction_is_recalled_by_the_words_of_its_reply(host, local):
    for n in range(30):
        await say(local, f"Tell me more, part {n}.", f"{essay(n)}A recipe needs care. {essay(-n)}")
        if n == 10:
            await say(local, "Metric only, please.", "I will give each recipe in grams.")
    context = await host.assemble("chat", prompt="Give me a recipe for bread.")
    assert "user: Metric only, please." in recalled(context)


async def test_a_budget_that_is_left_over_goes_to_the_rest_of_the_best_message(host, local):
    reply = f"{essay(1)}{FACT} {essay(2)}"
    await say(local, "Go on.", reply)
    await fill(local)
    assert f"assistant: {reply}" in recalled(await host.assemble("chat", prompt=ASKED))


async def test_a_passage_that_two_messages_have_is_given_once(host, local):
    for n in range(3):
        await say(local, "Read it again.", f"{essay(1)}{FACT} {essay(2)}{essay(n + 3)}")
    await fill(local)
    assert shown(await host.assemble("chat", prompt=ASKED)).count(FACT) == 1


async def test_every_passage_is_quoted_in_its_order_and_nothing_else_was_said(local):
    await say(local, "Go on.", f"{FACT} {essay(1)}{essay(2)}The locker is red.", key="ada/old")
    await say(local, "Which locker?", f"{essay(3)}The top locker. {essay(4)}", key="ada/new")
    text, quotes = await Passages("*/").choose(
        local, "ada/new", ASKED, before=END, shown=[], budget=400
    )
    assert {quote.session_key for quote in quotes} == {"ada/old", "ada/new"}
    assert len(quotes) > len({quote.entry.id for quote in quotes})
    rest = []
    for quote in quotes:
        before, found, text = text.partition(quote.text)
        assert found and quote.text in said(quote.entry.message)
        rest += before.split()
    day = f"[{quotes[0].entry.created_at:%F}"
    assert {*rest, *text.split()} <= {"user:", "assistant:", "…", day, f"{day}]", "in", "ada/old]"}


class TestALongLastReply:
    @pytest.fixture(autouse=True)
    async def history(self, local):
        await fill(local, 100)
        await say(local, "Go on.", f"It begins. {essay(1)}{essay(2)}{FACT} {essay(3)}It ends.")

    async def test_it_is_shown_by_its_ends_and_its_middle_is_recalled(self, host):
        context = await host.assemble("chat", prompt=ASKED)
        reply = unrecalled(context)[-2]
        assert reply.startswith("It begins.") and reply.endswith("It ends.")
        assert FACT not in reply and FACT in recalled(context)

    async def test_it_stays_as_it_was_cut_and_later_replies_are_whole(self, host):
        model = ScriptedModel(essay(4) + essay(5), "Done.")
        await run(host, "first", ASKED, model)
        await run(host, "second", "Thanks.", model)
        first, second = map(unrecalled, model.contexts)
        assert second == [*first, (essay(4) + essay(5)).strip(), "Thanks."]

    async def test_it_is_whole_where_passages_may_take_little(self, local):
        config = {"plugins": {"entries": {"retrieval": {"config": {"recall_tokens": 200}}}}}
        async with Host(local, "retrieval", config=config, token_budget=2_000) as host:
            assert FACT in unrecalled(await host.assemble("chat", prompt=ASKED))[-2]

    async def test_a_secret_that_the_cut_runs_through_is_erased_from_the_record(self, host, local):
        model = ScriptedModel("Done.")
        await run(host, "first", "Hello.", model)
        head = unrecalled(model.contexts[0])[-2].partition("\n[…")[0]
        reply = said((await local.window("chat")).messages[-3])
        await local.erase(text=reply[len(head) - 80 : len(head) + 10], conversation="chat")
        assert "It begins." in await recorded(local, "chat")
        assert head[-80:] not in await recorded(local, "chat")


async def recorded(store, key):
    return str(await store.calls.request(key, 1))


@pytest.mark.parametrize("plugins", [{"engine": "retrieval"}, {"memory": "recall"}])
async def test_deleting_a_conversation_takes_its_passages_from_the_records_of_others(
    local, plugins
):
    await say(local, "Go on.", f"{essay(1)}{FACT} {essay(2)}", key="ada/old")
    entries = {name: {"config": {"prefix": "*/"}} for name in plugins.values()}
    async with Host(local, **plugins, config={"plugins": {"entries": entries}}) as host:
        await run(host, "first", ASKED, ScriptedModel("Done."), conversation="ada/new")
    assert FACT in await recorded(local, "ada/new")
    await local.delete("ada/old")
    left = await recorded(local, "ada/new")
    assert ASKED in left and "4711" not in left and "plain enough" not in left
