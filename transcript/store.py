"""`Store`, the one object that callers need."""

import asyncio
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Collection,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

from transcript import branches, telemetry, validation
from transcript.calls.records import Calls
from transcript.consumers.due import Work
from transcript.consumers.runs import Consumers
from transcript.db import keys, upkeep
from transcript.db.backend import Backend
from transcript.db.location import Location, backend_for
from transcript.db.migrate import ensure_schema
from transcript.drafts.drafts import Drafts
from transcript.errors import InvalidInput
from transcript.log import (
    append,
    conversations,
    cursors,
    forks,
    hiding,
    lineage,
    retractions,
    rewrites,
    sessions,
    time_lookup,
    turns,
)
from transcript.log.commit import COMMIT, new_turn, receipt, size_of
from transcript.log.entries import Kinds, to_entries, unpack
from transcript.log.packs import Ahead
from transcript.log.scopes import Scope, scope_of
from transcript.maintenance import (
    backup,
    deletion,
    rekeying,
    retention,
    scanning,
    verify,
)
from transcript.maintenance.erasure import Erasure
from transcript.maintenance.relatives import Follow, gather
from transcript.maintenance.retention import prune
from transcript.maintenance.stats import Stats, measure
from transcript.messages import MessageCache, TokenCounter, codec, count_tokens
from transcript.messages.redactor import Redact
from transcript.models import (
    Branch,
    CommitResult,
    Conversation,
    DeleteResult,
    Entry,
    EraseResult,
    Json,
    Listing,
    Message,
    Page,
    Pruned,
    PruneResult,
    RekeyResult,
    Replacement,
    Revision,
    RewriteResult,
    Secret,
    Selection,
    Session,
    SessionTarget,
    Turn,
    Verification,
)
from transcript.notices import Notices
from transcript.redaction.gate import Gate
from transcript.search.indexer import Index
from transcript.search.searching import Search
from transcript.subagents import Subagents
from transcript.tokens import Tokens
from transcript.validation import Place
from transcript.windows.window import Window, Windows

T = TypeVar("T")


