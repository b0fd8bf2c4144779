"""An entry as a reader sees it."""

import json
from collections.abc import Iterator

from transcript.messages import dialect_of
from transcript.messages.parts import as_text
from transcript.models import Entry


def passages(entry: Entry) -> Iterator[tuple[str, str]]:
    """Labelled pieces of text. What was simply said has no label."""
    message = entry.message
    if entry.kind == "compaction":
        yield f"summary, keeping from #{message['first_kept_seq']}", message["summary"]
    elif entry.kind != "message":
        yield "details", json.dumps(message, ensure_ascii=False)
    else:
        dialect = dialect_of(message)
        if thinking := dialect.thinking(message):
            yield "thinking", thinking
        results = dialect.results(message)
        for result in results:
            yield "error" if result.is_error else "result", result.text
        if not results and (text := dialect.text(message)):
            yield "", text
        for image in dialect.images(message):
            yield "image", image.media_type
        for call in dialect.calls(message):
            yield f"call {call.name}", as_text(call.arguments)
