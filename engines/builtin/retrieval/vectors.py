"""A vector for each passage, kept as derived state in chunks, and the nearest ones to a prompt.

Three kinds of value make it up. The *model* says what made the vectors. A *chunk* has those of one
block of the log, which is its source. The *mark* says how far the chunks reach without a gap. Its
source is all of that, so while its epoch stays the same, chunks have only been added to.
"""

import asyncio
import logging
import time
from base64 import b64decode, b64encode
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from engines.builtin.retrieval.cutting import cut
from engines.builtin.retrieval.embedding import Embedder
from engines.builtin.retrieval.worth import Nearness, Place
from engines.context import recall, shorten
from transcript import (
    Conflict,
    Entry,
    Json,
    Lease,
    NotFound,
    SessionTarget,
    StaleTarget,
    State,
    Store,
    seq_of,
)
from transcript.messages import said, valid_text

log = logging.getLogger("engines")

OWNER = "engine:retrieval"
CONSUMER = f"{OWNER}/vectors"

_MODEL, _MARK, _CHUNKS = "vectors/model", "vectors/mark", "vectors/chunk/"
_FORMAT = 2  # of the chunks; those of another are made again
_BLOCK = 64  # entries
_BATCH = 128  # texts for one call of the model
_MOST, _MOST_OF_RESULT = 32, 8  # passages of one message, from its two ends
_LONGEST = 2_000  # characters of a prompt
_PROBE = "Whichever model embeds this sentence, no other model embeds it alike."
_ALIKE = 0.99  # the cosine of two runs of one model
_RUN = 480  # seconds of one run, which is within the host's deadline; the next commit starts more
_PATIENCE, _REST = 5, 60  # seconds that a prompt waits for its vector, and then does without
_KEPT_BYTES = 128 * 2**20
_KEPT_PROMPTS = 256


class _Chunk(NamedTuple):
    places: NDArray[np.int64]  # for each row, the `seq` and the number of the passage
    rows: NDArray[np.int8]
    lengths: NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class _Held:
    epoch: str
    through: int
    chunks: dict[str, _Chunk]
    size: int


