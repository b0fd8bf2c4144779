"""What Claude's Messages API refuses, how it signs thinking, and how it caches prompts."""

import re
from itertools import accumulate, groupby

from tests.support import providers_media as media
from tests.support.providers_base import (
    GITHUB,
    blocks_of,
    digest,
    is_altered,
    is_blank,
    rule,
    sign,
    tokens,
    unknown,
    whole_characters,
    window,
)

_DOCS = "https://platform.claude.com/docs/en/build-with-claude"
_CODE = f"{GITHUB}/anthropics/claude-code/issues"
_THINKING = ("thinking", "redacted_thinking")
_FIELDS = {
    "text": "type text citations cache_control",
    "image": "type source transformations cache_control",
    "document": "type source title context citations cache_control",
    "thinking": "type thinking signature",
    "redacted_thinking": "type data",
    "tool_use": "type id name input caller toolset_name cache_control",
    "tool_result": "type tool_use_id content is_error status toolset_name cache_control",
    "server_tool_use": "type id name input caller cache_control",
    "web_search_tool_result": "type tool_use_id content caller cache_control",
    "compaction": "type content encrypted_content signature tool_changes cache_control",
}
_OTHER_KINDS = ("_tool_use", "_tool_result", "search_result", "tool_reference")


def _placed(messages):
    """Each block, with its place and its message's role."""
    return [
        (f"messages.{n}.content.{at}", message.get("role"), block)
        for n, message in enumerate(messages)
        for at, block in enumerate(blocks_of(message.get("content")))
    ]


def _of_kind(request, kind):
    return [
        (where, block) for where, _, block in _placed(request.messages) if block["type"] == kind
    ]


def _inner(block):
    is_list = block.get("type") == "tool_result" and isinstance(block.get("content"), list)
    return block["content"] if is_list else []


def _bare(block):
    """What a block says, whatever its cache marks."""
    bare = {key: each for key, each in block.items() if key != "cache_control" and each is not None}
    return bare | ({"content": list(map(_bare, _inner(block)))} if _inner(block) else {})


def _is_summary(block):
    return block["type"] == "compaction" and block.get("content") is not None


def _read(messages):
    """The API ignores what precedes the newest compaction block."""
    placed = _placed(messages)
    return placed[max((n for n, each in enumerate(placed) if _is_summary(each[2])), default=0) :]


def prompt(request):
    """Each part that the model reads, with its role, in the order in which they are cached."""
    return [
        *(("tool", tool) for tool in request.body.get("tools", ())),
        *(("system", block) for block in blocks_of(request.body.get("system"))),
        *((role, block) for _, role, block in _read(request.messages)),
    ]


# The shape of a history


@rule(f"{GITHUB}/vllm-project/vllm/pull/44505")
def only_user_and_assistant(request):
    """Only some models take a system message among the others."""
    for message in request.messages:
        if message.get("role") not in ("user", "assistant"):
            yield f'messages: Unexpected role "{message.get("role")}".'


@rule("anthropic/types/content_block_param.py")
def known_blocks_and_fields(request):
    for n, message in enumerate(request.messages):
        for key in unknown(message, "role content"):
            yield f"messages.{n}.{key}: Extra inputs are not permitted"
    for where, _, outer in _placed(request.messages):
        for block in outer, *_inner(outer):
            kind = block["type"]
            if kind in _FIELDS:
                for key in unknown(block, _FIELDS[kind]):
                    yield f"{where}.{key}: Extra inputs are not permitted"
            elif not kind.endswith(_OTHER_KINDS):
                yield f"{where}: Input tag '{kind}' does not match any of the expected tags"
            if kind == "tool_use" and not isinstance(block["input"], dict):
                yield f"{where}.tool_use.input: Input should be a valid dictionary"


