// OpenClaw's context-engine interface. It makes one instance for each turn or operation.
// Every field that goes to Python is named here: `runtimeContext` holds the gateway's keys.
import { AsyncLocalStorage } from "node:async_hooks";
import { randomUUID } from "node:crypto";
// OpenClaw keeps such sessions off the disk, and so do we.
import { isIncognitoSessionKey as isIncognito } from "openclaw/plugin-sdk/routing";

const LARGEST_PAGE = 64 * 2 ** 20;
const UNCHANGED = { changed: false, bytesFreed: 0, rewrittenEntries: 0 };

/** The session key, made unique where several agents may share it. */
export function conversationOf({ sessionKey, sessionId, agentId }) {
  const key = sessionKey ?? sessionId;
  return key.startsWith("agent:") ? key : `agent:${agentId ?? "main"}:${key}`;
}

async function readPage(reader, target, { sessionId, cursor }) {
  // OpenClaw calls this module private. If it goes, calls fail and OpenClaw's own engine serves.
  const read = (await import("openclaw/plugin-sdk/session-transcript-runtime"))[reader];
  const request = { ...target, sessionId, cursor: cursor ?? undefined };
  let page = await read(request);
  if (page.requiredBytes) page = await read({ ...request, maxBytes: Math.min(page.requiredBytes, LARGEST_PAGE) });
  if (page.requiredBytes) throw new Error(`an entry has more than ${LARGEST_PAGE} bytes`);
  return page;
}

