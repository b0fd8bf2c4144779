// The one Python child, and calls to it and from it. wire.py describes the frames.
import { spawn } from "node:child_process";

const DEADLINE_MS = 15 * 60_000; // longer than any of the host's own
// The gateway's environment holds its keys, so the child gets only what it needs to run.
const HARMLESS = /^(PATH|HOME|LANG|LC_\w+|TZ|TMPDIR|XDG_\w+|PYTHONPATH|SSL_CERT_(FILE|DIR)|HF_HOME)$/;

const failure = (name, message) => Object.assign(new Error(message), { name });

export class Child {
  #settings;
  #log;
  #running = null;
  #lastId = 0;

  constructor(settings, log) {
    this.#settings = settings;
    this.#log = log;
  }

  /** `services` are what Python may call meanwhile. Only an engine's tool is unsafe to repeat. */
  async call(method, params, services = {}, signal = undefined) {
    try {
      return await this.#call(method, params, services, signal);
    } catch (error) {
      if (error.name !== "ChildExited" || method === "useTool") throw error;
      return await this.#call(method, params, services, signal);
    }
  }

  /** Python ends when its input does. */
  async stop() {
    const running = this.#running;
    if (!running) return;
    this.#running = null;
    running.stopped = true;
    running.process.stdin.end();
    const timer = setTimeout(() => running.process.kill("SIGKILL"), 5000);
    await running.ended;
    clearTimeout(timer);
  }

  async #call(method, params, services, signal) {
    signal?.throwIfAborted();
    const running = (this.#running ??= this.#start());
    const id = ++this.#lastId;
    const { promise, resolve, reject } = Promise.withResolvers();
    const abort = () => {
      this.#send(running, { cancel: id });
      reject(signal.reason);
    };
    // This timer is also what keeps Node alive during a call: an idle child does not.
    const timer = setTimeout(() => {
      reject(failure("ChildHung", `Python did not answer ${method}, and was stopped.`));
      running.process.kill("SIGKILL");
    }, DEADLINE_MS);
    running.calls.set(id, { resolve, reject, services });
    signal?.addEventListener("abort", abort);
    try {
      this.#send(running, { id, method, params });
      return await promise;
    } finally {
      clearTimeout(timer);
      running.calls.delete(id);
      signal?.removeEventListener("abort", abort);
    }
  }

  #start() {
    const { command, variables, passVariables } = this.#settings;
    const passed = Object.entries(process.env).filter(
      ([name]) => HARMLESS.test(name) || passVariables.includes(name),
    );
    const env = { ...Object.fromEntries(passed), ...variables };
    const child = spawn(command[0], command.slice(1), { env });
    const { promise: ended, resolve } = Promise.withResolvers();
    const running = { process: child, calls: new Map(), ended, stopped: false };
    const end = (why) => {
      if (this.#running === running) this.#running = null;
      const name = running.stopped ? "ChildStopped" : "ChildExited";
      const error = failure(name, `${command[0]} ended (${why}). See the gateway's log.`);
      if (!running.stopped) this.#log(error.message);
      for (const call of running.calls.values()) call.reject(error);
      resolve();
    };
    child.on("error", (error) => end(error.code));
    child.on("exit", (code, signal) => end(signal ?? code));
    child.stdin.on("error", () => {}); // the exit says why
    this.#eachLine(child.stdout, (line) => this.#receive(running, line));
    this.#eachLine(child.stderr, this.#log);
    for (const handle of [child, child.stdin, child.stdout, child.stderr]) handle.unref();
    return running;
  }

  // Not `readline`, which also splits at U+2028.
  #eachLine(stream, take) {
    const limit = this.#settings.frameBytes;
    let parts = [];
    let size = 0;
    stream.on("data", (chunk) => {
      for (let end; (end = chunk.indexOf(10)) >= 0; chunk = chunk.subarray(end + 1)) {
        if (size + end > limit) this.#log(`LimitExceeded: Python wrote over ${limit} bytes in a line.`);
        else take(Buffer.concat([...parts, chunk.subarray(0, end)]).toString());
        [parts, size] = [[], 0];
      }
      size += chunk.length;
      if (size <= limit) parts.push(chunk);
    });
  }

  #receive(running, line) {
    let id, within, method, params, result, error;
    try {
      ({ id, within, method, params, result, error } = JSON.parse(line));
    } catch {
      return this.#log("InvalidFrame: Python wrote a line that is not a JSON object.");
    }
    if (method) return void this.#serve(running, id, running.calls.get(within), method, params);
    const call = running.calls.get(id);
    if (!error) return call?.resolve(result);
    this.#log(`${error.type}: ${error.message}`);
    call?.reject(failure(error.type, error.message));
  }

  async #serve(running, id, call, method, params) {
    try {
      if (!call || !Object.hasOwn(call.services, method)) throw new Error("it is not offered now");
      this.#send(running, { id, result: (await call.services[method](params)) ?? null });
    } catch (error) {
      this.#send(running, { id, error: String(error?.message) });
    }
  }

  #send(running, frame) {
    const line = JSON.stringify(frame);
    const [size, limit] = [Buffer.byteLength(line), this.#settings.frameBytes];
    if (size > limit) throw failure("LimitExceeded", `A frame has ${size} bytes, and the limit is ${limit}.`);
    running.process.stdin.write(`${line}\n`);
  }
}
