from pkgutil import resolve_name

import engines
import engines.testing
from tests.support.names import undescribed

PUBLIC = [
    f"{module.__name__}:{name}" for module in (engines, engines.testing) for name in module.__all__
]
PUBLIC += [
    "engines.adapters.blocking:Blocking",
    "engines.adapters.openai_agents:TranscriptSession",
    "engines.adapters.pydantic_ai:Transcripts",
    "engines.builtin.jobs:shrink",
    "engines.builtin.legacy:Legacy",
    "engines.builtin.lossless:Lossless",
    "engines.builtin.retrieval:Recall",
    "engines.builtin.retrieval:Retrieval",
    "transcript_admin.web:inspector",
    "transcript_admin.web:serve",
]


def test_every_public_class_function_and_method_has_a_docstring():
    assert undescribed(map(resolve_name, PUBLIC)) == []


async def test_a_host_and_a_turn_show_no_inner_parts(local):
    async with engines.Host(local) as host, host.turn("chat", "hi", advancement_key="k") as turn:
        shown = [name for each in (host, turn) for name in vars(each) if name[0] != "_"]
    assert shown == ["store", "session_key", "advancement_key"]