@rule(f"{_CODE}/59812")
def no_empty_text(request):
    system = blocks_of(request.body.get("system"))
    contents = [message.get("content") for message in request.messages]
    if any(map(is_blank, contents)) or (system and is_blank(system)):
        yield "messages: text content blocks must be non-empty"


@rule(f"{GITHUB}/tailcallhq/forgecode/issues/2107")
def thinking_is_not_last(request):
    for n, message in enumerate(request.messages):
        if any(block["type"] in _THINKING for block in blocks_of(message.get("content"))[-1:]):
            yield f"messages.{n}: The final block in an assistant message cannot be `thinking`."


@rule(f"{_DOCS}/preserved-thinking")
def thinking_is_unaltered(request):
    for where, block in _of_kind(request, "thinking"):
        if not block.get("signature") or is_altered(block["thinking"], block["signature"]):
            yield f"{where}: Invalid `signature` in `thinking` block"


@rule(f"{_CODE}/28515")
def call_ids_are_unique(request):
    used = set()
    for where, block in _of_kind(request, "tool_use"):
        if block["id"] in used:
            yield f"{where}: `tool_use` ids must be unique"
        used.add(block["id"])


@rule(f"{GITHUB}/farion1231/cc-switch/issues/1181")
def call_ids_are_plain(request):
    for where, block in _of_kind(request, "tool_use"):
        if not re.fullmatch("[a-zA-Z0-9_-]+", block["id"]):
            yield f"{where}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"


def _rounds(request):
    """Each message's blocks, with the calls of the one before, and once more after the last."""
    waiting = []
    for n, message in enumerate([*request.messages, {}]):
        blocks = blocks_of(message.get("content"))
        yield f"messages.{n}", waiting, blocks
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]


@rule(f"{_CODE}/8210")
def calls_have_results(request):
    for where, waiting, blocks in _rounds(request):
        if set(waiting) - {block.get("tool_use_id") for block in blocks[: len(waiting)]}:
            yield f"{where}: `tool_use` ids without `tool_result` blocks immediately after"


@rule(f"{_CODE}/18947")
def results_have_calls(request):
    """Results of running calls need a tool of their own, which is not modelled."""
    for where, waiting, blocks in _rounds(request):
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if set(results) - set(waiting) or len(set(results)) < len(results):
            yield f"{where}: unexpected `tool_use_id` found in `tool_result` blocks"


# The provider's own tools and summaries


def open_searches(messages):
    waiting = {}
    for _, _, block in _placed(messages):
        if block["type"] == "server_tool_use":
            waiting[block["id"]] = block["name"]
        elif block["type"].endswith("_tool_result"):
            waiting.pop(block["tool_use_id"], None)
    return waiting


@rule(f"{GITHUB}/gsd-build/gsd-2/pull/2870")
def server_calls_have_results(request):
    """One may stay open until the user says more than the results of tools."""
    waiting = {}
    for where, role, block in _placed(request.messages):
        if block["type"] == "server_tool_use":
            waiting[block["id"]] = block["name"]
        elif block["type"].endswith("_tool_result"):
            waiting.pop(block["tool_use_id"], None)
        elif role == "user" and block["type"] != "tool_result":
            for call_id, name in waiting.items():
                yield (
                    f"{where}: `{name}` tool use with id `{call_id}` was found without a "
                    f"corresponding `{name}_tool_result` block"
                )


@rule(f"{_CODE}/64383")
def server_results_have_calls(request):
    called = set()
    for where, _, block in _placed(request.messages):
        if block["type"].endswith("_tool_use"):
            called.add(block["id"])
        elif block["type"].endswith("_tool_result") and block["tool_use_id"] not in called:
            yield f"{where}: unexpected `tool_use_id` found in `{block['type']}` blocks"