class Store:
    """Conversations in SQLite or PostgreSQL. It belongs to one process and one event loop.

    Each method takes its conversation as a session key or a `SessionTarget`. `location` never
    holds a password, and `database` is "sqlite" or "postgresql".
    """

    def __init__(self, backend: Backend, token_counter: TokenCounter, gate: Gate) -> None:
        self.backend, self.gate = backend, gate
        self.token_counter = token_counter
        self.location: str = backend.location
        self.database: str = backend.name
        self.read_only: bool = backend.read_only
        self.cache = MessageCache(token_counter)
        self._windows = Windows(backend, self.cache)
        self.drafts = Drafts(backend, self._windows, gate)
        self.consumers = Consumers(self)
        self.work = Work(backend)
        self.calls = Calls(backend)
        self.subagents = Subagents(backend)
        self.notices = Notices(backend, gate)
        self.tokens = Tokens(backend)
        self.index = Index(backend)
        self.search = Search(backend, self.index)

    @classmethod
    def open(
        cls,
        location: Location,
        *,
        read_only: bool = False,
        timeout: float = 30,
        pool_size: int = 10,
        token_counter: TokenCounter = count_tokens,
        redact: Redact | None = None,
        encryption_keys: Sequence[bytes] | None = None,
    ) -> "Opening":
        """Open a path or a `postgresql://` URL, creating or migrating its schema if need be.

        Use it in `async with`, or await it and later `close`. `timeout` is how many seconds a
        write waits for a lock before it raises `Busy`, and `pool_size` the most connections that
        are kept to PostgreSQL. `encryption_keys` are of 32 bytes, newest first, and by default are
        the environment's, if it has any. All text goes through `redact` before it is stored.
        """

        async def connect() -> Store:
            patience = validation.seconds(timeout, "timeout")
            most = validation.number(pool_size, "pool_size", 1, 10_000)
            gate = await Gate.of(redact, read_only=read_only)
            backend = backend_for(
                location,
                read_only=read_only,
                timeout=patience,
                pool_size=most,
                keys=keys.given(encryption_keys),
            )
            try:
                await backend.connect()
                await ensure_schema(backend, location)
                await keys.admit(backend)
            except BaseException:
                await backend.close()
                raise
            return cls(backend, token_counter, gate)

        return Opening(connect())

    async def close(self) -> None:
        """Finish the writes under way, then free every connection and thread."""
        await self.backend.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<Store {self.backend.location}>"

    def check_writable(self) -> None:
        """Raise `ReadOnly` or `StoreClosed` now, as a write would."""
        self.backend.check(writing=True)

    def shielded(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Start work that goes on if its caller is cancelled, and that closing waits for."""
        return asyncio.shield(self.backend.spawn(work))

    def redacted(self, message: Message) -> Message:
        """A message as this store would keep it: itself, unless the store has `redact`."""
        return self.gate.message(message)

    # Writing

    async def commit_turn(
        self,
        conversation: Place,
        messages: Iterable[Any],
        *,
        advancement_key: str,
        after_key: str | None = None,
        replaces: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        pinned: Collection[int] = (),
    ) -> CommitResult:
        """Store a turn whole and once. It is on disk when this returns.

        A known key writes nothing and answers `duplicate`, so after any doubt, retry the key.
        `after_key` names the last turn that the writer saw ("" for none), and raises
        `TurnConflict` if another came since. `replaces` retracts that turn and later ones.
        """
        turn = new_turn(
            conversation, messages, advancement_key, after_key, replaces, metadata, pinned
        )
        await self.gate.turn(turn)
        with telemetry.span("commit", turn.session_key) as about:
            size = size_of(turn.records)
            before = await self.backend.step(COMMIT, turn, turn.weight)
            result = receipt(turn, before)
            about.update(outcome=result.status, messages=len(turn.records), bytes=size)
            return result

    async def add_note(
        self, conversation: Place, note: Mapping[str, Any], *, advancement_key: str | None = None
    ) -> Entry:
        """Append the host's own bookkeeping. With a key, a retry returns the first entry."""
        key = validation.optional_key(advancement_key)
        body, size = validation.body(codec.plain(note, "note"), "The note")
        target = validation.target(conversation)
        own = await self.gate.value(codec.decode(body), size)
        return await self.backend.write(append.add_note, target, own, key, size=size)

    async def update_metadata(
        self,
        conversation: Place,
        changes: Mapping[str, Any],
        *,
        replace: bool = False,
        advancement_key: str | None = None,
    ) -> Json:
        """Merge into the conversation's metadata, where None removes a name. Returns the whole.

        With `replace`, no other name stays. With a key, a late retry undoes no later change.
        """
        key = validation.optional_key(advancement_key)
        target, (own, size) = validation.target(conversation), await self._own(changes)
        return await self.backend.write(
            conversations.update_metadata, target, own, key, bool(replace), size=size
        )

    # Reading

    async def read(
        self,
        conversation: Place,
        cursor: str | None = None,
        *,
        limit: int = 1000,
        kinds: Kinds = "messages",
        newest_first: bool = False,
    ) -> Page:
        """A page of the whole conversation, whatever was compacted or reset.

        `kinds` is "messages" (without retracted ones), "all", or one kind of entry.
        """
        what = cursors.reading(
            validation.session_key(conversation), cursor, kinds, newest_first, limit
        )
        ahead = Ahead(unpack)
        packs, has_more = await self.backend.read(cursors.read, what, ahead)
        found = [entry for pack in packs for entry in await ahead.of(pack)]
        last_id = found[-1].id if found else what.last_id
        return Page(found, cursors.cursor_at(what.session_key, last_id, newest_first), has_more)

    async def follow(
        self,
        conversation: Place,
        cursor: str | None = None,
        *,
        kinds: Kinds = "messages",
        limit: int = 1000,
        poll: float = 0.1,
    ) -> AsyncIterator[Page]:
        """Each page from `cursor` on, and then each new one, whichever process commits it."""
        pause = validation.seconds(poll, "poll")
        while True:
            page = await self.read(conversation, cursor, kinds=kinds, limit=limit)
            cursor, caught_up = page.cursor, not page.has_more
            if page.entries:
                yield page
            if caught_up:
                await asyncio.sleep(pause)

    @staticmethod
    def cursor_at(conversation: Place, entry_id: str, *, newest_first: bool = False) -> str:
        """The cursor of a reader that has just read this entry."""
        return cursors.cursor_at(validation.session_key(conversation), entry_id, newest_first)

    async def window(
        self,
        conversation: Place,
        *,
        token_budget: int | None = None,
        last: int | None = None,
        before_key: str | None = None,
        as_of: SessionTarget | None = None,
    ) -> Window:
        """The live session's summary, and as many of its newest messages as the limits allow.

        A call and its results are in or out together. `before_key` gives the window that
        retracting that turn would leave. With `as_of`, a target just read or written, the window
        may be that old, and then usually needs no query.
        """
        key = validation.session_key(conversation)
        if as_of is not None and (as_of := validation.target(as_of)).session_key != key:
            raise InvalidInput(f"as_of is a target of another conversation. Pass one of {key!r}.")
        return await self._windows.window(
            key,
            None if last is None else validation.number(last, "last", 0),
            None if token_budget is None else validation.number(token_budget, "token_budget", 0),
            validation.optional_key(before_key, "before_key"),
            as_of,
        )

    async def entry(self, conversation: Place, id_or_seq: str | int) -> Entry:
        """One entry of any kind, retracted or not. It raises `NotFound` if there is none."""
        row = await self.backend.read(
            cursors.locate, validation.session_key(conversation), id_or_seq
        )
        return to_entries([row])[0]

    async def turn(self, conversation: Place, advancement_key: str) -> Turn | None:
        """The turn committed under a key, with its metadata."""
        session_key = validation.session_key(conversation)
        return await self.backend.read(turns.find, session_key, validation.key(advancement_key))

    async def branches(self, conversation: Place, advancement_key: str) -> list[Branch]:
        """A turn and its alternatives, such as its edits, oldest first. At most one is live."""
        session_key, key = validation.session_key(conversation), validation.key(advancement_key)
        return await self.backend.read(branches.of_turn, session_key, key)

    async def alternatives(
        self, conversation: Place, advancement_keys: Iterable[str]
    ) -> dict[str, list[Branch]]:
        """`branches` for many turns in one read, by key. Turns that have no other are left out."""
        given = validation.listed(advancement_keys, "advancement_keys")
        wanted = [*dict.fromkeys(map(validation.key, given))]
        session_key = validation.session_key(conversation)
        return await self.backend.read(branches.alternatives, session_key, wanted)

    async def sessions(self, conversation: Place) -> list[Session]:
        """The conversation's sessions, oldest first. Exactly one is live."""
        return await self.backend.read(lineage.sessions, validation.session_key(conversation))

    async def session(self, conversation: Place, session_id: str | None = None) -> Session | None:
        """The session with that id, by default the live one, or None if there is none."""
        key = validation.session_key(conversation)
        return await self.backend.read(lineage.session, key, session_id)

    async def conversation(self, conversation: Place) -> Conversation | None:
        """A conversation's totals and metadata, or None if nothing was written to it."""
        return await self.backend.read(conversations.find, validation.session_key(conversation))

    async def conversations(
        self,
        *,
        prefix: str = "",
        cursor: str | None = None,
        limit: int = 100,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Listing:
        """A page of the conversations whose keys begin with `prefix`, last written to first.

        `since` leaves out those last written to before it, and `until` those not begun before it.
        """
        return await self.backend.read(
            conversations.listing,
            validation.prefix(prefix),
            cursor,
            validation.limit(limit),
            validation.optional_moment(since, "since"),
            validation.optional_moment(until, "until"),
        )

    async def forks(self, conversation: Place, *, limit: int = 100) -> list[Conversation]:
        """The copies made from a conversation, newest first."""
        limit = validation.limit(limit)
        return await self.backend.read(
            conversations.forks, validation.session_key(conversation), limit
        )

    async def seq_at(self, conversation: Place, moment: datetime) -> int:
        """The `seq` of the last entry made up to a moment, or 0."""
        key, micros = validation.session_key(conversation), validation.moment(moment, "moment")
        return await self.backend.read(time_lookup.ENTRIES.count, key, micros)

    # Maintenance

    async def rewrite_transcript_entries(
        self,
        conversation: Place,
        replacements: Iterable[Replacement],
        *,
        advancement_key: str | None = None,
    ) -> RewriteResult:
        """Replace messages, all or none. Ids and positions stay, and old revisions are kept.

        With a key, a late retry undoes no later rewrite.
        """
        key = validation.optional_key(advancement_key)
        target, planned = validation.target(conversation), rewrites.changes(replacements)
        planned = await self.gate.records(planned)
        size = sum([change.size for change in planned])
        return await self.backend.write(rewrites.rewrite, target, planned, key, size=size)

    async def revisions(self, conversation: Place, entry_id: str) -> list[Revision]:
        """Every revision of an entry, from the first to the current one."""
        return await self.backend.read(
            rewrites.history, validation.session_key(conversation), entry_id
        )

    async def restore(
        self,
        conversation: Place,
        entry_id: str,
        *,
        revision: int = 1,
        expected_revision: int | None = None,
    ) -> RewriteResult:
        """Rewrite an entry to what it was, by default when first committed."""
        target, wanted = validation.target(conversation), validation.number(revision, "revision", 1)
        if expected_revision is not None:
            validation.number(expected_revision, "expected_revision", 0)
        return await self.backend.write(
            rewrites.restore, target, entry_id, wanted, expected_revision, self.gate.record
        )

    async def pin(self, conversation: Place, entry_id: str, *, pinned: bool = True) -> None:
        """Keep a message in `window.pinned` however much is compacted, or stop doing so."""
        await self.backend.write(
            rewrites.pin, validation.target(conversation), entry_id, bool(pinned)
        )

    async def create_successor(
        self,
        conversation: Place,
        *,
        summary: str,
        first_kept_entry_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Session:
        """Start a session of `summary`, then the entries from the first kept one onward.

        Pass the target of the window that was summarised: it raises `StaleTarget` if any of that
        has changed. Without a first kept entry, the summary covers all that the target had read.
        """
        if not isinstance(summary, str) or not summary.strip():
            raise InvalidInput("The summary is not text, or is blank. For none, use reset().")
        target, (own, size) = validation.target(conversation), await self._own(metadata)
        summary = await self.gate.value(summary, len(summary))
        new = sessions.Compaction(summary, first_kept_entry_id, own)
        return await self.backend.write(
            sessions.create_successor, target, new, size=size + len(summary)
        )

    async def reset(
        self,
        conversation: Place,
        *,
        advancement_key: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Session:
        """Start an empty session, aborting any draft first. A key makes it safe to retry."""
        target, key = validation.target(conversation), validation.optional_key(advancement_key)
        own, size = await self._own(metadata)
        return await self.backend.write(sessions.reset, target, own, key, size=size)

    async def retract(self, conversation: Place, *, from_entry_id: str) -> int:
        """Hide a message and those that follow it, deleting nothing. Returns how many."""
        target = validation.target(conversation)
        return await self.backend.write(retractions.retract, target, from_entry_id)

    async def hide(self, conversation: Place, entry_id: str) -> bool:
        """Retract one message alone, and any summary of it. False means that it was hidden before.

        No switch of branches brings it back.
        """
        return await self.backend.write(hiding.hide, validation.target(conversation), entry_id)

    async def pop(self, conversation: Place) -> Entry | None:
        """Retract the newest message since the last reset, and return it. A retry takes another."""
        return await self.backend.write(retractions.pop, validation.target(conversation))

    async def switch_branch(self, conversation: Place, advancement_key: str) -> bool:
        """Show a hidden turn again, with all that led to it and followed it when it was last live.

        Returns False if it was live already. While a turn runs it raises `DraftBusy`, and a draft
        that waits is aborted into the branch that it was made on.
        """
        target, key = validation.target(conversation), validation.key(advancement_key)
        return await self.backend.write(branches.switch, target, key)

    async def fork(
        self,
        conversation: Place,
        child: str,
        *,
        through_key: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Conversation:
        """Copy a conversation to a new key: all of it, or through the end of one turn."""
        own = await self.gate.metadata(validation.metadata(metadata))
        return await self.backend.write(
            forks.fork,
            validation.target(conversation),
            validation.key(child, "session key"),
            validation.optional_key(through_key, "through_key"),
            own,
            size=len(own or ""),
        )

    async def selection(
        self,
        conversation: Place | None = None,
        *,
        prefix: str | None = None,
        forks: bool = False,
        subagents: bool = False,
    ) -> Selection:
        """The keys of one conversation or of a prefix, oldest first, with those of only a draft.

        Their forks and subagents, at any distance, follow on request and are otherwise named.
        """
        follow = Follow(bool(forks), bool(subagents))
        return await gather(self.backend, _narrow(conversation, prefix), follow)

    async def delete(
        self,
        conversation: Place | None = None,
        *,
        prefix: str | None = None,
        forks: bool = False,
        subagents: bool = False,
        dry_run: bool = False,
        advancement_key: str | None = None,
    ) -> DeleteResult:
        """Remove for good a conversation, or all under a prefix, with drafts and queued input.

        Their forks and subagents, at any distance, go on request and are otherwise named. With
        a key, a late retry spares a conversation that has taken the name since.
        """
        key = validation.optional_key(advancement_key)
        scope, follow = _narrow(conversation, prefix), Follow(bool(forks), bool(subagents))
        target = None if conversation is None else validation.target(conversation)
        result = await deletion.remove_all(self.backend, target, scope, follow, bool(dry_run), key)
        for session_key in result.deleted:
            self._windows.forget(session_key)
        if not dry_run:
            await deletion.purge(self.backend)
        return result

    async def erase(
        self,
        *,
        text: str,
        conversation: Place | None = None,
        prefix: str | None = None,
        everywhere: bool = False,
        dry_run: bool = False,
    ) -> EraseResult:
        """Replace a literal text with a marker, in one scope and its forks, for good.

        Where it is found, derived data is dropped and a running turn loses its lease. An SQLite
        file is then rewritten, while writers wait. If it is interrupted, call it again.
        """
        erasure = Erasure(self.backend, text, bool(dry_run), self._windows.forget)
        return await erasure.run(scope_of(conversation, prefix, everywhere))

    async def scan(self, conversation: Place | None = None, *, prefix: str = "") -> list[Secret]:
        """The likely credentials in one conversation, a prefix or the store. It reads them all.

        It needs the `secrets` extra, and sends nothing anywhere.
        """
        key = None if conversation is None else validation.session_key(conversation)
        return await scanning.scan(self.backend, Scope(key, validation.closed_prefix(prefix)))

    async def prune(
        self,
        *,
        older_than: timedelta | None = None,
        max_bytes: int | None = None,
        prefix: str = "",
        dry_run: bool = False,
    ) -> PruneResult:
        """Delete conversations idle for `older_than`, then the oldest until `max_bytes` remain."""
        result = await prune(self.backend, older_than, max_bytes, prefix, bool(dry_run))
        for each in result.pruned:
            self._windows.forget(each.session_key)
        return result

    async def pruned(self, *, prefix: str = "", limit: int = 100) -> list[Pruned]:
        """The record of what `prune` has taken, newest first."""
        return await self.backend.read(
            retention.record, validation.prefix(prefix), validation.limit(limit)
        )

    # Upkeep

    async def verify(self, conversation: Place | None = None, *, prefix: str = "") -> Verification:
        """Look for damage, by default in the database itself and every conversation."""
        return await verify.verified(self, conversation, prefix)

    async def rebuild(
        self, conversation: Place | None = None, *, prefix: str = "", state: bool = False
    ) -> int:
        """Build the search index again and, with `state`, have every consumer start afresh."""
        return await verify.rebuild(self, conversation, prefix, bool(state))

    async def stats(self, conversation: Place | None = None, *, prefix: str = "") -> Stats:
        """The sizes of one conversation, or of all under a prefix. It reads them all."""
        key = None if conversation is None else validation.session_key(conversation)
        return await self.backend.read(measure, Scope(key, validation.prefix(prefix)))

    async def size(self) -> int:
        """The bytes that the store takes on disk, with its indexes and free space."""
        return await self.backend.read(upkeep.size)

    async def vacuum(self, *, full: bool = False) -> bool:
        """Free the space of what was removed. False means that a reader kept SQLite from it.

        Writers wait on SQLite. With `full`, PostgreSQL rewrites its tables, and everyone waits.
        """
        return await deletion.vacuum(self.backend, full=bool(full))

    async def rekey(self) -> RekeyResult:
        """Put all that is stored under the first key, and retire the others, while writers go on.

        It ends with `vacuum`. If it is interrupted, call it again.
        """
        return await rekeying.rekey(self)

    async def backup(self, destination: Location) -> int:
        """Copy one moment of the store to a new file, while writers go on. Returns its size."""
        return await backup.back_up(self.backend, Path(destination).expanduser())

    async def _own(self, metadata: object) -> tuple[Json, int]:
        """A checked copy, which the caller cannot change while its write waits, and its size."""
        text = await self.gate.metadata(validation.metadata(metadata)) or "{}"
        return codec.decode(text), len(text)


class Opening:
    """A store being opened: await it, or use it in `async with`."""

    def __init__(self, connecting: Coroutine[Any, Any, Store]) -> None:
        self._connecting = connecting

    def __await__(self) -> Generator[Any, None, Store]:
        return self._connecting.__await__()

    async def __aenter__(self) -> Store:
        self._store = await self._connecting
        return self._store

    async def __aexit__(self, *_: object) -> None:
        await self._store.close()


def _narrow(conversation: Place | None, prefix: str | None) -> Scope:
    if (conversation is None) == (prefix is None):
        raise InvalidInput("Name exactly one of a conversation and prefix=.")
    return scope_of(conversation, prefix, False)
