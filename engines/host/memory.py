"""What the memory plugin gives to one turn: a section of the system prompt, or passages."""

from collections.abc import Collection, Sequence
from functools import partial

from engines.base import MemoryPlugin, Recalled, Section
from engines.contract import CitationsMode, MemoryParams
from engines.errors import EngineError
from engines.host.scope import Scope
from engines.plugins.guard import guarded
from transcript import Quote
from transcript.messages import tool_name


class Memory:
    """One snapshot serves every assembly. Its section is rendered by `scope.memory`."""

    def __init__(self, scope: Scope, replaces: str | None) -> None:
        self._scope, self._replaces = scope, replaces
        self._prepared = False
        self._recalled_for: str | None = None  # the session
        self.recalled: str | None = None
        self.quotes: Sequence[Quote] = ()

    def forget(self) -> None:
        """Drop its passages, if it gave any, so that they are chosen again."""
        if self._recalled_for is not None:
            self._prepared, self._recalled_for, self.recalled, self.quotes = False, None, None, ()

    async def prepare(self, prompt: str | None, pruned: tuple[int, ...]) -> None:
        """A plugin that fails is quarantined, and the turn goes on without it."""
        scope, slots = self._scope, self._scope.runtime.slots
        plugin, choice = slots.memory, slots.memory_choice
        if self._recalled_for != scope.target.session_id:
            self.forget()  # a compaction puts more of the history out of sight
        if plugin is None or choice is None or self._prepared:
            return
        self._prepared = True
        tools = [*map(tool_name, scope.settings.tools), *(t.name for t in scope.engine.tools)]
        params = MemoryParams(
            **scope.fields(replaces=self._replaces, pruned=pruned),
            prompt=prompt,
            available_tools=frozenset(tools),
            citations_mode=scope.settings.citations_mode,
        )
        try:
            snapshot = partial(self._snapshot, plugin, params)
            scope.memory = await guarded(choice.id, "prepare", snapshot, slots.timeout)
        except EngineError as error:
            await slots.quarantine(error, "memory")

    async def _snapshot(self, plugin: MemoryPlugin, params: MemoryParams) -> Section:
        taken = await plugin.prepare(params)
        if isinstance(taken, Recalled):
            self.recalled, self.quotes = taken
            self._recalled_for = self._scope.target.session_id

        def section(tools: Collection[str] | None, citations: CitationsMode | None) -> str | None:
            text = plugin.render(
                taken,
                available_tools=params.available_tools if tools is None else tools,
                citations_mode=citations or params.citations_mode,
            )
            return (text.strip() or None) if text else None

        section(None, None)  # so that a broken one fails here, and not inside an engine
        return section
