"""Assembling a context: the engine chooses, and the host makes that valid and makes it fit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from engines.context.fit import tokens
from engines.context.input import AssemblyInput, Fold
from engines.context.pieces import is_request
from engines.context.plan import Plan, Prepared
from engines.context.prune import PrunedTo, Pruner
from engines.context.reasoning import Origins, digest_of, first_reasoning
from engines.context.request import Context, system_blocks, text_of_blocks
from engines.contract import AssembleParams, AssembleResult
from engines.errors import ContextOverflow, EngineError
from engines.host import compaction, folding, pruning_state, unrun
from engines.host.held import Held
from engines.host.memory import Memory
from engines.host.scope import Scope, Trial
from engines.plugins.guard import NOT_ITS_FAULT
from transcript import Entry, InvalidInput, Json, Quote, StoredMessage, Window, telemetry
from transcript.limits import END
from transcript.messages import (
    CachedMessage,
    Dialect,
    MessageCache,
    dialect_for,
    encode,
    plain,
    text_of,
    tool_for,
    tool_name,
)
from transcript.validation import error_text

T = TypeVar("T")

_NOTHING = AssembleResult.model_construct(messages=[])
_QUICK = 32_000  # characters beside the messages, which may be counted on the event loop
_ROOMY = 0.8  # of the budget; a remedy that leaves less room would soon be needed again
_SMALL = 12_000  # tokens of budget, up to which a summary costs little and so always comes first
_MOST_CARRIED = 1_000  # messages


class Assembled(NamedTuple):
    context: Context
    plan: Plan
    prepared: Prepared


@dataclass(slots=True)
class _Proposal:
    plan: Plan
    result: AssembleResult
    system: tuple[list[Json], int]
    tools: list[Json]
    room: int  # for the history
    pressure: int  # the tokens that decide on compaction

    def with_plan(self, plan: Plan) -> "_Proposal":
        eased = self.plan.tokens - plan.tokens
        return replace(self, plan=plan, pressure=self.pressure - eased)


class Assembly:
    """The assemblies of one turn, or a single one outside any."""

    def __init__(
        self,
        scope: Scope,
        turn: str | None,
        *,
        before_key: str | None = None,
        compact: bool = True,
        state: Json | None = None,
        fence: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._scope, self._turn, self._before_key = scope, turn, before_key
        self._writable = compact and not scope.store.read_only
        # A window from before a replaced turn is not the live one, which compaction works on.
        self._may_compact = self._writable and before_key is None
        self._memory = Memory(scope, before_key)
        self._state = state  # how far pruning has got, once that has been read
        self._fence = fence  # awaited after each reading of the window
        self.ceiling: int | None = None  # a lower budget, after the provider refused a request
        self._held: Held | None = None
        self._carried: tuple[object, list[Entry]] = None, []  # and what they were read for

    @property
    def quotes(self) -> Sequence[Quote]:
        """The sources of what is recalled."""
        return self._held.quotes if self._held else ()

    @property
    def trial(self) -> Trial | None:
        trial, model = self._scope.memo.trial, self._scope.settings.model
        return trial if trial and (trial.turn, trial.model) == (self._turn, model) else None

    async def keep_repairs(self, window: Window, repairs: list[Json]) -> None:
        self._state = pruning_state.with_repairs(self._state or {}, window, repairs)
        await pruning_state.save(self._scope.store, window.target, self._state)

    async def assemble(
        self, records: Sequence[StoredMessage], draft: Sequence[CachedMessage]
    ) -> Assembled:
        with telemetry.span("assemble", self._scope.key) as about:
            assembled = await self._assemble(records, draft)
            context = assembled.context
            about.update(
                engine=context.engine, tokens=context.estimated_tokens, budget=context.token_budget
            )
            return assembled

    async def _assemble(
        self, records: Sequence[StoredMessage], draft: Sequence[CachedMessage]
    ) -> Assembled:
        scope = self._scope
        await scope.check()
        if scope.memo.overflowed and self._may_compact:
            scope.memo.overflowed = False
            await compaction.compact(scope, force=True, token_budget=scope.budget)
        budget = min(scope.budget, self.ceiling or END)
        proposal = start = await self._propose(records, draft, budget)
        if undone := self._has_slack(start.plan):
            self._undo_round(start.plan)
        if undone or (self._held and _crowded_by_passages(start, budget)):
            self._forget_passages()
            proposal = await self._propose(records, draft, budget)
        if proposal.plan.tokens > budget / 2 and self._cache_lapsed(proposal.plan):
            proposal = _smaller(await self._pruned(proposal), proposal)
        if proposal.pressure > budget and proposal.plan.least <= scope.budget:
            proposal = await self._relieve(proposal, budget)
        plan = proposal.plan
        if self._writable and (plan.marks, plan.fold) != (start.plan.marks, start.plan.fold):
            state = self._note_pruning(plan, plan.marks)
            await pruning_state.save(scope.store, plan.scene.window.target, state)
        chosen = self._held or (proposal.result if proposal.result.recalled else self._memory)
        self._held = Held(plan.recalled, chosen.quotes, plan.scene.window.target)
        if plan.tokens <= budget:
            return self._finish(proposal, budget)
        try:
            return await asyncio.to_thread(self._finish, proposal, budget)
        except ContextOverflow:
            if not proposal.result.system_prompt_addition or not scope.engine.has("assemble"):
                raise
        scope.fall_back(f"what {scope.engine.id!r} adds leaves no room for the request")
        return await self._assemble(records, draft)

    def _has_slack(self, plan: Plan) -> bool:
        """Whether there is far more room than the last round of pruning had."""
        pruned = self._writable and bool(plan.marks.limits)
        return pruned and pruning_state.has_slack(self._state or {}, self._filled(plan))

    def _undo_round(self, plan: Plan) -> None:
        now = len(plan.scene.window.stored) + len(plan.scene.draft)
        self._note_pruning(plan, plan.marks._replace(limits={}, made_at=now))

    def _note_pruning(self, plan: Plan, marks: PrunedTo) -> Json:
        self._state = pruning_state.with_pruning(
            self._state or {}, plan.scene, marks, plan.fold, self._filled(plan)
        )
        return self._state

    def _forget_passages(self) -> None:
        self._held = None
        self._memory.forget()

    def _filled(self, plan: Plan) -> float:
        return (plan.tokens - plan.recalled_tokens) / self._scope.budget

    async def _relieve(self, proposal: _Proposal, budget: int) -> _Proposal:
        """Prune if that is enough. Otherwise compact, and then summarise the turn so far."""
        pruned = await self._pruned(proposal)
        if pruned.pressure <= _ROOMY * budget and not pruned.plan.crowded and budget > _SMALL:
            return pruned
        if compacted := await self._compact(proposal):
            scene, carry = proposal.plan.scene, proposal.plan.to_carry()
            pruned = await self._pruned(
                await self._propose(scene.records, scene.draft, budget, carry)
            )
        compactor = self._scope.compactor
        if self._before_key and self._writable and pruned.plan.tokens > budget:
            fold = await folding.of_history(pruned.plan, compactor, budget)
            pruned = await self._folded(pruned, fold)
        if (pruned.plan.tokens > _ROOMY * budget or pruned.plan.crowded) and self._writable:
            fold = await folding.of_draft(pruned.plan, compactor, budget)
            pruned = await self._folded(pruned, fold)
        return pruned if compacted else _smaller(pruned, proposal)

    async def _compact(self, proposal: _Proposal) -> bool:
        """Returns whether to assemble again. An engine that makes no progress is asked once."""
        scope = self._scope
        engine, session = scope.engine, scope.target.session_id
        if not self._may_compact:
            return False
        owned = engine.info.owns_compaction
        outcome = await compaction.compact(
            scope,
            by="engine" if owned else "runtime",
            force=owned,
            token_budget=proposal.room,
            current_token_count=proposal.pressure,
            context={"trigger": "budget", "current_token_count": proposal.pressure},
        )
        if scope.engine is not engine:  # it failed, so `legacy` compacts and assembles instead
            if not outcome.compacted:
                await self._compact(proposal)
            return True
        moved = outcome.session_target.session_id != session
        self._may_compact = moved or not owned
        return outcome.compacted or moved

    async def _pruned(self, proposal: _Proposal) -> _Proposal:
        return await asyncio.to_thread(lambda: proposal.with_plan(proposal.plan.pruned()))

    async def _folded(self, proposal: _Proposal, fold: Fold | None) -> _Proposal:
        if fold is None:
            return proposal
        folded = replace(proposal.plan, fold=fold)
        return await asyncio.to_thread(lambda: proposal.with_plan(folded.pruned()))

    async def _propose(
        self,
        records: Sequence[StoredMessage],
        draft: Sequence[CachedMessage],
        budget: int,
        carry: Sequence[int] = (),
    ) -> _Proposal:
        """`carry` names entries that a compaction may just have covered."""
        scope, settings = self._scope, self._scope.settings
        window, cache = await scope.window(self._before_key), scope.store.cache
        if self._state is None:
            self._state = await pruning_state.load(scope.store, scope.key)
        pruned = pruning_state.last_round(
            self._state if scope.runtime.pruning.enabled else {}, window
        )
        if carry:
            pruned = pruned._replace(carried=carry)
        earlier = await self._earlier(window, pruned.carried) if pruned.carried else ()
        if self._fence:
            await self._fence()
        scene = AssemblyInput(
            cache,
            settings.dialect or _dialect_of(cache, window, draft),
            window,
            self._turn,
            records,
            draft,
            await self._older_request(window, draft),
            settings.model,
            settings.turn_limit,
            budget,
            await self._origins(window, earlier, records, draft),
            await unrun.results(scope, window),
            earlier,
        )
        scope.memo.dialect = scene.dialect
        prompt = None if scene.asked is None else text_of(draft[scene.asked].value)
        if self._held and not await self._held.stands(scope.store, window.target):
            self._forget_passages()
        held, hides = self._held, pruned.limits or scene.turn_limit
        wanted = hides and not held and (scope.engine.has("assemble") or scope.runtime.slots.memory)
        unseen = await asyncio.to_thread(_out_of_sight, scene, pruned) if wanted else ()
        await self._memory.prepare(prompt, unseen)
        fold = pruning_state.fold(self._state, scene)
        engine, tools = scope.engine, self._tools(scene)
        offered = frozenset(map(tool_name, tools))
        usable = offered.issuperset(tool.name for tool in engine.tools)
        hint = getattr(engine.instance, "reading_hint", None) if usable else None
        pruner = Pruner(scope.runtime.pruning, scope.context_window, hint)
        on_trial = self.trial.rungs[0] if self.trial else ()
        notes = [*self._state.get("repairs", ()), *on_trial]
        repairs = pruning_state.repairs(notes, scene) if notes else []

        def plan_for(result: AssembleResult, *, whole: bool = False) -> tuple[Plan, Any]:
            system = system_blocks(settings.system_prompt, result.system_prompt_addition)
            preamble = self._preamble(text_of_blocks(system[0]), tools)
            history = scene.history(None if whole else result.messages)
            recalled = held.text if held else result.recalled or self._memory.recalled
            return Plan(scene, history, pruner, pruned, fold, recalled, preamble, repairs), system

        def room() -> int:
            bare = plan_for(_NOTHING)[0]
            return max(1, budget - bare.tokens + bare.recalled_tokens)

        def propose(result: AssembleResult, *, whole: bool = False) -> _Proposal:
            plan, system = plan_for(result, whole=whole)
            pressure = plan.tokens
            if result.prompt_authority == "preassembly_may_overflow":
                pressure = max(pressure, plan_for(_NOTHING, whole=True)[0].tokens)
            if not window.complete and (pressure > plan.tokens or _begins_at_first(plan)):
                pressure = 1 << 40  # the session is longer than any request could be
            left = max(1, room() - plan.recalled_tokens) if pressure > budget else budget
            return _Proposal(plan, result, system, tools, left, pressure)

        async def worked_out(work: Callable[[], T], *texts: str | None) -> T:
            bodies = [row.body for row in window.stored] + [item.body for item in draft]
            others = [window.summary, str(settings.system_prompt), self._memory.recalled, *texts]
            quick = (
                sum(map(len, filter(None, others))) < _QUICK
                and not earlier
                and cache.is_quick(bodies)
            )
            return work() if quick else await asyncio.to_thread(work)

        if not engine.has("assemble"):
            added = scope.memory(None, None)
            own = AssembleResult(messages=[], system_prompt_addition=added) if added else _NOTHING
            return await worked_out(lambda: propose(own, whole=True), added)
        summary = [] if scene.summary is None else [scene.summary.message()]
        try:
            answer = await scope.call(
                "assemble",
                AssembleParams,
                context={
                    "may_compact": self._may_compact,
                    "replaces": self._before_key,
                    "has_recalled": bool(held),
                    "pruned": unseen,
                    "replies": sum(item.links.role == "assistant" for item in draft),
                },
                messages=summary + window.messages,
                token_budget=await worked_out(room),
                available_tools=offered,
                citations_mode=settings.citations_mode,
                model=settings.model,
                prompt=prompt,
                window=window,
                dialect=scene.dialect,
            )
            result = scope.checked("assemble", AssembleResult, answer)
            try:
                if result.messages != summary + window.messages:
                    return await asyncio.to_thread(propose, result)
                texts = result.system_prompt_addition, result.recalled
                return await worked_out(lambda: propose(result), *texts)
            except InvalidInput as error:
                raise EngineError(engine.id, "assemble", error_text(error)) from error
        except EngineError as error:
            await scope.blame(error)
        except NOT_ITS_FAULT as error:
            scope.fall_back(error_text(error))
        return await self._propose(records, draft, budget, carry)

    def _finish(self, proposal: _Proposal, budget: int) -> Assembled:
        scope, plan = self._scope, proposal.plan
        prepared = plan.finish(budget)
        items, pieces = prepared.items, prepared.pieces
        size = plan.overhead + tokens(items)
        if size > scope.budget:
            raise ContextOverflow(
                f"What has to be sent takes {size:,} tokens ({plan.overhead:,} of them the system "
                f"prompt and tools), and the budget is {scope.budget:,}. Shorten the "
                "request, unpin messages with store.pin, or use a larger context_window."
            )
        scene, (blocks, stable) = plan.scene, proposal.system
        stated, rows = proposal.result.estimated_tokens, len(scene.window.stored)
        chosen = [piece for piece in pieces if piece.place <= rows]
        context = Context(
            messages=[item.message() for item in items],
            system_prompt=text_of_blocks(blocks),
            tools=proposal.tools,
            estimated_tokens=size,
            token_budget=budget,
            dialect=scene.dialect.name,
            engine=scope.engine.id,
            engine_tokens=tokens([piece.item for piece in chosen]) if stated is None else stated,
            fallback_reason=scope.reason,
            context_projection=proposal.result.context_projection,
            left_out=rows - len({piece.place for piece in chosen if piece.stored}),
            target=scene.window.target,
            repairs=prepared.repairs.copy(),
            system_blocks=deepcopy(blocks) if blocks else [],
            stable_blocks=stable,
        )
        return Assembled(context, plan, prepared)

    def _tools(self, scene: AssemblyInput) -> list[Json]:
        """The caller's tools, then those of the engine whose names are free."""
        scope = self._scope
        tools = [scope.store.cache.of(tool).message() for tool in scope.settings.tools]
        if scope.settings.dialect:  # otherwise they may be the only sign of the provider
            tools = [found for tool in tools if (found := tool_for(scene.dialect, tool))]
        if not (scope.settings.engine_tools and (own := scope.engine.tools)):
            return tools
        taken = set(map(tool_name, tools))
        own = [tool for tool in own if tool.name not in taken]
        return tools + [scene.dialect.tool(t.name, t.description, plain(t.parameters)) for t in own]

    def _preamble(self, system_prompt: str | None, tools: list[Json]) -> list[CachedMessage]:
        texts = [system_prompt, encode({"tools": tools})[0] if tools else None]
        return [self._scope.store.cache.of({"role": "system", "content": t}) for t in texts if t]

    async def _origins(
        self,
        window: Window,
        earlier: Sequence[Entry],
        records: Sequence[StoredMessage],
        draft: Sequence[CachedMessage],
    ) -> Origins:
        scope = self._scope
        cache, rows = scope.store.cache, window.stored

        def replies() -> list[str]:  # the other messages only divide them, and so stay unread
            logged = [cache.of_body(r.body) if r.role == "assistant" else None for r in rows]
            items = [*(cache.of(entry.message) for entry in earlier), *logged, *draft]
            return [*map(digest_of, first_reasoning(items))]

        quick = not earlier and cache.is_quick([r.body for r in rows if r.role == "assistant"])
        found = replies() if quick else await asyncio.to_thread(replies)
        if not found:
            return Origins()
        since = (
            earlier[0].created_at.timestamp()
            if earlier
            else (window.stored or records)[0].created_at / 1e6
        )
        return await scope.runtime.origins.of(scope.key, found, since)

    def _cache_lapsed(self, plan: Plan) -> bool:
        scene = plan.scene
        steps = (each.created_at for each in reversed(scene.records) if each.role == "assistant")
        replies = (
            row.created_at for row in reversed(scene.window.stored) if row.role == "assistant"
        )
        last = next(chain(steps, replies), None)
        return last is not None and time.time() - last / 1e6 > self._scope.runtime.pruning.ttl

    async def _earlier(self, window: Window, seqs: Sequence[int]) -> list[Entry]:
        """Those of these entries that precede the window, read once for each head of the log."""
        if self._carried[0] != (wanted := (window.target.head, [*seqs])):
            key, rows = self._scope.key, window.stored
            first = rows[0].seq if rows else END
            if not rows and self._before_key:
                replaced = await self._scope.store.turn(key, self._before_key)
                first = replaced.entries[0].seq if replaced and replaced.entries else 0
            places = [(key, seq) for seq in reversed(seqs) if seq < first]
            found = await self._scope.store.search.entries(places[:_MOST_CARRIED])
            self._carried = wanted, [entry for _, entry in reversed(found) if not entry.pinned]
        return self._carried[1]

    async def _older_request(self, window: Window, draft: Sequence[CachedMessage]) -> Entry | None:
        """The newest request, where compaction has summarised it and none has come since."""
        if window.summary is None or any(map(is_request, draft)) or self._before_key:
            return None
        if any(row.role == "user" for row in window.stored):
            return None
        cursor = None
        for _ in range(10):
            page = await self._scope.store.read(
                self._scope.key, cursor, kinds="all", newest_first=True
            )
            for entry in page.entries:
                if entry.kind == "reset" or (entry.role == "user" and not entry.retracted):
                    return entry if entry.role else None
            if not page.has_more:
                break
            cursor = page.cursor
        return None


