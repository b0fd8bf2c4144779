"""Named positions in a conversation, by which all derived data is made."""
