"""Each rule of each strict provider can refuse, through the real SDK."""

import ast
from importlib.util import find_spec
from pathlib import Path

import anthropic
import openai
import pytest

from tests.support.providers import Say
from tests.support.providers_base import sign
from tests.support.providers_media import pdf, png, showing
from tests.support.providers_strict import (
    CHAT,
    CLAUDE,
    DEEPSEEK,
    FAMILIES,
    RESPONSES,
    TEMPLATE,
    StrictProviders,
)

OPUS, SONNET = CLAUDE.models
MARK = {"type": "ephemeral"}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def reply(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def text(words="Go.", **more):
    return {"type": "text", "text": words, **more}


def used(call_id):
    use = {"type": "tool_use", "id": call_id, "name": "look", "input": {}}
    return [reply(use), user({"type": "tool_result", "tool_use_id": call_id, "content": "Seen."})]


def called(call_id="a", arguments="{}"):
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Seen."}
    return [{"role": "assistant", "tool_calls": [call]}, result]


def items(call_id="a"):
    call = {"type": "function_call", "call_id": call_id, "name": "f", "arguments": "{}"}
    return [call, {"type": "function_call_output", "call_id": call_id, "output": "Seen."}]


ASK = {"role": "user", "content": "Go."}
SAID = {"role": "assistant", "content": "Done."}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": sign("Hm.")}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
SUMMARY = {"type": "compaction", "content": "So far.", "signature": sign("So far.")}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": sign("")}
NESTED = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
FLAT = {"type": "function", **NESTED["function"]}
DOT = png(1, 1)

# By the name of the rule: the messages that break it, a function that makes them, or them and more.
BROKEN = {
    "within_the_window": [ASK | {"content": "word " * 200_000}],
    "only_user_and_assistant": [ASK | {"role": "system"}, ASK],
    "known_blocks_and_fields": [ASK, reply(THOUGHT | {"cache_control": MARK}, text()), ASK],
    "no_empty_text": [user(text(" "))],
    "thinking_is_not_last": [ASK, reply(THOUGHT), ASK],
    "thinking_is_unaltered": [ASK, reply(THOUGHT | {"thinking": "Ah."}, text()), ASK],
    "call_ids_are_unique": [ASK, *used("a"), *used("a")],
    "call_ids_are_plain": [ASK, *used("a|b")],
    "calls_have_results": [ASK, used("a")[0], ASK],
    "results_have_calls": [used("a")[1]],
    "tools_are_claudes": ([ASK], {"tools": [NESTED]}),
    "server_calls_have_results": [ASK, reply(SEARCH), ASK],
    "server_results_have_calls": [ASK, reply(FOUND, text()), ASK],
    "no_prefill": [ASK, SAID],
    "one_signed_compaction": [reply(SUMMARY), ASK, reply(SUMMARY), ASK],
    "signed_compaction_is_first": [ASK, reply(SUMMARY), ASK],
    "signed_compaction_is_unaltered": [reply(SUMMARY | {"content": "Less."}), ASK],
    "thinking_keeps_its_prefix": [ASK, reply(THOUGHT, text()), ASK],
    "four_cache_marks": (
        [user(*[text(cache_control=MARK)] * 2, text())],
        {
            "system": [text(cache_control=MARK)],
            "tools": [{"name": "f", "input_schema": {"type": "object"}, "cache_control": MARK}],
            "cache_control": MARK,
        },
    ),
    "longer_cache_marks_first": [
        user(text(cache_control=MARK), text(cache_control=MARK | {"ttl": "1h"}))
    ],
    "a_hundred_images_and_pages": [showing("anthropic", "See.", pdf(2), *[DOT] * 99)],
    "image_sides": [showing("anthropic", "See.", png(2_001, 1), *[DOT] * 20)],
    "image_bytes": lambda: [showing("anthropic", "See.", png(3_000, 2_700, noise=0))],
    "within_32_megabytes": lambda: [
        showing("anthropic", "See.", *[png(2_500, 2_500, noise=0)] * 4)
    ],
    "known_roles_and_parts": [user({"type": "image", "source": {}})],
    "known_fields": [ASK, SAID | {"reasoning_content": "Hm."}, ASK],
    "call_ids_of_40_characters": [ASK, *called("a" * 41)],
    "calls_and_results_pair": [ASK, called()[0], ASK],
    "tools_are_nested": ([ASK], {"tools": [FLAT]}),
    "known_items": [user(text())],
    "items_keep_their_reasoning": [ASK, items()[0] | {"id": "fc_after_rs_1"}, items()[1]],
    "reasoning_keeps_its_item": [ASK, REASONING, ASK],
    "reasoning_is_unaltered": [ASK, REASONING | {"encrypted_content": sign("Other.")}, *items()],
    "reasoning_is_encrypted": [ASK, REASONING | {"encrypted_content": None}, *items()],
    "calls_have_outputs": [ASK, items()[0], ASK],
    "outputs_have_calls": [ASK, items()[1]],
    "call_ids_of_64_characters": [ASK, *items("a" * 65)],
    "fifty_images": [showing("openai-responses", "See.", *[DOT] * 51)],
    "tools_are_flat": ([ASK], {"tools": [NESTED]}),
    "calls_keep_their_reasoning": ([ASK, *called(), SAID, ASK], {"tools": [NESTED]}),
    "text_only": [showing("openai-chat", "See.", DOT)],
    "one_system_message_first": [*[ASK | {"role": "system"}] * 2, ASK],
    "no_user_after_tool": [ASK, *called(), ASK],
    "roles_alternate": [ASK, ASK],
    "arguments_are_json": [ASK, *called(arguments='{"path": "a')],
}
ACCEPTED = [
    (CLAUDE, [ASK, reply(SEARCH)]),
    (CLAUDE, [ASK, reply(SEARCH), reply(FOUND, text()), ASK]),
    (CLAUDE, [ASK, reply(SEARCH, *used("a")[0]["content"]), used("a")[1]]),
    (CLAUDE, [reply(SUMMARY), ASK]),
    (CLAUDE, [ASK, reply({"type": "compaction", "content": "So far."}, text()), ASK]),
    (CLAUDE, [user(*[text(cache_control=MARK)] * 4)]),
    (CLAUDE, [showing("anthropic", "See.", png(8_000, 1), *[DOT] * 19)]),
    (CLAUDE, [showing("anthropic", "See.", *[DOT] * 100)]),
    (CHAT, [ASK, ASK, *called("a" * 40), ASK | {"role": "system"}, ASK]),
    (RESPONSES, [ASK, REASONING, *items(), showing("openai-responses", "See.", *[DOT] * 50)]),
    (DEEPSEEK, [ASK, *called(), SAID, ASK]),
    (TEMPLATE, [ASK | {"role": "system"}, ASK, *called(), *called(), SAID, ASK]),
]


@pytest.fixture
async def providers():
    async with StrictProviders(limit=200_000) as serving:
        yield serving


def send(providers, family, messages, **more):
    place = "input" if family is RESPONSES else "messages"
    return providers.ask(family.models[0], **{place: messages}, **more)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
async def test_each_rule_can_refuse(providers, family):
    for rule in family.rules:
        if repr(rule) == "whole_characters":  # no SDK can encode such a request
            continue
        case = BROKEN[repr(rule)]
        messages, more = case if isinstance(case, tuple) else (case, {})
        with pytest.raises((anthropic.APIStatusError, openai.APIStatusError)) as refusal:
            await send(providers, family, messages() if callable(case) else messages, **more)
        assert (providers.requests[-1].rule, refusal.value.status_code) == (rule, rule.status)


async def test_half_a_character_is_refused(providers):
    for family in FAMILIES:
        path = {"anthropic": "messages", "openai-responses": "responses"}.get(family.dialect)
        body = {"model": family.models[0], "messages": [ASK | {"content": "\ud83d"}]}
        status, _ = providers._answer(f"/v1/{path or 'chat/completions'}", body, 100)
        assert (status, repr(providers.requests[-1].rule)) == (400, "whole_characters")


async def test_what_comes_close_to_a_rule_is_accepted(providers):
    for family, messages in ACCEPTED:
        await send(providers, family, messages)


def test_each_rule_has_a_source():
    for rule in (rule for family in FAMILIES for rule in family.rules):
        if not rule.source.startswith("https://"):
            package, _, path = rule.source.partition("/")
            assert (Path(find_spec(package).origin).parent / path).is_file()


def test_the_providers_share_no_code_with_the_product():
    for path in (Path(__file__).parents[1] / "support").glob("providers*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or each.name for each in node.names]
                assert not any(name.startswith(("engines", "transcript")) for name in names)


async def converse(providers, messages, **more):
    """The messages with Claude's reply, and another request."""
    providers.script.append(Say("Done.", thinking=f"Thought {len(messages)}."))
    response = await providers.ask(OPUS, messages=messages, **more)
    return [*messages, reply(*(block.to_dict() for block in response.content)), ASK]


def forgetting(messages, *places):
    return [reply(*m["content"][1:]) if n in places else m for n, m in enumerate(messages)]


async def test_thinking_is_bound_to_the_system_prompt_the_tools_and_all_earlier_messages(providers):
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in "fg"]
    head, messages = {"system": "Be brief.", "tools": tools}, [ASK]
    for stream in False, True, False:
        messages = await converse(providers, messages, stream=stream, **head)

    async def accepted(messages, model=OPUS, **changed):
        try:
            await providers.ask(model, messages=messages, **head | changed)
        except anthropic.BadRequestError as error:
            assert "bound to a different conversation" in str(error)
            return False
        return True

    edited = [*messages[:2], ASK | {"content": "Stop."}, *messages[3:]]
    assert not await accepted(messages, system="Be thorough.")
    assert not await accepted(messages, tools=tools[:1])
    assert not await accepted(messages[2:])
    assert not await accepted(edited)
    assert not await accepted(forgetting(messages, 3))
    assert await accepted(forgetting(edited, 3, 5))
    assert await accepted(forgetting(messages, 1))
    assert await accepted(edited, model=SONNET)
    assert await accepted(
        [user(text(cache_control=MARK)), *messages[1:]],
        system=[text("Be brief.", cache_control=MARK)],
        tools=tools[::-1],
    )

    later = await converse(providers, forgetting(messages, 5), **head)
    assert await accepted(later)
    assert not await accepted([*messages, *later[-2:]])


async def test_a_prompt_is_cached_up_to_its_marks_and_found_within_twenty_blocks(providers):
    async def usage(*blocks, model=OPUS, **more):
        counts = (await providers.ask(model, messages=[user(*blocks)], **more)).usage
        read, written = counts.cache_read_input_tokens, counts.cache_creation_input_tokens
        assert counts.input_tokens + read + written == providers.requests[-1].tokens
        return read, written

    long, short = text("word" * 1_999), text("Go.")
    marked = long | {"cache_control": MARK}
    assert await usage(long) == (0, 0)
    assert await usage(short, cache_control=MARK) == (0, 0)
    assert await usage(marked, short) == (0, 2_000)
    assert await usage(long, short) == (0, 0)
    assert await usage(long, *[short] * 21, cache_control=MARK) == (0, 2_021)
    assert await usage(long, *[short] * 20, cache_control=MARK) == (2_000, 20)
    assert await usage(marked, model=SONNET) == (0, 2_000)
    assert await usage(marked, system="Hi.") == (0, 2_001)