export function createEngine(id, child, api) {
  let unfenced = AsyncLocalStorage.snapshot();
  const targets = new Map(); // by session id; `assemble` is given none
  let llm = null; // bound to the session's agent
  let attempt = null; // from its first `assemble` on
  let assembledSession = null;
  let uncommitted = null; // the session of the turn under way
  const turn = randomUUID();

  function note(params) {
    if (params.sessionTarget) targets.set(params.sessionId, params.sessionTarget);
    llm = params.runtimeContext?.llm ?? llm;
    const { sessionKey, sessionId } = params;
    const known = targets.get(sessionId);
    const agentId = known?.agentId ?? params.agentId ?? /^agent:([^:]+):/.exec(sessionKey)?.[1];
    return { agentId, sessionKey, sessionId, storePath: known?.storePath };
  }

  function call(method, params, fields) {
    const target = note(params);
    // OpenClaw finds the fence, and the right to use its model, in the caller's async context.
    const here = AsyncLocalStorage.snapshot();
    const services = {
      async messages(asked) {
        const read = asked.fenced ? here : unfenced;
        const { entries = [], ...page } = await read(readPage, "readSessionTranscriptVisibleMessageDelta", target, asked);
        // A provider's error may quote the key.
        const safe = ({ errorMessage, errorBody, diagnostics, ...message }) => message;
        return { ...page, entries: entries.map((entry) => ({ ...entry, message: safe(entry.message) })) };
      },
      async events(asked) {
        const { events = [], ...page } = await unfenced(readPage, "readSessionTranscriptRawDelta", target, asked);
        const link = ({ event }) => ({ type: event.type, id: event.id ?? null, parentId: event.parentId ?? null });
        return { ...page, events: events.map(link) };
      },
      async complete({ systemPrompt, prompt, maxTokens }) {
        const messages = [{ role: "user", content: prompt }];
        const request = { messages, systemPrompt, maxTokens, purpose: `${id}.summary`, signal: params.abortSignal };
        try {
          const { text, stopReason } = await here(() => (llm ?? api.runtime.llm).complete(request));
          if (stopReason === "error" || stopReason === "aborted") throw new Error(`it ended with "${stopReason}"`);
          return text;
        } catch (error) {
          api.logger.warn(`${id}: the model gave no summary: ${error?.message}`);
          throw new Error("the model gave no answer"); // a provider's error may quote the key
        }
      },
    };
    const named = { conversation: conversationOf(target), sessionId: params.sessionId, ...fields };
    return child.call(method, named, { services, signal: params.abortSignal, repeatable: true });
  }

  async function assemble(params) {
    const asGiven = { messages: params.messages, estimatedTokens: 0 };
    if (isIncognito(params.sessionKey)) return asGiven;
    if (!attempt) {
      assembledSession = params.sessionId;
      uncommitted = { sessionKey: params.sessionKey, sessionId: params.sessionId };
      const fields = {
        turn,
        tokenBudget: params.tokenBudget ?? 100_000,
        reserve: params.runtimeSettings?.limits?.maxOutputTokens ?? 0,
        toolCount: params.availableTools?.size,
        prompt: params.prompt,
        model: params.model,
        citationsMode: params.citationsMode,
      };
      attempt = { fields, answer: null };
      attempt.answer = await call("assemble", params, fields);
    } else if (attempt.answer) {
      // Later budgets are the whole window less the turn's steps, so only their fall means anything.
      attempt.window ??= params.tokenBudget;
      const spent = attempt.window - params.tokenBudget || 0;
      const { resumed } = attempt.answer;
      if (spent > 0) attempt.answer = await call("assemble", params, { ...attempt.fields, spent, resumed });
    }
    if (!attempt.answer) return asGiven;
    const { messages, estimatedTokens, systemPromptAddition } = attempt.answer;
    return { messages: [...messages], estimatedTokens, systemPromptAddition: systemPromptAddition ?? undefined };
  }

  async function compact(params) {
    if (isIncognito(params.sessionKey)) {
      return (await import("openclaw/plugin-sdk/core")).delegateCompactionToRuntime(params);
    }
    const inTurn = assembledSession === params.sessionId;
    const { force, tokenBudget: contextWindow, customInstructions: instructions } = params;
    const answer = await call("compact", params, { inTurn, force, contextWindow, instructions });
    return { ...answer, reason: answer.reason ?? undefined };
  }

  const end = (sessionKey, reason) => call("onSubagentEnded", { sessionKey }, { reason });

  return {
    info: {
      id,
      name: "transcript-store",
      ownsCompaction: true,
      turnMaintenanceMode: "background",
      transcriptSemantics: {
        currentTurnFence: "before-current-turn-entry-v1",
        turnAdvancementIdempotency: "atomic-idempotent-v1",
      },
    },
    assemble,
    compact,

    /** Each attempt at a turn begins here. */
    async bootstrap(params) {
      note(params);
      attempt = null;
      return { bootstrapped: true };
    },

    /** Only a run outside any turn calls this. Its later lists hold its own steps, and must stay. */
    async ingest() {
      if (attempt) attempt.answer = null;
      return { ingested: false };
    },

    async commitTurn(params) {
      if (isIncognito(params.sessionKey)) return { status: "committed" };
      const current = assembledSession === params.sessionId;
      if (current) uncommitted = null;
      return await call("commitTurn", params, {
        advancementKey: params.advancementKey,
        firstEntryId: params.admission.entryId,
        lastPosition: params.terminal.activeMessagePosition,
        isHeartbeat: params.isHeartbeat,
        current,
      });
    },

    /** A turn that failed, or that a subagent's result began, ends with no commit. */
    async dispose() {
      const session = uncommitted;
      uncommitted = null;
      unfenced = AsyncLocalStorage.snapshot(); // OpenClaw has revoked the factory's
      if (session) await call("endTurn", session, { turn });
    },

    async maintain(params) {
      if (!isIncognito(params.sessionKey)) await call("maintain", params, {});
      return UNCHANGED;
    },

    async prepareSubagentSpawn({ parentSessionKey, childSessionKey, contextMode }) {
      if (isIncognito(parentSessionKey) || isIncognito(childSessionKey)) return undefined;
      const spawned = { child: childSessionKey, mode: contextMode };
      await call("prepareSubagentSpawn", { sessionKey: parentSessionKey }, spawned);
      return { rollback: () => end(childSessionKey, "released") };
    },

    async onSubagentEnded({ childSessionKey, reason }) {
      if (!isIncognito(childSessionKey)) await end(childSessionKey, reason);
    },
  };
}