@rule(f"{GITHUB}/router-for-me/CLIProxyAPI/issues/5319")
def no_prefill(request):
    """A reply that paused, for a server tool or a compaction, is sent back as it is."""
    last = request.messages[-1]
    kinds = {block["type"] for block in blocks_of(last.get("content"))}
    if last.get("role") == "assistant" and not kinds & {"server_tool_use", "compaction"}:
        yield (
            "This model does not support assistant message prefill. "
            "The conversation must end with a user message."
        )


@rule("anthropic/types/compaction_block_ambiguous_error.py", code="compaction_block_ambiguous")
def one_signed_compaction(request):
    summaries = [block for _, block in _of_kind(request, "compaction") if _is_summary(block)]
    if len(summaries) > 1 and any(block.get("signature") for block in summaries):
        yield "`messages` holds more than one `compaction` block with content."


@rule("anthropic/types/compaction_block_misplaced_error.py", code="compaction_block_misplaced")
def signed_compaction_is_first(request):
    for where, block in _of_kind(request, "compaction"):
        if block.get("signature") and where != "messages.0.content.0":
            yield f"{where}: The `compaction` block is not the first block of the conversation."


@rule("anthropic/types/compaction_content_mismatch_error.py", code="compaction_content_mismatch")
def signed_compaction_is_unaltered(request):
    for where, block in _of_kind(request, "compaction"):
        if block.get("signature") and block["signature"] != sign(block.get("content")):
            yield f"{where}: The `compaction` block's `content` differs from what was signed."


# Preserved thinking


def _bindings(body, messages):
    """Each thinking block that the model can read, with its prefix and the block before it.

    Thinking is no part of a prefix. The API merges neighbours of one role, so neither are the
    bounds of messages. It drops another model's blocks without an error.
    """
    tools = sorted(digest(_bare(tool)) for tool in body.get("tools", ()))
    prefix, previous = digest(tools, list(map(_bare, blocks_of(body.get("system"))))), ""
    for where, role, block in _read(messages):
        if block["type"] not in _THINKING:
            prefix = digest(prefix, role, _bare(block))
            continue
        signature = block.get("signature") or block.get("data") or ""
        if signature.split(":")[1:2] in ([], [body["model"]]):
            yield where, signature, prefix, previous
            previous = digest(signature)


def signature(request, earlier, thinking):
    """For thinking that follows the `earlier` blocks of the reply to this request."""
    reply = {"role": "assistant", "content": [*earlier, {"type": "thinking"}]}
    *_, (_, _, prefix, previous) = _bindings(request.body, [*request.messages, reply])
    return ":".join([sign(thinking), request.body["model"], prefix, previous])


@rule(f"{_DOCS}/preserved-thinking")
def thinking_keeps_its_prefix(request):
    """The oldest and the newest blocks may go. A gap, or a block put back, voids those after it."""
    for where, signed, prefix, previous in _bindings(request.body, request.messages):
        made_under = signed.split(":")[2:]
        if made_under[:1] != [prefix] or (previous and made_under[1] != previous):
            yield (
                f"{where}: Invalid `signature` in `thinking` block. "
                "The block is bound to a different conversation."
            )


# Prompt caching


def _marks(parts):
    return [
        (at, block["cache_control"])
        for at, (_, outer) in enumerate(parts)
        for block in (*_inner(outer), outer)
        if block.get("cache_control")
    ]


def _all_marks(request, parts):
    """A mark on the request itself goes to its last block."""
    marks, automatic = _marks(parts), request.body.get("cache_control")
    last = len(parts) - 1
    return marks + ([(last, automatic)] if automatic and (last, automatic) not in marks else [])


def _sent_marks(request):
    head = [each for each in prompt(request) if each[0] in ("tool", "system")]
    parts = head + [(role, block) for _, role, block in _placed(request.messages)]
    return [mark for _, mark in _all_marks(request, parts)]


@rule(f"{GITHUB}/tghamm/Anthropic.SDK/issues/50")
def four_cache_marks(request):
    if (count := len(_sent_marks(request))) > 4:
        yield f"A maximum of 4 blocks with cache_control may be provided. Found {count}."


