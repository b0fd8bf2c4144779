"""What a reply means for its turn, and replies that cannot be taken as they are."""

from itertools import dropwhile, takewhile

from transcript import InvalidMessage, Message
from transcript.messages import Extra, Reply, dialect_of, links_of, pair, role_of


def ends_turn(step: list[Message]) -> bool:
    """A step may bring calls together with their results, and still end the turn."""
    *before, last = step
    unanswered = before and pair([*map(links_of, before)]).unanswered
    return not unanswered and dialect_of(last).is_final(last)


def answer_of(messages: list[Message]) -> str | None:
    """The text of the last reply, if it is final. A reply may span several messages."""
    newest_first = dropwhile(lambda each: role_of(each) != "assistant", reversed(messages))
    reply = [*takewhile(_is_of_one_reply, newest_first)][::-1]
    if not reply or not ends_turn(reply):
        return None
    return "\n".join(dialect_of(m).spoken(m) for m in reply if dialect_of(m).is_final(m))


def checked(reply: Reply) -> list[Message]:
    """The messages to store. A call in a reply that stopped short must never be handed out.

    A message that says so itself is seen to when it is read. For the others, that is lost with the
    response around them, so their calls are answered in the same step.
    """
    messages = reply.messages
    if unread := next(filter(_is_unreadable, messages), None):
        raise InvalidMessage(
            f"The reply has a shape that no dialect reads, with the fields {sorted(unread)[:8]}. "
            "Turn it into a message of OpenAI's or Anthropic's shape in the model function. "
            "For a stream, return the whole reply, as from the SDK's `get_final_completion()`."
        )
    if reply.broken is None:
        return messages
    if reply.broken == "error" and dialect_of(messages[-1]).is_final(messages[-1]):
        raise InvalidMessage(
            f"The reply failed part-way ({reply.stop_reason}). Call the model again."
        )
    read = [(dialect_of(message), message) for message in messages]
    calls = [(dialect, m, call) for dialect, m in read for call in dialect.calls(m)]
    if calls and reply.broken == "refusal":
        raise InvalidMessage(
            f"The provider stopped the reply in a tool call ({reply.stop_reason}), so nothing was "
            "run or stored. Retry the turn with another model, or discard it."
        )
    return messages + [d.cut_off_result(call) for d, m, call in calls if not d.traits(m).broken]


def failure_of(reply: Reply) -> Exception | None:
    """Some hosts, such as pi, report a provider's error as a reply."""
    if reply.stop_reason != "error":
        return None
    return RuntimeError(reply.messages[-1].get("errorMessage") or "The reply is an error.")


def _is_of_one_reply(message: Message) -> bool:
    """A call that was cut off gets no stored result, and what follows it is a new reply."""
    dialect = dialect_of(message)
    cut_off = dialect.calls(message) and dialect.traits(message).broken
    return dialect.role(message) == "assistant" and not cut_off


def _is_unreadable(message: Message) -> bool:
    dialect = dialect_of(message)
    if dialect.name == "unfamiliar":
        if "type" in message and "role" not in message:  # a new kind of item, which stays as it is
            return False
        nested = any(value and isinstance(value, list | dict) for value in message.values())
        return nested or role_of(message) != "assistant"
    blocks = [part.value for part in dialect.parts(message) if isinstance(part, Extra)]
    untyped = [b for b in blocks if isinstance(b, dict) and not b.keys() & {"type", "part_kind"}]
    return (
        bool(untyped) and isinstance(message.get("content"), list) and not dialect.claims(message)
    )