class Vectors:
    def __init__(self, embed: Embedder) -> None:
        self._embed = embed
        self._probe: NDArray[np.int8] | None = None
        self._prompts: OrderedDict[str, NDArray[np.int8]] = OrderedDict()
        self._held: OrderedDict[str, _Held] = OrderedDict()
        self._size = 0
        self._resting_until = 0.0

    async def catch_up(self, store: Store, key: str) -> None:
        """As a consumer of its own, so that an outage of the model costs the engine only this."""

        async def job(lease: Lease) -> None:
            with suppress(StaleTarget):  # a rewrite came meanwhile, which makes this due again
                await self._extend(store, lease.state, _RUN)

        if (await store.consumers.run(key, CONSUMER, job, eager=True)).error:
            log.warning("%s failed in %r; `transcript jobs` has the error", CONSUMER, key)

    async def nearest(
        self, store: Store, prompt: str, spans: Mapping[str, range], limit: int
    ) -> Nearness:
        """By how much the nearest passages beat the average cosine. Nothing if the model fails."""
        states = {key: store.consumers.state(SessionTarget(key), OWNER) for key in spans}
        models = await asyncio.gather(*(state.get(_MODEL) for state in states.values()))
        if not any(models) or time.monotonic() < self._resting_until:
            return {}
        try:
            async with asyncio.timeout(_PATIENCE):
                asked = await self._asked(prompt)
                if models[0] and not self._made(models[0]):
                    models[0] = await self._start_over(store, next(iter(spans)))
        except Exception as error:
            if isinstance(error, TimeoutError):
                self._resting_until = time.monotonic() + _REST
            log.warning("Recall goes by words alone: embed met %s", type(error).__name__)
            return {}
        chunks = {
            key: await self._chunks(state, model["id"])
            for (key, state), model in zip(states.items(), models, strict=True)
            if model and self._made(model)
        }
        return await asyncio.to_thread(_nearest, asked, chunks, spans, limit)

    async def _asked(self, prompt: str) -> NDArray[np.int8]:
        """Every model call of a turn has the same prompt."""
        await self._identify()
        text = valid_text(shorten(prompt, _LONGEST))
        known = self._prompts.pop(text, None)
        self._prompts[text] = found = (await self._rows([text]))[0] if known is None else known
        if len(self._prompts) > _KEPT_PROMPTS:
            self._prompts.popitem(last=False)
        return found

    async def _identify(self) -> NDArray[np.int8]:
        if self._probe is None:
            self._probe = (await self._embed([_PROBE]))[0]
        return self._probe

    async def _rows(self, texts: list[str]) -> NDArray[np.int8]:
        rows, size = await self._embed(texts), len(await self._identify())
        if rows.shape[1] != size:
            raise ValueError(f"embed answered with {size} numbers, and then with {rows.shape[1]}")
        return rows

    def _made(self, model: Json) -> bool:
        """A function's name says little of the model behind it, so a fixed text is compared too."""
        ours, theirs = self._probe, _unpacked(model["probe"])
        if (model["name"], model.get("format")) != (self._embed.name, _FORMAT):
            return False
        if ours is None or len(ours) != len(theirs):
            return False
        first, second = pair = np.array([ours, theirs], np.float32)
        return np.array_equal(ours, theirs) or bool(first @ second > _ALIKE * _lengths(pair).prod())

    async def _start_over(self, store: Store, key: str) -> Any:
        """After a change of model no work is due until a commit, so do one chunk of it now."""
        state = store.consumers.state((await store.window(key, last=0)).target, OWNER)
        if not store.read_only:
            with suppress(Conflict, NotFound):
                await self._extend(store, state, 0)
        return await state.get(_MODEL)

    async def _extend(self, store: Store, state: State, seconds: float) -> None:
        """Fill the gaps, oldest first, saving each chunk, until none is left or time is up."""
        deadline, head = time.monotonic() + seconds, seq_of(state.read.head) or 0
        probe, model, mark = await self._identify(), await state.get(_MODEL), await state.get(_MARK)
        if not model or not self._made(model):
            model = {"id": uuid4().hex, "name": self._embed.name, "probe": _packed(probe)}
            state.put(_MODEL, model | {"format": _FORMAT}, redact=False)
        if not mark or mark["model"] != model["id"]:
            mark = {"model": model["id"], "epoch": uuid4().hex, "through": 0}
        while mark["through"] < head:
            start = mark["through"] // _BLOCK * _BLOCK
            chunk, end = await state.get(_name(start)), min(head, start + _BLOCK)
            if not chunk or chunk["model"] != model["id"]:
                chunk = {"model": model["id"], "through": start, "places": [], "rows": ""}
            if grown := chunk["through"] < end:
                await self._grow(store, state.read.session_key, chunk, end)
                state.put(_name(start), chunk, source=(start + 1, chunk["through"]), redact=False)
            mark["through"] = chunk["through"]
            state.put(_MARK, mark, source=(1, mark["through"]), redact=False)
            if grown:
                await state.save()
                if time.monotonic() >= deadline:
                    return
        await state.save()

    async def _grow(self, store: Store, key: str, chunk: Json, end: int) -> None:
        cursor = await recall.cursor_before(store, key, chunk["through"] + 1)
        page = await store.read(key, cursor, kinds="all", limit=end - chunk["through"])
        if not page.entries:
            raise StaleTarget(key, "it was deleted")
        texts = await asyncio.to_thread(_texts, page.entries)
        rows, asked = [_unpacked(chunk["rows"])], list(texts.values())
        for start in range(0, len(asked), _BATCH):
            rows.append((await self._rows(asked[start : start + _BATCH])).ravel())
        chunk["places"] += map(list, texts)
        chunk["rows"] = _packed(np.concatenate(rows))
        chunk["through"] = page.entries[-1].seq

    async def _chunks(self, state: State, model: str) -> list[_Chunk]:
        """A conversation's vectors, reading only those that are new since last time."""
        key, mark = state.read.session_key, await state.get(_MARK)
        held = self._held.get(key)
        if held and mark and (held.epoch, model) == (mark["epoch"], mark["model"]):
            starts = range(held.through // _BLOCK * _BLOCK, mark["through"], _BLOCK)
            names = map(_name, starts if held.through < mark["through"] else ())
            chunks, stored = held.chunks, {name: await state.get(name) for name in names}
        else:
            chunks, stored = {}, {each.name: each.value for each in await state.items(_CHUNKS)}
        if stored:
            chunks = chunks | await asyncio.to_thread(_decoded, stored, model)
        if old := self._held.pop(key, None):
            self._size -= old.size
        if mark and mark["model"] == model:
            size = sum([1_000 + chunk.rows.nbytes for chunk in chunks.values()], 1_000)
            self._held[key] = _Held(mark["epoch"], mark["through"], chunks, size)
            self._size += size
            while self._size > _KEPT_BYTES and len(self._held) > 1:
                self._size -= self._held.popitem(last=False)[1].size
        return list(chunks.values())


def _name(start: int) -> str:
    return f"{_CHUNKS}{start + 1:010d}"


def _packed(rows: NDArray[np.int8]) -> str:
    return b64encode(rows.tobytes()).decode()


def _unpacked(text: str) -> NDArray[np.int8]:
    return np.frombuffer(b64decode(text), np.int8)


def _lengths(rows: NDArray[Any]) -> NDArray[np.float32]:
    lengths: NDArray[np.float32] = np.asarray(
        np.linalg.norm(rows.astype(np.float32), axis=-1), np.float32
    )
    return np.maximum(lengths, 1)


def _texts(entries: list[Entry]) -> dict[tuple[int, int], str]:
    texts: dict[tuple[int, int], str] = {}
    for entry in entries:
        if entry.role not in (None, "system") and not entry.retracted:
            passages = list(enumerate(cut(said(entry.message))))
            half = (_MOST_OF_RESULT if entry.role == "tool" else _MOST) // 2
            del passages[half:-half]
            texts |= {(entry.seq, number): text.strip() for number, text in passages}
    return {place: text for place, text in texts.items() if text}


def _decoded(stored: Mapping[str, Any], model: str) -> dict[str, _Chunk]:
    chunks = {}
    for name, value in stored.items():
        if value and value["model"] == model and value["places"]:
            rows = _unpacked(value["rows"]).reshape(len(value["places"]), -1)
            chunks[name] = _Chunk(np.array(value["places"]), rows, _lengths(rows))
    return chunks


def _nearest(
    asked: NDArray[np.int8],
    chunks: Mapping[str, list[_Chunk]],
    spans: Mapping[str, range],
    limit: int,
) -> Nearness:
    direction = asked.astype(np.float32) / _lengths(asked)
    best: list[tuple[float, str, list[int]]] = []
    total, count = 0.0, 0
    for key, some in chunks.items():
        if some:
            places = np.concatenate([chunk.places for chunk in some])
            cosines = np.concatenate([chunk.rows @ direction / chunk.lengths for chunk in some])
            total, count = total + float(cosines.sum()), count + len(cosines)
            seqs = places[:, 0]
            inside = np.flatnonzero((seqs >= spans[key].start) & (seqs < spans[key].stop))
            near = inside[np.argsort(cosines[inside], kind="stable")[-limit:]]
            best += zip(cosines[near].tolist(), repeat(key), places[near].tolist())
    average = total / max(count, 1) + 1e-4  # so that rounding alone does not put one above it
    found: dict[Place, dict[int, float]] = {}
    for cosine, key, (seq, number) in best:
        if cosine > average:
            found.setdefault((key, seq), {})[number] = cosine - average
    return found
