"""The HTTP service (the `api` extra): our own verbs, and OpenAI's Conversations and Responses."""

from transcript import needs_extra

with needs_extra("api"):
    from transcript_admin.api.app import application
    from transcript_admin.api.openai.upstream import Upstream
    from transcript_admin.api.server import serve

__all__ = ["Upstream", "application", "serve"]
