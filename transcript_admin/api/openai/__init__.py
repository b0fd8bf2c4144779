"""OpenAI's Conversations and Responses, over the same log."""
