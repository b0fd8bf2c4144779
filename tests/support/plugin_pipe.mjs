// Makes one call through the plugin's Child for each line of input, and prints how it ended.
import { createInterface } from "node:readline";

// The gateway's Node has this; the machine's own may be older.
Promise.withResolvers ??= () => {
  const parts = {};
  return Object.assign(parts, { promise: new Promise((resolve, reject) => Object.assign(parts, { resolve, reject })) });
};

const [folder, frameBytes, ...command] = process.argv.slice(2);
const { Child } = await import(`${folder}/child.js`);
const { default: settings } = await import(`${folder}/settings.js`);
const child = new Child({ ...settings, command, frameBytes: Number(frameBytes) }, () => {});
const services = {
  echo: (params) => params,
  fail({ length }) {
    throw new Error("x".repeat(length));
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const { method, params, repeatable } = JSON.parse(line);
  const outcome = await child.call(method, params, { services, repeatable }).then(
    (result) => ({ result }),
    (error) => ({ error: error.name }),
  );
  console.log(JSON.stringify({ ...outcome, memory: process.memoryUsage.rss() }));
}
await child.stop();
