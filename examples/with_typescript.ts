// A chat on `transcript api`, with plain `fetch`. Only `model` is a stand-in.
//
//   export TRANSCRIPT_TOKEN=$(transcript token create --prefix user-7/)
//   transcript api &
//   npx tsx examples/with_typescript.ts
//
// Run it twice: the first two turns keep their keys, so they are stored once.

import { setTimeout as sleep } from "node:timers/promises";

const SERVICE = process.env.TRANSCRIPT_URL ?? "http://127.0.0.1:8412";
const TOKEN = process.env.TRANSCRIPT_TOKEN;
const TRIES = 6;

// The fields that are used here. /openapi.json has them all.
type Message = { role: string; content: string };
type Entry = { id: string; seq: number; message: Message };
type Page = { entries: Entry[]; cursor: string; has_more: boolean };
type Committed = { status: "committed" | "duplicate" };
type Context = { request: { messages: Message[] } };
type Hits = { hits: { entry: Entry; snippet: string }[] };
type Fault = { type: string; message: string; retryable: boolean };
type Query = Record<string, string | number | undefined>;

/** `name` is the service's own, such as KeyConflict. */
class Refusal extends Error {
  retryable: boolean;

  constructor(error: Fault) {
    super(error.message);
    this.name = error.type;
    this.retryable = error.retryable;
  }
}

/** Any error but a refusal means that the answer was lost. A write's key makes a retry safe. */
async function retrying<T>(attempt: () => Promise<T>): Promise<T> {
  for (let tries = 1; ; tries++) {
    try {
      return await attempt();
    } catch (error) {
      if (tries === TRIES || (error instanceof Refusal && !error.retryable)) throw error;
      await sleep(Math.random() * 100 * 2 ** tries);
    }
  }
}

async function send(verb: string, query: Query, body?: object): Promise<Response> {
  const url = new URL(`/api/${verb}`, SERVICE);
  for (const [name, value] of Object.entries(query)) {
    if (value !== undefined) url.searchParams.set(name, String(value));
  }
  const response = await fetch(url, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${TOKEN}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });
  if (response.ok) return response;
  const { error } = (await response.json()) as { error: Fault };
  throw new Refusal(error);
}

function call<T>(verb: string, query: Query, body?: object): Promise<T> {
  return retrying(async () => (await (await send(verb, query, body)).json()) as T);
}

/** The pages after a cursor, as they are stored. If the stream breaks, it goes on from the last. */
async function* follow(conversation: string, cursor?: string): AsyncGenerator<Page> {
  while (true) {
    const response = await retrying(() => send("follow", { conversation, cursor }));
    let unread = "";
    try {
      for await (const text of response.body!.pipeThrough(new TextDecoderStream())) {
        const lines = (unread + text).split("\n");
        unread = lines.pop()!;
        for (const line of lines.filter((each) => each.startsWith("data: "))) {
          const data = JSON.parse(line.slice("data: ".length));
          if (data.error) throw new Refusal(data.error);
          cursor = data.cursor;
          yield data;
        }
      }
    } catch (error) {
      if (error instanceof Refusal && !error.retryable) throw error;
    }
    await sleep(500);
  }
}

/** Yours would be `openai.chat.completions.create({ model, ...request })`. */
async function model(request: Context["request"]): Promise<Message> {
  return { role: "assistant", content: `Messages seen: ${request.messages.length}.` };
}

/** `key` names the user's message: take it from their request, so that it outlives this process. */
async function chat(conversation: string, key: string, content: string): Promise<void> {
  const prompt = { role: "user", content };
  const wanted = { conversation, prompt, dialect: "openai-chat", context_window: 8_000 };
  const { request } = await call<Context>("assemble", {}, wanted);
  const turn = { conversation, advancement_key: key, messages: [prompt, await model(request)] };
  const { status } = await call<Committed>("commit", {}, turn);
  console.log(`${key}: ${status}`);
}

function show(verb: string, page: Page): void {
  for (const { seq, message } of page.entries) console.log(`${verb} ${seq}: ${message.content}`);
}

async function main(): Promise<void> {
  const conversation = "user-7/trip";
  await chat(conversation, "message-1", "I am going to Tromsø.");
  await chat(conversation, "message-2", "What should I pack?");

  let page: Page | undefined;
  do {
    page = await call<Page>("read", { conversation, cursor: page?.cursor, limit: 3 });
    show("read", page);
  } while (page.has_more);

  await chat(conversation, `after-${page.entries.at(-1)!.seq}`, "Thank you.");
  for await (const next of follow(conversation, page.cursor)) {
    show("followed", next);
    break; // a page that shows the chat would go on
  }

  const { hits } = await call<Hits>("search", { query: "Tromsø" });
  for (const { entry, snippet } of hits) console.log(`found ${entry.seq}: ${snippet}`);
}

main();
