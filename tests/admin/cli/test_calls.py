import json
import time

from benchmarks.workload import record_call
from tests.admin.cli.support import (
    lived_in,
)
from tests.support.messages import exchange, user
from tests.support.stores import fill
from transcript import CallOutcome
from transcript.messages import Usage


async def test_calls_show_what_the_model_saw_and_stats_add_up_their_usage(store, call, ask, clock):
    await lived_in(store)
    clock.seconds += 86_400
    await (await store.drafts.resume("chat")).discard()
    for error in (None, ValueError("refused")):
        ending = CallOutcome(usage=Usage(input_tokens=7, output_tokens=3), error=error)
        await record_call(store, "chat", model="big", tokens=5, budget=9, ending=ending)

    assert (await ask("calls chat 1"))["messages"][-1] == user("said")
    assert [each["number"] for each in await ask("calls chat --before 3 --limit 1")] == [2]
    assert "ValueError: refused" in (await call("calls chat")).stdout
    found = await ask("stats")
    assert (found["conversations"], found["turns"], found["entries"]) == (2, 2, 5)
    assert list(found["by_model"][0].values()) == ["big", 2, 1, 10, 14, 6, 0, 0, None, 2, 0]
    assert [(day["name"], day["calls"]) for day in found["by_day"]] == [
        ("2023-11-14", 1),
        ("2023-11-15", 2),
    ]
    other = await ask("stats chat/other")
    compact = [json.dumps(each, separators=(",", ":")) for each in exchange(0)]
    assert (other["sizes"]["entries"], other["by_day"]) == (len("".join(compact)), [])


async def test_a_call_says_what_was_left_out(store, call, ask):
    await fill(store, 2)
    await store.create_successor("chat", summary="So far.")
    await lived_in(store)
    assert "Messages #1 to #4 had been compacted" in (await call("calls chat 1")).stdout
    gaps = (await ask("calls chat 1"))["omissions"]["gaps"]
    assert gaps == [{"first": 1, "last": 4, "reason": "summarised"}]


async def test_stats_sort_a_periods_usage_and_say_what_its_cost_leaves_out(store, call, ask, clock):
    for key, model, tokens in [("old", "gpt-4o", 9), ("a", "ours", 9), ("b", "gpt-4o", 4)]:
        await record_call(store, key, model=model, ending=CallOutcome(usage=Usage(tokens * 10**6)))
        clock.seconds += 86_400

    found = await ask("stats --since 2023-11-15 --sort cost")
    printed = (await call("stats --since 2023-11-15 --until 2023-11-17 --limit 1")).stdout

    assert [(row["name"], row["cost"]) for row in found["by_conversation"]] == [
        ("b", 10),
        ("a", None),
    ]
    for expected in ("unknown", "$10.00+", "1 more: raise --limit", "no known price: ours."):
        assert expected in printed
    clock.seconds = int(time.time()) - 86_400
    await record_call(store, "lately")
    assert (await ask("stats --since yesterday --until today"))["total"]["calls"] == 1
    assert (await call("stats absent --since 2023-11-15")).exit_code == 3
