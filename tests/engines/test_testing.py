"""The conformance suite passes engines that are right, and fails those that are wrong."""

from typing import ClassVar

import pytest

from engines import (
    AssembleResult,
    CompactResult,
    ContextEngine,
    EngineError,
    EngineInfo,
    EngineTool,
)
from engines.testing import EngineConformance
from tests.support.agents import engine


class Newest(ContextEngine):
    info = EngineInfo(id="newest", name="Newest ten")

    async def assemble(self, params):
        return AssembleResult(messages=params.messages[-10:])


class TestLegacy(EngineConformance):
    engine = "legacy"


class TestNewest(EngineConformance):
    engine = Newest


def answering(value):
    async def method(*_):
        return value

    return method


class InMemory(ContextEngine):
    """Keeps its own copy of the history, in one list for all conversations."""

    info = EngineInfo(id="memory", name="In memory")

    def __init__(self):
        self.history = []

    async def ingest(self, params):
        self.history.append(params.message)

    async def assemble(self, params):
        return AssembleResult(messages=self.history)


class Drifting(ContextEngine):
    info = EngineInfo(id="drifting", name="Drifting")
    ticks: ClassVar = iter(range(1000))

    async def assemble(self, params):
        return AssembleResult(
            messages=params.messages, system_prompt_addition=str(next(self.ticks))
        )


async def doubling(_, params):
    return AssembleResult(messages=params.messages * 2)


TOOL = EngineTool(name="find", description="Finds.", parameters={})


@pytest.mark.parametrize(
    ("wrong", "test"),
    [
        (
            engine(compact=answering(CompactResult(ok=True, compacted=False))),
            "compaction_makes_room",
        ),
        (
            engine(compact=answering(CompactResult(ok=True, compacted=True))),
            "compaction_makes_room",
        ),
        (
            engine(commit_turn=answering({"status": "committed"})),
            "a_turn_delivered_twice_is_a_duplicate",
        ),
        (engine(transcript_semantics=None), "it_is_valid_and_durable"),
        (engine(assemble=answering({"messages": []})), "the_model_sees_the_previous_exchange_once"),
        (engine(assemble=doubling), "the_model_sees_the_previous_exchange_once"),
        (engine(tools=[TOOL]), "its_tools_answer_bad_arguments"),
        (Drifting, "assembling_again_gives_the_same_context"),
        (InMemory, "a_new_instance_carries_on"),
        (InMemory, "conversations_stay_apart"),
        (InMemory, "it_forgets_what_was_retracted_rewritten_or_reset"),
    ],
)
def test_a_wrong_engine_fails(wrong, test, tmp_path):
    suite = type("Suite", (EngineConformance,), {"engine": wrong})()
    with pytest.raises((AssertionError, EngineError)):
        getattr(suite, f"test_{test}")(tmp_path)
