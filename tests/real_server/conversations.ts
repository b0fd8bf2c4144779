// Each of the eight routes of Conversations.
import assert from "node:assert/strict";
import OpenAI from "openai";

const { conversations } = new OpenAI({ maxRetries: 0 });
const said = (text: string) => ({ role: "user" as const, content: text });
const texts = Array.from({ length: 25 }, (_, n) => `Grüße ${n}`);

async function listed(id: string, query: OpenAI.Conversations.ItemListParams) {
  const found = [];
  for await (const item of conversations.items.list(id, query)) {
    assert(item.type === "message" && item.content[0].type === "input_text");
    found.push(item.content[0].text);
  }
  return found;
}

const made = await conversations.create({ items: texts.slice(0, 5).map(said), metadata: { a: "1" } });
const conversation_id = made.id;
assert.deepEqual(made.metadata, { a: "1" });
assert.deepEqual(await conversations.retrieve(made.id), made);
const updated = await conversations.update(made.id, { metadata: { b: "2" } });
assert.deepEqual(updated, { ...made, metadata: { b: "2" } });

const added = await conversations.items.create(made.id, { items: texts.slice(5).map(said) });
const first = await conversations.items.list(made.id, { include: ["reasoning.encrypted_content"] });
assert.deepEqual(first.data, added.data.toReversed());
assert(first.hasNextPage());
assert.deepEqual(await listed(made.id, { order: "asc", limit: 4 }), texts);
assert.deepEqual(await listed(made.id, { limit: 5 }), texts.toReversed());

const item = added.data[2];
assert.deepEqual(await listed(made.id, { order: "asc", after: item.id }), texts.slice(8));
assert.deepEqual(await conversations.items.retrieve(item.id!, { conversation_id }), item);
assert.deepEqual(await conversations.items.delete(item.id!, { conversation_id }), updated);
await assert.rejects(conversations.items.retrieve(item.id!, { conversation_id }), OpenAI.NotFoundError);
assert.deepEqual(await listed(made.id, { order: "asc", limit: 7 }), texts.toSpliced(7, 1));

const deleted = { id: made.id, object: "conversation.deleted", deleted: true };
assert.deepEqual(await conversations.delete(made.id), deleted);
await assert.rejects(conversations.retrieve(made.id), OpenAI.NotFoundError);
console.log(made.id);
