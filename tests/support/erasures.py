"""Turns that text was erased from, beside turns that only have the marker's words in them."""

from tests.support.messages import reply, user
from tests.support.secrets import SECRET

LEAK, QUOTE = user(f"The key is {SECRET}."), user("Why does the log say [erased]?")

# Each is a conversation and the key of its turn or draft.
ERASED = [("chat", "leak"), ("fork", "leak"), ("was a draft", "leak")]
QUOTING = [("chat", "before"), ("chat", "after"), ("fork", "before"), ("was a draft", "after")]
ERASED_DRAFT, QUOTING_DRAFT = ("draft", "leak"), ("chat", "open")


async def fill(store):
    async def commit(conversation, key, message):
        await store.commit_turn(conversation, [message, reply("Hm.")], advancement_key=key)

    async def leave_draft(conversation, key, message):
        await (await store.drafts.admit(conversation, [message], advancement_key=key)).release()

    await commit("chat", "before", QUOTE)
    await commit("chat", "leak", LEAK)
    await leave_draft(*ERASED_DRAFT, LEAK)
    await leave_draft("was a draft", "leak", LEAK)
    await store.erase(text=SECRET, everywhere=True)
    await store.fork("chat", "fork", through_key="leak")  # it ends before the erasure's entry
    await (await store.drafts.resume("was a draft")).commit([reply("Hm.")])
    await commit("was a draft", "after", QUOTE)
    await commit("chat", "after", QUOTE)
    await leave_draft(*QUOTING_DRAFT, QUOTE)
