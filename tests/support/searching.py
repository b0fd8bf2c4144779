"""Saying things in a conversation, and finding them again."""

from tests.support.messages import user


async def say(store, *texts, key="chat"):
    """One turn, of the user's texts or of whole messages. Returns its entries."""
    known = await store.conversation(key)
    turn = f"turn-{known.entries if known else 0}"
    messages = [user(text) if isinstance(text, str) else text for text in texts]
    return (await store.commit_turn(key, messages, advancement_key=turn)).entries


async def seqs(store, query, **options):
    return [hit.entry.seq for hit in await store.search(query, conversation="chat", **options)]
