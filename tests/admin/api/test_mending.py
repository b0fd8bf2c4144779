"""Streams as llama.cpp and Ollama send them. tests/real_server has the servers themselves."""

from transcript_admin.api.openai.mending import Mender, with_ids

MESSAGE = {"type": "message", "id": "msg_1", "role": "assistant", "content": []}


def event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def call(call_id, arguments=""):
    return {"type": "function_call", "call_id": call_id, "name": "atlas", "arguments": arguments}


def mended(*events):
    mend = Mender()
    return [each for given in events for each in mend(given)]


def test_calls_with_no_id_or_index_that_end_together_keep_their_places():
    whole = [call("fc_a", "{}"), call("fc_b", "[]")]
    *events, end = mended(
        event("output_item.added", item=call("fc_a")),
        event("function_call_arguments.delta", item_id="fc_a", delta="{}"),
        event("output_item.added", item=call("fc_b")),
        event("function_call_arguments.delta", item_id="fc_b", delta="[]"),
        *(event("output_item.done", item=each) for each in whole),
        event("completed", response={"output": whole}),
    )

    assert [each["output_index"] for each in events] == [0, 0, 1, 1, 0, 1]
    assert [each["item"] for each in events[-2:]] == end["response"]["output"]
    assert end["response"] == with_ids({"output": whole})
    assert [item["id"] for item in end["response"]["output"]] == ["fc_a", "fc_b"]


def test_text_with_no_part_gains_one_once():
    _, part, *deltas = mended(
        event("output_item.added", item={"type": "reasoning", "id": "rs_1", "content": []}),
        *[event("reasoning_text.delta", item_id="rs_1", delta="So")] * 2,
    )

    assert part["part"] == {"type": "reasoning_text", "text": ""}
    assert [each["content_index"] for each in (part, *deltas)] == [0, 0, 0]


def test_a_message_that_the_end_leaves_out_is_kept_as_it_was_streamed():
    made, place = call("call_1", "{}") | {"id": "fc_1"}, {"output_index": 0, "item_id": "msg_1"}
    *_, done, end = mended(
        event("output_item.added", item=MESSAGE, output_index=0),
        event("content_part.added", part={"type": "output_text", "text": ""}, **place),
        *(event("output_text.delta", delta=delta, **place) for delta in ("Look", "ing.")),
        event("output_item.added", item=made, output_index=0),
        event("output_item.done", item=made, output_index=0),
        event("completed", response={"output": [made]}),
    )

    content = [{"type": "output_text", "text": "Looking."}]
    assert done["item"] == MESSAGE | {"content": content, "status": "completed"}
    assert end["response"]["output"] == [done["item"], made]
