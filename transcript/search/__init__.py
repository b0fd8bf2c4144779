"""Finding messages by their words: terms, the index, and ranking."""
