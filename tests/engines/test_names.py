import inspect
from pkgutil import resolve_name

import engines
import engines.testing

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


def written(value):
    """Dataclasses and named tuples get a docstring of their signature, which tells nothing."""
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")


def test_every_public_class_function_and_method_has_a_docstring():
    bare = []
    for path in PUBLIC:
        value = resolve_name(path)
        if (inspect.isclass(value) or inspect.isfunction(value)) and not written(value):
            bare.append(path)
        for name, member in vars(value).items() if inspect.isclass(value) else ():
            method = inspect.isfunction(member) or isinstance(member, property)
            # An override is described by the class that it extends, and a check by its name.
            own = not any(hasattr(base, name) for base in value.__bases__)
            if method and own and not name.startswith(("_", "test_")) and not member.__doc__:
                bare.append(f"{path}.{name}")
    assert bare == []


async def test_a_host_and_a_turn_show_no_inner_parts(local):
    async with engines.Host(local) as host, host.turn("chat", "hi", advancement_key="k") as turn:
        shown = [name for each in (host, turn) for name in vars(each) if name[0] != "_"]
    assert shown == ["store", "session_key", "advancement_key"]
