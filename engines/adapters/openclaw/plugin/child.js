// The one Python child, and calls to it and from it. wire.py describes the frames.
import { spawn } from "node:child_process";

const DEADLINE_MS = 15 * 60_000; // longer than any of the host's own
const ERROR_LENGTH = 1000; // so that an error always fits in a frame

const failure = (name, message) => Object.assign(new Error(message), { name });

function parsed(line) {
  try {
    return JSON.parse(line);
  } catch {
    return {};
  }
}

export class Child {
  #settings;
  #log;
  #running = null;
  #lastId = 0;

  constructor(settings, log) {
    this.#settings = settings;
    this.#log = log;
  }

  /** `services` are what Python may call meanwhile. A `repeatable` call outlives one child's death. */
  async call(method, params, { services = {}, signal, repeatable = false } = {}) {
    try {
      return await this.#call(method, params, services, signal);
    } catch (error) {
      if (error.name !== "ChildExited" || !repeatable) throw error;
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
    const { command, variables, passedVariables } = this.#settings;
    const passed = Object.entries(process.env).filter(([name]) => name.match(passedVariables));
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
    const tooLong = `Python wrote over ${this.#settings.frameBytes} bytes in a line.`;
    const lost = () => this.#failAll(running, "LimitExceeded", tooLong);
    this.#eachLine(child.stdout, (line) => this.#receive(running, line), lost);
    this.#eachLine(child.stderr, this.#log, () => this.#log(tooLong));
    for (const handle of [child, child.stdin, child.stdout, child.stderr]) handle.unref();
    return running;
  }

  // Not `readline`, which also splits at U+2028, and keeps a line of any length.
  #eachLine(stream, take, refuse) {
    let parts = []; // null while the rest of a refused line goes by
    let size = 0;
    const add = (part) => {
      size += part.length;
      if (size <= this.#settings.frameBytes) return void parts.push(part);
      if (parts) refuse();
      parts = null;
    };
    stream.on("data", (chunk) => {
      for (let end; (end = chunk.indexOf(10)) >= 0; chunk = chunk.subarray(end + 1)) {
        add(chunk.subarray(0, end));
        if (parts) take(Buffer.concat(parts).toString());
        [parts, size] = [[], 0];
      }
      add(chunk);
    });
  }

  // Nothing here may throw: it would end the gateway.
  #receive(running, line) {
    // A wrapper or a site hook may print before Python has the pipe to itself.
    if (!line.startsWith("{")) return this.#log("InvalidFrame: Python wrote a line that is not a JSON object.");
    const { id, within, method, params, result, error } = parsed(line);
    const named = Number.isSafeInteger(id);
    if (named && typeof method === "string") {
      this.#serve(running, id, running.calls.get(within), method, params);
    } else if (typeof error?.type === "string" && typeof error.message === "string") {
      if (!named) return this.#failAll(running, error.type, error.message);
      this.#log(`${error.type}: ${error.message}`);
      running.calls.get(id)?.reject(failure(error.type, error.message));
    } else if (named && result !== undefined) {
      running.calls.get(id)?.resolve(result);
    } else {
      this.#failAll(running, "InvalidFrame", "Python wrote neither a call nor an answer. Install again.");
    }
  }

  /** A frame is lost, and any call may have been waiting for it. */
  #failAll(running, name, message) {
    this.#log(`${name}: ${message}`);
    for (const [id, call] of running.calls) {
      this.#send(running, { cancel: id });
      call.reject(failure(name, message));
    }
  }

  async #serve(running, id, call, method, params) {
    try {
      if (!call || !Object.hasOwn(call.services, method)) throw new Error("it is not offered now");
      this.#send(running, { id, result: (await call.services[method](params)) ?? null });
    } catch (error) {
      this.#send(running, { id, error: String(error?.message).slice(0, ERROR_LENGTH) });
    }
  }

  #send(running, frame) {
    const line = JSON.stringify(frame);
    const [size, limit] = [Buffer.byteLength(line), this.#settings.frameBytes];
    if (size > limit) throw failure("LimitExceeded", `A frame has ${size} bytes, and the limit is ${limit}.`);
    running.process.stdin.write(`${line}\n`);
  }
}
