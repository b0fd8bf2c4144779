"""Gemini's `generateContent`: what it refuses, and its reply to a scripted `Say`."""

import base64

from tests.support.providers_base import GITHUB, digest, rule, window

CLI = f"{GITHUB}/google-gemini/gemini-cli/issues"
SIGNATURES = "https://ai.google.dev/gemini-api/docs/thought-signatures"
SKIP = "skip_thought_signature_validator"
_MARK = b"\xfb\xff\xfe"  # no text, and its base64 differs between the two alphabets


def _each(content, kind):
    snake = kind.replace("C", "_c").replace("R", "_r")
    return [
        found for part in content.get("parts", ()) if (found := part.get(kind) or part.get(snake))
    ]


@rule("google/genai/chats.py")
def roles_and_parts(request):
    for content in request.messages:
        if content.get("role") not in ("user", "model"):
            yield "Please use a valid role: user, model."
        if not content.get("parts") or {} in content["parts"] or content.keys() - {"role", "parts"}:
            yield "A content has a role and parts, and no part is empty."


@rule(f"{CLI}/11814")
def a_call_follows_the_user(request):
    for before, content in zip([{}, *request.messages], request.messages, strict=False):
        if _each(content, "functionCall") and before.get("role") != "user":
            yield (
                "Please ensure that function call turn comes immediately after a user turn or "
                "after a function response turn."
            )


@rule(f"{CLI}/16543")
def as_many_results_as_calls(request):
    for before, content in zip([{}, *request.messages], [*request.messages, {}], strict=True):
        calls, results = _each(before, "functionCall"), _each(content, "functionResponse")
        if results and not calls:
            yield "Please ensure that function response turn comes immediately after a function call turn."  # noqa: E501
        elif len(calls) != len(results):
            yield (
                "Please ensure that the number of function response parts is equal to the number "
                "of function call parts of the function call turn."
            )


@rule("google/genai/types.py")
def a_result_names_its_call(request):
    for before, content in zip(request.messages, request.messages[1:], strict=False):
        pairs = zip(_each(before, "functionCall"), _each(content, "functionResponse"), strict=False)
        for call, result in pairs:
            if (call["name"], call.get("id")) != (result.get("name"), result.get("id")):
                yield f"The function response {result} does not match its call."


@rule(SIGNATURES)
def the_first_call_of_each_step_in_this_turn_is_signed(request):
    for content in reversed(request.messages):
        if content["role"] == "user" and not _each(content, "functionResponse"):
            return
        calls = [part for part in content["parts"] if "functionCall" in part]
        if calls and not calls[0].get("thoughtSignature"):
            yield "Function call is missing a thought_signature in functionCall parts."


@rule(f"{GITHUB}/earendil-works/pi/issues/471")
def signatures_are_this_models(request):
    for part in (part for content in request.messages for part in content["parts"]):
        given = part.get("thoughtSignature")
        if given not in (None, SKIP) and base64.urlsafe_b64decode(given) != signature(request):
            yield "Corrupted thought signature."


HISTORY = (
    roles_and_parts,
    a_call_follows_the_user,
    as_many_results_as_calls,
    a_result_names_its_call,
    the_first_call_of_each_step_in_this_turn_is_signed,
)
WINDOW = window(
    "@earendil-works/pi-ai, utils/overflow.js",
    "The input token count ({used}) exceeds the maximum number of tokens allowed ({limit}).",
)
RULES = (*HISTORY, signatures_are_this_models, WINDOW)


def signature(request):
    return _MARK + digest(request.body["model"]).encode()


def reply(say, request, n, model, used, written):
    """The first call is signed, or else the last part. Only Gemini 3 gives its calls ids."""
    signed = {"thoughtSignature": base64.b64encode(signature(request)).decode()}
    thoughts = [{"text": say.thinking, "thought": True}] * bool(say.thinking)
    calls = [{"functionCall": {"name": name, "args": arguments}} for name, arguments in say.calls]
    for i, call in enumerate(calls if model.startswith("gemini-3") else ()):
        call["functionCall"]["id"] = f"call_{n}_{i}"
    half = len(say.text) // 2
    pieces = [{"text": text} for text in (say.text[:half], say.text[half:]) if text]
    if calls:
        calls[0] |= signed
    text = [{"text": say.text} | ({} if calls else signed)] * bool(say.text)
    usage = {"promptTokenCount": used, "candidatesTokenCount": written, "thoughtsTokenCount": 7}
    end = {"finishReason": "MAX_TOKENS" if say.cut_short else "STOP"}

    def response(parts, **more):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **more}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}

    events = [response([part]) for part in thoughts + pieces + calls]
    events.append(response([{"text": ""} | ({} if calls else signed)], **end))
    return response(thoughts + text + calls, **end), events
