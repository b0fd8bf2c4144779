"""What the pages of one conversation share."""

from transcript import Conversation, Store
from transcript_admin.reports.entries import require

PAGE = 80  # entries or messages


async def described(store: Store, key: str) -> Conversation | None:
    """None for a conversation whose first turn is still a draft."""
    conversation = await store.conversation(key)
    if conversation and (conversation.entries or conversation.metadata):
        return conversation
    return None if conversation else await require(store, key)
