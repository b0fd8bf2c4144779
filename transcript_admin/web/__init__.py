"""The web inspector: read-only pages over a store. It needs the `web` extra."""

from transcript import needs_extra

with needs_extra("web"):
    from transcript_admin.web.app import inspector
    from transcript_admin.web.server import serve

__all__ = ["inspector", "serve"]
