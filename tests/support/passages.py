"""Conversations with something to recall, and the two parts of a context."""

from uuid import uuid4

from transcript.messages import text_of

FACT = "The locker code is 4711."
ASKED = "What was the locker code?"


async def say(store, *texts, key="chat"):
    """One turn, in which the user and the assistant alternate."""
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
    return await store.commit_turn(key, messages, advancement_key=uuid4().hex)


async def fill(store, exchanges=60, key="chat"):
    """About 36 tokens for each exchange."""
    texts = []
    for n in range(exchanges):
        texts += [
            f"Please tell me a little more about topic {n} when you have a moment.",
            f"There is not much to add on topic {n} for now.",
        ]
    for start in range(0, len(texts), 40):
        await say(store, *texts[start : start + 40], key=key)


def essay(seed):
    """About 180 tokens, in sentences that no other seed has."""
    return "".join(f"Point {n} of section {seed} is plain enough to skip. " for n in range(13))


OPENING = "Passages recalled from earlier history"


def recalled(context):
    texts = [text_of(message) for message in context.messages]
    return next((OPENING + t.partition(OPENING)[2] for t in texts if "<recalled>" in t), "")


def unrecalled(context):
    """The text of each message, without the passages that are joined to the turn's input."""
    texts = [text_of(message).partition(OPENING)[0].strip() for message in context.messages]
    return [*filter(None, texts)]
