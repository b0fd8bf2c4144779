"""How much of a question's evidence `retrieval` puts in a small context, beside plain BM25.

The chats are read from the samples, and never shipped:

- `locomo/locomo-first3.json` has the first three conversations of LoCoMo's `locomo10.json`
  (Maharana et al., ACL 2024; CC BY-NC 4.0).
- `beam/1.json.gz` to `10.json.gz` are BEAM's first 100K chats (Tavakoli et al., arXiv 2510.27246).
  Each has `turns`, which are lists of messages, and `questions`, each with its `question` and its
  `evidence`: the places of messages in the chat, from 0.
"""

import gzip
import json
import math
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.bench import Bench
from benchmarks.lines import Line
from benchmarks.workload import SAMPLES, Turn
from engines import Host
from engines.builtin.retrieval import Retrieval
from transcript import Store
from transcript.messages import count_text, count_tokens, text_of

MODEL = "Xenova/all-MiniLM-L6-v2"

_BUDGET = 2_000
_RUN = 30  # words in a row by which a message counts as shown, if no other message has them
_BASELINES = {"BM25 over messages": 1_000_000, "BM25 over passages": 60}  # words to a passage

Shown = list[tuple[str, bool]]  # the role of each message of the evidence, and whether it is shown


@dataclass
class Chat:
    name: str
    turns: list[Turn]
    questions: list[tuple[str, list[int]]]
    in_part: bool  # whether a part of a message counts
    group: str  # which has a figure of its own

    @cached_property
    def messages(self) -> Turn:
        return [message for turn in self.turns for message in turn]

    @cached_property
    def _having(self) -> Counter[tuple[str, ...]]:
        return Counter(run for message in self.messages for run in _runs(message["content"]))

    def judge(self, evidence: list[int], context: str) -> Shown:
        flat, own = _flat(context), {run for run in _runs(context) if self._having[run] == 1}

        def has(text: str) -> bool:
            if not self.in_part:
                return text in context
            return _flat(text) in flat or not own.isdisjoint(_runs(text))

        return [(self.messages[n]["role"], has(self.messages[n]["content"])) for n in evidence]


async def finding(bench: Bench) -> list[Line]:
    lines = []
    for title, read, targets in (("LoCoMo", _locomo, (0.87, 0.90)), ("BEAM", _beam, (0.65, 0.72))):
        if not SAMPLES or not (SAMPLES / title.lower()).is_dir():
            absent = "not measured: there are no samples. Set TRANSCRIPT_SAMPLES to their folder."
            lines.append(Line(f"evidence recall, {title}", "", math.nan, notes=(absent,)))
            continue
        chats = list(read(SAMPLES))[: bench.size(None, quick=1)]
        baselines = tuple(
            f"{name}: {_summary(chats, [_by_bm25(chat, words) for chat in chats])[1]}"
            for name, words in _BASELINES.items()
        )
        for way, embed, target in zip(("words", "vectors"), (None, MODEL), targets, strict=True):
            share, note = _summary(chats, await _by_retrieval(bench, chats, embed))
            # Only an upper bound gets a verdict, so the line gives what is missed.
            name, missed = f"evidence not recalled, {title} by {way}", 100 * (1 - share)
            notes = (f"recalled: {note}", *baselines)
            lines.append(Line(name, "%", missed, round(100 * (1 - target)), notes=notes))
    return lines


def _summary(chats: list[Chat], answers: list[list[Shown]]) -> tuple[float, str]:
    groups: dict[str, list[Shown]] = {"all": []}
    for chat, some in zip(chats, answers, strict=True):
        groups["all"] += some
        groups.setdefault(chat.group, []).extend(some)
    shares, parts = {}, []
    for name, questions in groups.items():
        shares[name] = mean(mean(found for _, found in shown) for shown in questions)
        replies = [found for shown in questions for role, found in shown if role == "assistant"]
        parts.append(f"{name} {shares[name]:.3f} (replies {mean(replies or [math.nan]):.3f})")
    return shares["all"], ", ".join(parts)


async def _by_retrieval(bench: Bench, chats: list[Chat], embed: str | None) -> list[list[Shown]]:
    async with (
        bench.location() as location,
        Store.open(location) as store,
        Host(store, partial(Retrieval, embed=embed), strict=True, config={}) as host,
    ):

        async def context(chat: Chat, question: str) -> str:
            made = await host.assemble(chat.name, prompt=question, token_budget=_BUDGET)
            assert sum(map(count_tokens, made.messages)) <= _BUDGET and not made.system_prompt
            return "\n".join(map(text_of, made.messages))

        for chat in chats:
            for number, turn in enumerate(chat.turns):
                await store.commit_turn(chat.name, turn, advancement_key=str(number))
            await host.catch_up(chat.name)
        await host.idle()
        return [
            [chat.judge(evidence, await context(chat, asked)) for asked, evidence in chat.questions]
            for chat in chats
        ]


def _by_bm25(chat: Chat, size: int) -> list[Shown]:
    """FTS5's best passage of each message, for as long as they fit. They get the whole budget."""
    passages = []
    for number, message in enumerate(chat.messages):
        words = re.findall(r"\s*\S+\s*", message["content"])
        passages += [("".join(words[at : at + size]), number) for at in range(0, len(words), size)]
    costs = {text: count_text(text) + 1 for text, _ in passages}
    answers = []
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE t USING fts5(text, message UNINDEXED, tokenize=porter)")
        db.executemany("INSERT INTO t VALUES (?, ?)", passages)
        for question, evidence in chat.questions:
            query = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question))
            chosen, room = dict[int, str](), _BUDGET
            for text, number in db.execute("SELECT * FROM t(?) ORDER BY rank", [query]):
                if number not in chosen and costs[text] <= room:
                    chosen[number], room = text, room - costs[text]
            answers.append(chat.judge(evidence, "\n".join(chosen.values())))
    return answers


def _locomo(samples: Path) -> Iterator[Chat]:
    """A line is a message, and must be shown word for word. Adversarial questions are left out."""
    for sample in json.loads((samples / "locomo/locomo-first3.json").read_bytes()):
        lines = list(_lines(sample["conversation"]))
        places = {line["dia_id"]: number for number, line in enumerate(lines)}
        turns = [
            [{"role": ("user", "assistant")[n % 2], "content": f"{it['speaker']}: {it['text']}"}]
            for n, it in enumerate(lines)
        ]
        questions = [
            (each["question"], [places[id] for id in each["evidence"]])
            for each in sample["qa"]
            if each["category"] < 5 and each["evidence"] and places.keys() >= {*each["evidence"]}
        ]
        yield Chat(sample["sample_id"], turns, questions, False, sample["sample_id"])


def _lines(conversation: dict[str, Any]) -> Iterable[dict[str, str]]:
    numbers = sorted(int(name[8:]) for name in conversation if re.fullmatch(r"session_\d+", name))
    return (line for number in numbers for line in conversation[f"session_{number}"])


def _beam(samples: Path) -> Iterator[Chat]:
    for number in range(1, 11):
        chat = json.loads(gzip.decompress((samples / f"beam/{number}.json.gz").read_bytes()))
        questions = [(each["question"], each["evidence"]) for each in chat["questions"]]
        yield Chat(str(number), chat["turns"], questions, True, "odd" if number % 2 else "even")


def _flat(text: str) -> str:
    return " ".join(text.split())


def _runs(text: str) -> set[tuple[str, ...]]:
    words = text.split()
    return set(zip(*(words[start:] for start in range(_RUN)), strict=False))
