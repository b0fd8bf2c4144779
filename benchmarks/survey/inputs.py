"""What the stores hold. Each input is made at two sizes, one 100 times the other."""

import asyncio
import base64
import random
import struct
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.workload import Message, Turn, corpus, make_turns, record_call
from engines import Host
from engines.testing import tool_call
from transcript import Store
from transcript.exchange import import_paths

KEY = "chat/"  # the conversation that operations are aimed at, and a prefix of it alone
NEEDLE = "zanzibar"  # in the last turn of that conversation, and nowhere else
PREFIX = "user-7/"  # a hundredth of the many conversations
ENGINES = ("legacy", "lossless", "retrieval")
FACTOR = 100

_RECENT = 100  # ordinary turns, with which a history ends: they fill a window
_SHORT_TURN = 20  # messages


@dataclass(frozen=True)
class Input:
    name: str
    size: int  # of the small one
    unit: str
    turns: Callable[[int], list[Turn]]  # of a size; they go last in the conversation
    past: Callable[[Store, int], Awaitable[None]] | None = None  # what precedes those
    history: bool = False  # whether only what is old grows, so that most answers stay the same
    bulky: bool = False  # whether one turn holds it all
    query: str = "return value"  # common words


async def fill(store: Store, made: Input, size: int) -> None:
    if made.past:
        await made.past(store, size)
    for number, turn in enumerate(made.turns(size)):
        await store.commit_turn(KEY, turn, advancement_key=f"turn-{number}")
    closing = [_said("user", f"Is {NEEDLE} far?"), _said("assistant", "It is.")]
    await store.commit_turn(KEY, closing, advancement_key="closing")
    await store.index()
    window = await store.window(KEY, token_budget=100_000)
    await record_call(store, KEY, last=len(window.stored), system_prompt="Be brief.")


def _said(role: str, content: object) -> Message:
    return {"role": role, "content": content}


def _chatter(rng: random.Random, count: int) -> Turn:
    prose = corpus()[0]
    starts = (rng.randrange(len(prose) - 40) for _ in range(count))
    return [_said(("user", "assistant")[n % 2], prose[at : at + 40]) for n, at in enumerate(starts)]


async def _long_past(store: Store, entries: int) -> None:
    """Short messages, with a call record and a compaction for each thousand. Engines saw it."""
    rng = random.Random(0)
    for stretch in range(entries // 1000):
        await asyncio.gather(
            *(
                store.commit_turn(KEY, _chatter(rng, _SHORT_TURN), advancement_key=f"{stretch}.{n}")
                for n in range(1000 // _SHORT_TURN)
            )
        )
        await record_call(store, KEY)
        await store.create_successor(KEY, summary=f"Stretch {stretch} was small talk.")
    await show_to_engines(store)


async def show_to_engines(store: Store) -> None:
    for engine in ENGINES:
        async with Host(store, engine, background=False) as host:
            await host.catch_up(KEY)


async def _many_others(store: Store, count: int) -> None:
    rng = random.Random(0)
    for start in range(0, count, 500):
        await asyncio.gather(
            *(
                store.commit_turn(f"user-{n % 100}/{n}", _chatter(rng, 2), advancement_key="turn-0")
                for n in range(start, min(count, start + 500))
            )
        )


def _chinese(messages: int) -> list[Turn]:
    """Words of two characters, some far commoner than others, with no spaces."""
    rng = random.Random(0)
    letters = [bytes([0xB0 + n // 94, 0xA1 + n % 94]).decode("gb2312") for n in range(3000)]
    words = ["我们", "问题", *("".join(rng.sample(letters, 2)) for _ in range(5000))]
    common = [word for rank, word in enumerate(words, 1) for _ in range(1 + 2000 // rank)]

    def text(sentences: int) -> str:
        return "".join("".join(rng.choices(common, k=12)) + "。" for _ in range(sentences))

    return [[_said("user", text(2)), _said("assistant", text(12))] for _ in range(messages // 2)]


def _images(count: int) -> list[Turn]:
    """Each turn has a PNG of noise, of 200 KB."""
    rng, side = random.Random(0), 256

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    def image() -> Message:
        pixels = b"".join(b"\0" + rng.randbytes(3 * side) for _ in range(side))
        header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
        chunks = map(chunk, (header, b"IDAT" + zlib.compress(pixels, 0), b"IEND"))
        data = base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(chunks)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    question = {"type": "text", "text": "What is here?"}
    return [
        [_said("user", [question, image()]), _said("assistant", "Noise.")] for _ in range(count)
    ]


def _large_result(kilobytes: int) -> list[Turn]:
    [turn], code, size = make_turns(1), corpus()[1], kilobytes * 1000
    turn[2]["content"] = (code * (size // len(code) + 1))[:size]
    return [turn]


def _calls_in_a_row(count: int) -> list[Turn]:
    turns = make_turns(count)
    return [[turns[0][0], *(step for turn in turns for step in turn[1:3]), turns[0][3]]]


def _calls_at_once(count: int) -> list[Turn]:
    turns = make_turns(count)
    calls = tool_call("read") | {"tool_calls": [turn[1]["tool_calls"][0] for turn in turns]}
    return [[turns[0][0], calls, *(turn[2] for turn in turns), turns[0][3]]]


def _recent(_: int) -> list[Turn]:
    return make_turns(_RECENT)


def _plain(messages: int) -> list[Turn]:
    return make_turns(messages // 4)


def synthetic(*, quick: bool) -> list[Input]:
    less = 10 if quick else 1
    return [
        Input("long", 10_000 // less, "entries", _recent, _long_past, history=True),
        Input("many", 1_000 // less, "conversations", _recent, _many_others, history=True),
        Input("plain", 200 // less, "messages", _plain),
        Input("chinese", 100 // less, "messages", _chinese, query="我们 问题"),
        Input("images", 1, "images", _images, query="noise"),
        Input("result", 50, "KB", _large_result, bulky=True),
        Input("steps", 5, "calls", _calls_in_a_row, bulky=True),
        Input("fanout", 5, "calls", _calls_at_once, bulky=True),
    ]


async def real(folder: Path) -> Input:
    """The longest conversation that a folder of agents' logs holds, or its last hundredth."""
    with TemporaryDirectory() as scratch:
        async with Store.open(Path(scratch, "samples.db")) as store:
            found = [each async for each in import_paths(store, [folder]) if each.session_key]
            key = max(found, key=lambda each: each.messages).session_key or ""
            entries = (await store.read(key, limit=10_000)).entries
    turns = [
        [entry.message for entry in turn]
        for _, turn in groupby(entries, lambda entry: entry.advancement_key)
    ]
    return Input("samples", 1, "%", lambda share: turns[-max(1, len(turns) * share // 100) :])
