"""Reading a provider's error: a request too large for its model, or refused for what it holds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from engines.context.repairs import Kind
from transcript.messages import clip

_LONGEST_TEXT = 4_000  # an error that quotes the request still explains itself at one end
_MOST_CAUSES = 16
_REFUSED = (400, 413, 422)
_TOO_LARGE, _PAYMENT_REQUIRED, _TOO_MANY_REQUESTS = 413, 402, 429


@dataclass(frozen=True, slots=True)
class Overflow:
    """The size of the request and of the window, as far as the provider stated them.

    It is not `recoverable` when the request exceeds the account's allowance for a whole minute.
    """

    tokens: int | None = None
    limit: int | None = None
    recoverable: bool = True


def _any_of(*phrases: str) -> re.Pattern[str]:
    """A pattern for lower-case text, in which N captures a number and … is a bounded gap."""
    pattern = "|".join(phrases).replace("…", ".{0,120}?")
    return re.compile(pattern.replace("N", r"(?<!\d)(\d{1,12}(?:,\d{3}){0,3})(?!\d)"), re.DOTALL)


_PER_MINUTE = _any_of(r"tokens per min", r"\btpm\b")
_OF_THE_ACCOUNT = _any_of(
    r"rate[ _-]?limit(?!s? (?:docs|documentation))",
    r"too many requests|throttl|(?:tokens|requests) per (?:min|hour|day)|\b[tr]p[md]\b",
    r"too many tokens, please wait|quota|billing|credit balance|payment required",
    r"insufficient[ _](?:credits|funds|balance)|more credits",
    r"api[ _]key",
)
_NOT_SIZE = _any_of(
    r"refusal|content[ _](?:policy|filter|management policy)",
    r"reasoning is (?:required|mandatory)|requires reasoning",
    r"context window (?:is )?too small",
)
_OVERFLOW = _any_of(
    r"request_too_large|context_overflow|context overflow:|contextoverflowerror",
    r"context[ _]?(?:length|window)[ _]?exceeded",
    r"error \(413\)|payload size exceeds|input tokens exceed|too many input tokens",
    r"maximum input length of N|max_tokens must be at least 1, got -|context length of only N",
    r"range of input length should be|\+ `max_new_tokens` must be <= N",
    r"\b413\b…too large|\b413 (?:status code )?\(no body\)",
    r"(?:invalid_argument|input exceeds)…maximum number of tokens",
    r"prompt (?:is )?too long|maximum prompt length is N|prompt exceeds max(?:imum)? length",
    r"but the configured context size is N|reduce the length of the messages",
    r"input is too long for (?:the|this|requested) model|input token count…exceeds the maximum",
    r"(?:input length|max_tokens)…exceed…context|input length N tokens exceeds the model limit",
    r"(?:longer|greater) than the (?:model.{1,2}s )?context length",
    r"exceeds the maximum allowed input length|maximum context length",
    r"exceeds (?:the|model) context window|exceeds the model.{1,2}s maximum context",
    r"exceed context limit|context window exceeds limit|exceeds the available context size",
    r"context size has been exceeded",
    r"context window…ran out of (?:room|space)|ran out of (?:room|space)…context window",
    r"model token limit|token limit exceeded|too many tokens",
    r"(?:prompt|input|context|token count)…exceeds the limit of N",
    r"tokens in request more than max tokens allowed|total tokens…exceed…(?:max|limit)",
    r"request exceeds the maximum size|request size exceeds…context window",
    r"上下文(?:过长|超出|长度超)|超出最大上下文|请压缩上下文",
    r"\b(?:(?:prompt|request|context) (?:size|length)|context window)\b[^.\n]{0,60}?"
    r"(?:exceed|too (?:large|long|big)|over the limit)",
    r"\b(?:prompt|request|context) (?:is |was )?too (?:large|long|big)",
)
_TOKENS = _any_of(
    r"N \+ N > ",
    r"too long: N|requested (?:about |a total of )?N tokens|\(requested: N\)|resulted in N tokens",
    r"input token count: N|prompt has N tokens|request (?:contains|has) N (?:input )?tokens",
    r"(?:input token count|prompt token count of|input length|input|request) "
    r"\(?N(?:\)| tokens| ex)",
)
_LIMIT = _any_of(
    r" > N",
    r"(?:context|prompt|input) (?:length|size|window|limit) (?:is |of |is only )?\(?N tokens",
    r"maximum (?:context|prompt) length (?:is |of |\()N",
    r"context length of only N|should be \[1, N|must be <= N|max input tokens: N",
    r"tokens allowed \(N\)|limit(?: of|:) N(?![\d,]* \+)",
)
_OTHER_UNIT = _any_of(r"N ?(?:bytes|[km]i?b|pixels|px|characters|chars)\b")
_REQUESTED = _any_of(r"requested:? N")
_ALLOWANCE = _any_of(r"limit:? N")

# A chat template's own error comes as a 500 from llama.cpp. Some gateways give only text.
_TEMPLATE = _any_of(r"template|jinja|raise_exception|roles must alternate|system message must")
# A server that validates with pydantic ends by quoting the request, which may speak of anything.
_QUOTED = re.compile(r"""(\bmsg\\*['"]:.{0,400}?['"]input)\\*['"]:.*""", re.DOTALL)
_STATUS = re.compile(r"(?:^|\n|error \(|(?:error|status)[ _]code:? )(400|413|422)\b")
_REMEDIES: dict[Kind, re.Pattern[str]] = {
    "no-reasoning": _any_of(r"signature|thinking|reasoning|encrypted.content|not persisted"),
    "no-media": _any_of(
        r"image|media\b|\bpdf|document(?!ation)|audio|\bvision|multimodal",
        r"payload|request_too_large|\b413\b",
    ),
    "no-own-blocks": _any_of(r"cache_control|server_tool_use|compaction_block|citation"),
}


@dataclass(frozen=True, slots=True)
class Refusal:
    """`wording` is the error less what varies between requests, and `remedy` what it points to."""

    wording: str
    remedy: Kind | None


def refusal_of(error: BaseException) -> Refusal | None:
    """What an error says, if the provider may have refused the request for what it holds."""
    for cause in _causes(error):
        text, status = _text(cause), _status(cause)
        if _OF_THE_ACCOUNT.search(text):
            return None
        stated = _STATUS.search(text) if status is None else None
        if stated or status in _REFUSED or (status == 500 and _TEMPLATE.search(text)):
            said = f"{text} {status}"
            remedy = next((kind for kind, words in _REMEDIES.items() if words.search(said)), None)
            return Refusal(re.sub(r"[\w-]*\d[\w-]*", "", text), remedy)
    return None


def overflow_of(error: BaseException) -> Overflow | None:
    """The overflow that an error reports, or None. The outermost telling cause decides."""
    for cause in _causes(error):
        text, status = _text(cause), _status(cause)
        if _PER_MINUTE.search(text):
            requested, allowance = _number(_REQUESTED, text), _number(_ALLOWANCE, text)
            if requested and allowance and requested > allowance:
                return Overflow(requested, recoverable=False)
        if status in (_PAYMENT_REQUIRED, _TOO_MANY_REQUESTS) or _OF_THE_ACCOUNT.search(text):
            return None
        if _NOT_SIZE.search(text):
            return None
        if status == _TOO_LARGE or _OVERFLOW.search(text):
            return Overflow(_number(_TOKENS, text), _number(_LIMIT, _OTHER_UNIT.sub("", text)))
    return None


def silent_overflow(
    *, stop_reason: str | None, input_tokens: int, output_tokens: int, context_window: int
) -> bool:
    """Whether a reply that came without an error shows that its prompt did not fit.

    `input_tokens` includes those read from the provider's cache and written to it.
    """
    if stop_reason in ("stop", "end_turn", "completed"):
        return input_tokens > context_window
    if stop_reason in ("length", "max_tokens", "max_output_tokens"):
        return output_tokens == 0 and input_tokens * 100 >= context_window * 99
    return stop_reason == "model_context_window_exceeded" and output_tokens == 0


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then what it was raised from. One that merely came before it is no cause."""
    found = [error]
    for cause in found:
        yield cause
        inner = cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
        found += filter(None, (*inner, cause.__cause__))
        del found[_MOST_CAUSES:]


def _text(error: BaseException) -> str:
    code, body = getattr(error, "code", None), getattr(error, "body", None)
    fields = (type(error).__name__, error, code, body)
    texts = (clip(str(field), _LONGEST_TEXT) for field in fields if field)
    return "\n".join(_QUOTED.sub(r"\1", text) for text in texts).lower()


def _status(error: BaseException) -> object:
    holders = (error, getattr(error, "response", None))
    values = [getattr(one, name, None) for one in holders for name in ("status_code", "status")]
    values.append(getattr(error, "code", None))  # Google's SDK
    if isinstance(holders[1], dict):  # botocore
        values.append(holders[1].get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((value for value in values if isinstance(value, int)), None)


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    """The first match's number, or the sum if it has two."""
    match = pattern.search(text)
    return sum(int(n.replace(",", "")) for n in match.groups() if n) if match else None
