// The plugin's entry. `transcript openclaw install` writes settings.js beside it.
import { isIncognitoSessionKey } from "openclaw/plugin-sdk/routing";
import { Child } from "./child.js";
import { conversationOf, createEngine } from "./engine.js";
import settings from "./settings.js";

const { id } = settings;

export default {
  id,
  register(api) {
    // OpenClaw loads this module several times in one process, and all must share one child.
    const shared = Symbol.for(JSON.stringify(settings));
    const child = (globalThis[shared] ??= new Child(settings, (text) => api.logger.warn(`${id}: ${text}`)));

    api.registerContextEngine(id, () => createEngine(id, child, api));
    api.registerService({ id, start() {}, stop: () => child.stop() });
    for (const { name, description, parameters } of settings.tools) {
      const tool = (session) => ({
        name,
        label: name,
        description,
        parameters,
        async execute(_callId, given, signal) {
          const params = { conversation: conversationOf(session), name, arguments: given };
          return { content: [{ type: "text", text: await child.call("useTool", params, { signal }) }] };
        },
      });
      api.registerTool((session) => (isIncognitoSessionKey(session.sessionKey) ? null : tool(session)), { name });
    }
  },
};