def _crowded_by_passages(proposal: _Proposal, budget: int) -> bool:
    """Whether fewer of them may spare a summary."""
    return proposal.pressure > budget <= _SMALL and proposal.plan.recalled_tokens > budget / 4


def _smaller(pruned: _Proposal, proposal: _Proposal) -> _Proposal:
    """Pruning that wins little would change the cached prefix again on every call."""
    return pruned if pruned.plan.tokens <= 0.9 * proposal.plan.tokens else proposal


def _out_of_sight(scene: AssemblyInput, marks: PrunedTo) -> tuple[int, ...]:
    """The window's messages that the last round shortened, or that the turn limit leaves out.

    This turn's own rounds do not count, or each would change the passages of a resumed turn.
    """
    cut = marks.limits if marks.made_at <= len(scene.window.stored) else {}
    whole = {piece.place for piece in scene.history(None) if digest_of(piece.item) not in cut}
    rows = enumerate(scene.window.stored, 1)
    return tuple(row.seq for place, row in rows if place not in whole and not row.pinned)


def _begins_at_first(plan: Plan) -> bool:
    chosen = [piece for piece in plan.history[:2] if piece.place == 1]
    return any(piece.place == 1 for piece in plan.whole) if chosen else False


def _dialect_of(cache: MessageCache, window: Window, draft: Sequence[CachedMessage]) -> Dialect:
    newest = [cache.of_body(row.body).value for row in window.stored[-32:]]
    return dialect_for(newest + [item.value for item in draft[-32:]])
