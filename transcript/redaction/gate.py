"""What all text passes on its way into a store. Without a function, it passes untouched."""

import asyncio
import os
from collections.abc import Callable
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any, TypeVar

from transcript import validation
from transcript.errors import InvalidInput
from transcript.log.commit import NewTurn
from transcript.log.rewrites import Planned
from transcript.messages.codec import decode, encode
from transcript.messages.redactor import Redact, Redactor
from transcript.models import Json, Message, StoredMessage
from transcript.redaction import scanner

T = TypeVar("T")
Record = TypeVar("Record", StoredMessage, Planned)

VARIABLE = "TRANSCRIPT_REDACT"
_INLINE = 16_384  # bytes; more are redacted off the event loop


class Gate:
    def __init__(self, function: Redact | None = None) -> None:
        self.redactor = None if function is None else Redactor(function)
        self.setting: Callable[[str], str] = str
        if function is not None:  # each model call repeats its system prompt and tools
            self.setting = lru_cache(16)(self._setting)

    @classmethod
    async def of(cls, function: Redact | None, *, read_only: bool) -> "Gate":
        """The variable serves processes whose store is opened for them, such as the commands."""
        if function is None and not read_only and (name := os.environ.get(VARIABLE)) is not None:
            try:
                function = resolve_name(name)
            except (ImportError, AttributeError, ValueError) as error:
                raise InvalidInput(
                    f"{VARIABLE} names nothing that can be imported ({error}). "
                    "Write module:function, such as transcript:redact_secrets. A module of your "
                    "own must be installed, or on PYTHONPATH."
                ) from error
        if function is not None and not callable(function):
            raise InvalidInput(
                f"redact is {type(function).__name__}. Pass a function from text to text."
            )
        if function is scanner.redact_secrets:
            await asyncio.to_thread(scanner.load)
        return cls(function)

    async def turn(self, turn: NewTurn) -> None:
        if self.redactor:
            turn.records = await self.records(turn.records)
            turn.metadata = await self.metadata(turn.metadata)

    async def metadata(self, body: str | None) -> str | None:
        if self.redactor is None or body is None:
            return body
        return validation.metadata(await self.value(decode(body), len(body)))

    async def records(self, records: list[Record]) -> list[Record]:
        if self.redactor is None:
            return records
        size = sum([record.size for record in records])
        return await sized(size, lambda: [self.record(each) for each in records])

    async def value(self, value: T, size: int) -> T:
        return await sized(size, self.redactor.value, value) if self.redactor else value

    def record(self, record: Record) -> Record:
        if self.redactor is None:
            return record
        message = decode(record.body)
        if (redacted := self.redactor.message(message)) == message:
            return record
        body, size = validation.body(redacted, "The redacted message")
        return record._replace(body=body, size=size)

    def message(self, message: Message) -> Message:
        return self.redactor.message(message) if self.redactor else message

    def within(self, holder: Json, *names: str) -> Json:
        return self.redactor.within(holder, *names) if self.redactor else holder

    def row(self, row: Json) -> Json:
        """One of any table, from an export. The ids that an import finds its way by stay."""
        if (redactor := self.redactor) is None:
            return row
        changed, kind = dict(row), row.get("kind", "message")
        if row.get("error"):
            changed["error"] = validation.label(redactor.text(row["error"]), 2000)
        if row.get("metadata"):
            own = decode(row["metadata"])
            ids = {name: own[name] for name in ("source_ids", "imported_from") if name in own}
            changed["metadata"] = validation.metadata(redactor.value(own) | ids)
        if row.get("body"):
            value = decode(row["body"])
            if kind in ("message", "note"):
                value = redactor.message(value) if kind == "message" else redactor.value(value)
            else:
                value = redactor.within(value, "summary", "metadata")
            changed["body"], changed["size"] = validation.body(value, "The redacted record")
        return {name: changed[name] for name in row}

    def error(self, error: BaseException) -> str:
        """It is redacted before it is cut short. A failure to do so may be the very error."""
        try:
            return validation.error_text(error, self.redactor.text if self.redactor else str)
        except Exception:
            return type(error).__name__

    def _setting(self, body: str) -> str:
        return encode(self.within(decode(body), "value"))[0]


async def sized(size: int, work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.to_thread(work, *arguments) if size > _INLINE else work(*arguments)
