"""The families of messages, and how to tell which one a message belongs to."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from transcript.messages.dialects.anthropic import Anthropic
from transcript.messages.dialects.base import ROLES, Dialect
from transcript.messages.dialects.claude_code import ClaudeCode
from transcript.messages.dialects.gemini import Gemini
from transcript.messages.dialects.langchain import LangChain
from transcript.messages.dialects.openai_chat import OpenAIChat
from transcript.messages.dialects.openai_responses import OpenAIResponses
from transcript.messages.dialects.openclaw import OpenClaw
from transcript.messages.dialects.pydantic_ai import PydanticAI
from transcript.messages.dialects.unfamiliar import Unfamiliar
from transcript.messages.mending import valid_text
from transcript.messages.parts import as_text, string
from transcript.messages.traits import PLAIN, Traits
from transcript.models import Message, Role

__all__ = ["DIALECTS", "Dialect", "dialect_for", "dialect_of", "role_of", "text_of"]

_CHAT, _RESPONSES, _ANTHROPIC = OpenAIChat(), OpenAIResponses(), Anthropic()
_OPENCLAW, _PYDANTIC_AI, _UNFAMILIAR = OpenClaw(), PydanticAI(), Unfamiliar()
_LANGCHAIN, _GEMINI, _CLAUDE_CODE = LangChain(), Gemini(), ClaudeCode()

# Where marks overlap the earlier family wins: OpenClaw has Anthropic's thinking blocks, and an
# Anthropic reply is of type "message" like a Responses item.
_WITH_ROLE = (_OPENCLAW, _CHAT, _ANTHROPIC, _RESPONSES, _LANGCHAIN)
_WITHOUT_ROLE = (_RESPONSES, _PYDANTIC_AI, _CLAUDE_CODE, _LANGCHAIN)
_PLAIN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "refusal", "annotations"}

DIALECTS: Mapping[str, Dialect] = MappingProxyType(
    {
        each.name: each
        for each in (_CHAT, _RESPONSES, _ANTHROPIC, _OPENCLAW, _PYDANTIC_AI, _LANGCHAIN, _GEMINI)
    }
)


def dialect_of(message: Message) -> Dialect:
    """The dialect that reads this message. Plain text with a role reads as OpenAI chat."""
    if dialect := _claimant(message):
        return dialect
    if not _is_plain(message):
        return _UNFAMILIAR
    return _OPENCLAW if _is_stamped(message) else _CHAT


def dialect_for(messages: Sequence[Message], default: Dialect = _CHAT) -> Dialect:
    """The dialect in which to continue these messages: that of the newest one that shows it."""
    for message in reversed(messages):
        if dialect := _claimant(message):
            return _ANTHROPIC if dialect is _CLAUDE_CODE else dialect
    if messages and all(_is_plain(message) and _is_stamped(message) for message in messages):
        return _OPENCLAW
    return default


def role_of(message: Message) -> Role:
    """`dialect_of(message).role(message)`, without the search where every family would agree."""
    role = message.get("role")
    if role == "assistant":
        return "assistant"
    if role == "tool":
        return "tool"
    if role == "user":
        content = message.get("content")
        if type(content) is str:
            return "user"
        block = content[0] if content and isinstance(content, list) else None
        if isinstance(block, dict) and block.get("type") != "tool_result":
            return "user"
    elif role == "system":
        return "system"
    return dialect_of(message).role(message)


def text_of(message: Message) -> str:
    """What a message of any family says, tool results included."""
    return dialect_of(message).text(message)


def said(message: Message) -> str:
    """All that a message says and asks for, without its reasoning."""
    dialect = dialect_of(message)
    calls = (
        f"[calls {call.name} with {as_text(call.arguments)}]" for call in dialect.calls(message)
    )
    images = ["[image]"] * len(dialect.images(message))
    return valid_text("\n".join(filter(None, [dialect.text(message), *images, *calls])))


def traits_of(message: Message) -> Traits:
    """`dialect_of(message).traits(message)`, without the search for a message of plain text."""
    content = message.get("content")
    if (content is None or type(content) is str) and message.keys() <= _PLAIN_FIELDS:
        return PLAIN
    return dialect_of(message).traits(message)


def _claimant(message: Message) -> Dialect | None:
    bare = len(message) == 2 and type(message.get("content")) is str
    if bare and message.get("role") in ("user", "assistant"):  # the commonest, which has no mark
        return None
    if "content" not in message and _GEMINI.claims(message):  # its results may have the role "tool"
        return _GEMINI
    for dialect in _WITH_ROLE if "role" in message else _WITHOUT_ROLE:
        if dialect.claims(message):
            return dialect
    return None


def _is_plain(message: Message) -> bool:
    """Blocks that name no type, as Bedrock's do not, are of a family that is not read here."""
    content = message.get("content")
    if type(content) is list and content and type(content[0]) is dict and "type" not in content[0]:
        return False
    return string(message.get("role")) in ROLES and "content" in message


def _is_stamped(message: Message) -> bool:
    """OpenClaw stamps every message, but so may any application: a hint, weaker than a mark."""
    return isinstance(message.get("timestamp"), int)