@rule(f"{GITHUB}/headroomlabs-ai/headroom/issues/2939")
def longer_cache_marks_first(request):
    lives = [life for life, _ in groupby(mark.get("ttl", "5m") for mark in _sent_marks(request))]
    if "1h" in lives[1:]:
        yield "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block."


class PromptCache:
    """Entries are written at marks, found up to 20 blocks before one, and never lapse.

    https://docs.anthropic.com/ko/docs/build-with-claude/prompt-caching
    """

    LOOK_BACK, LEAST = 20, 1_024

    def __init__(self):
        self._entries = set()

    def use(self, request):
        """The tokens read and the tokens written."""
        parts = prompt(request)
        sizes = list(accumulate(tokens(block) for _, block in parts))
        bare = ((role, _bare(block)) for role, block in parts)
        _, *keys = accumulate(bare, digest, initial=request.body["model"])
        marks = [at for at, _ in _all_marks(request, parts) if sizes[at] >= self.LEAST]
        near = (at for mark in marks for at in range(max(0, mark - self.LOOK_BACK), mark + 1))
        read = max((sizes[at] for at in near if keys[at] in self._entries), default=0)
        self._entries.update(keys[at] for at in marks)
        return read, max((sizes[at] for at in marks), default=0) - read


# Sizes


@rule(f"{_DOCS}/vision", status=413)
def within_32_megabytes(request):
    if request.size > 32_000_000:
        yield "Request exceeds the maximum size"


@rule(f"{_CODE}/3397")
def a_hundred_images_and_pages(request):
    """Models with a window of over 200,000 tokens take 600."""
    images = len(media.found(request.messages, media.IMAGES))
    pages = sum(map(media.pages, media.found(request.messages, media.DOCUMENTS)))
    if images + pages > 100:
        yield f"Too much media: {pages} document pages + {images} images > 100"


@rule(f"{_DOCS}/vision")
def image_sides(request):
    images = media.found(request.messages, media.IMAGES)
    most, which = (2_000, " for many-image requests") if len(images) > 20 else (8_000, "")
    if any(max(media.sides(image)) > most for image in images):
        yield f"At least one of the image dimensions exceed max allowed size{which}: {most} pixels"


@rule(f"{GITHUB}/can1357/oh-my-pi/pull/10633")
def image_bytes(request):
    for image in media.found(request.messages, media.IMAGES):
        if len(media.encoded(image)) > 10 * 2**20:
            yield "image exceeds 10 MB maximum"


@rule("anthropic/types/tool_param.py")
def tools_are_claudes(request):
    for n, tool in enumerate(request.body.get("tools", ())):
        kind = tool.get("type") or "custom"
        if kind == "custom" and not {"name", "input_schema"} <= tool.keys():
            yield f"tools.{n}.custom.input_schema: Field required"
        elif kind == "function":
            yield f"tools.{n}: Input tag 'function' does not match any of the expected tags"


WINDOW = window(
    f"{GITHUB}/stackblitz/bolt.new/issues/2449",
    "prompt is too long: {used} tokens > {limit} maximum",
)
HISTORY = (
    only_user_and_assistant,
    known_blocks_and_fields,
    no_empty_text,
    thinking_is_not_last,
    thinking_is_unaltered,
    call_ids_are_unique,
    call_ids_are_plain,
    calls_have_results,
    results_have_calls,
)
RULES = (
    within_32_megabytes,
    whole_characters,
    *HISTORY,
    tools_are_claudes,
    server_calls_have_results,
    server_results_have_calls,
    no_prefill,
    one_signed_compaction,
    signed_compaction_is_first,
    signed_compaction_is_unaltered,
    thinking_keeps_its_prefix,
    four_cache_marks,
    longer_cache_marks_first,
    a_hundred_images_and_pages,
    image_sides,
    image_bytes,
    WINDOW,
)
