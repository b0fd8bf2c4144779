"""Recognising that a provider found a request too large for its model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from engines.context.text import clip

_LONGEST_TEXT = 4_000  # an error that quotes the request still explains itself at one end
_MOST_CAUSES = 16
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
_OTHER_FAULT = _any_of(
    r"rate[ _-]?limit(?!s? (?:docs|documentation))",
    r"too many requests|throttl|(?:tokens|requests) per (?:min|hour|day)|\b[tr]p[md]\b",
    r"too many tokens, please wait|quota|billing|credit balance|payment required",
    r"insufficient[ _](?:credits|funds|balance)|more credits",
    r"refusal|content[ _](?:policy|filter|management policy)",
    r"reasoning is (?:required|mandatory)|requires reasoning",
    r"context window (?:is )?too small",
)
_OVERFLOW = _any_of(
    r"request_too_large|context_overflow|context overflow:",
    r"context[ _]?(?:length|window)[ _]?exceeded",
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
    r"model token limit|token limit exceeded|too many tokens|exceeds the limit of N",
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
    r"prompt has N tokens|request (?:contains|has) N (?:input )?tokens",
    r"(?:input token count|prompt token count of|input length|input|request) "
    r"\(?N(?:\)| tokens| ex)",
)
_LIMIT = _any_of(
    r" > N",
    r"(?:context|prompt|input) (?:length|size|window|limit) (?:is |of |is only )?\(?N tokens",
    r"maximum (?:context|prompt) length (?:is |of |\()N",
    r"tokens allowed \(N\)|limit(?: of|:) N(?![\d,]* \+)",
)
_REQUESTED = _any_of(r"requested:? N")
_ALLOWANCE = _any_of(r"limit:? N")


def overflow_of(error: BaseException) -> Overflow | None:
    """The overflow that an error reports, or None. The outermost telling cause decides."""
    for cause in _causes(error):
        text, status = _text(cause), _status(cause)
        if _PER_MINUTE.search(text):
            requested, allowance = _number(_REQUESTED, text), _number(_ALLOWANCE, text)
            if requested and allowance and requested > allowance:
                return Overflow(requested, recoverable=False)
        if status in (_PAYMENT_REQUIRED, _TOO_MANY_REQUESTS) or _OTHER_FAULT.search(text):
            return None
        if status == _TOO_LARGE or _OVERFLOW.search(text):
            return Overflow(_number(_TOKENS, text), _number(_LIMIT, text))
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
    return "\n".join(clip(str(field), _LONGEST_TEXT) for field in fields if field).lower()


def _status(error: BaseException) -> object:
    holders = (error, getattr(error, "response", None))
    values = (getattr(one, name, None) for one in holders for name in ("status_code", "status"))
    return next((value for value in values if isinstance(value, int)), None)


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    """The first match's number, or the sum if it has two."""
    match = pattern.search(text)
    return sum(int(n.replace(",", "")) for n in match.groups() if n) if match else None
