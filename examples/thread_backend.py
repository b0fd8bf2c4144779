"""A backend that keeps its own thread, and is seeded again only when the history has changed.

Such a backend (an assistants API, a coding CLI) is sent the whole context once. After that it
needs only what is new, until the engine's `context_projection` names another epoch.
"""

from collections.abc import Callable

from engines import (
    AssembleParams,
    AssembleResult,
    Context,
    ContextEngine,
    ContextProjection,
    EngineInfo,
    HostRequirement,
)
from transcript import Message


class EpochEngine(ContextEngine):
    info = EngineInfo(
        id="epochs",
        name="One thread for each session",
        host_requirements={
            "agent-run": HostRequirement(required_capabilities=("thread-bootstrap-projection",))
        },
    )

    async def assemble(self, params: AssembleParams) -> AssembleResult:
        # A compaction or a reset starts a new session, and so a new thread.
        projection = ContextProjection(mode="thread_bootstrap", epoch=params.session_id)
        return AssembleResult(messages=params.messages, context_projection=projection)


class ThreadBackend:
    """The model function for one conversation. `answer` stands in for the remote service."""

    def __init__(self, answer: Callable[[list[Message]], Message]) -> None:
        self.answer = answer
        self.thread: list[Message] = []
        self.epoch: str | None = None
        self.seedings = 0

    async def __call__(self, context: Context) -> Message:
        projection = context.context_projection
        epoch = projection.epoch if projection and projection.mode == "thread_bootstrap" else None
        # An edit or a pruned result also changes what the thread ought to hold.
        diverged = context.messages[: len(self.thread)] != self.thread
        if epoch is None or epoch != self.epoch or diverged:
            self.thread, self.epoch = [], epoch
            self.seedings += 1
        self.thread += context.messages[len(self.thread) :]
        self.thread.append(self.answer(self.thread))
        return self.thread[-1]
