// Adds an item under a key of its own, and then one without.
import OpenAI from "openai";

const client = new OpenAI();
const once = () => ({ headers: { "Idempotency-Key": crypto.randomUUID() } });
const said = (content: string) => ({ items: [{ role: "user" as const, content }] });
const { id } = await client.conversations.create({}, once());

await client.conversations.items.create(id, said("keyed"), once());
await client.conversations.items.create(id, said("bare"));
