// What the page says of the server: its model, the figures, and what has gone wrong.

import { $ } from "./dom.js";
import { Refusal, models, poolUsage } from "./server.js";
import { key, showSettings } from "./settings.js";
import { load, store } from "./storage.js";

const POLL_MS = 500, RETRY_MS = 2000, PATIENCE_MS = 10_000;
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const count = (number) => number.toLocaleString("en");

// The choice outlasts a reload. If the server has lost that adapter it stays chosen, and is refused by name.
function offer(names) {
  const menu = $("adapter");
  const chosen = menu.options.length ? menu.value : load("sessionStorage", "adapter") ?? "";
  const values = [...new Set(["", ...names, chosen])];
  menu.onchange = () => store("sessionStorage", "adapter", menu.value);
  menu.hidden = values.length === 1;
  if (String(values) === String([...menu.options].map((each) => each.value))) return;
  menu.replaceChildren(...values.map((name) => new Option(name || "No adapter", name, false, name === chosen)));
}

export class Status {
  #model = null;
  #lost = false; // the last word from the server was a fault that its answering again disproves
  #retry = 0;
  #asking = null; // the AbortController of the check in progress
  #cleared = 0; // how often the figures were, so that a late answer does not bring one back

  // Returns the name to ask for.
  // What was said of a server that has since come back, or has been restarted, no longer holds.
  async identify(signal) {
    const [model, ...adapters] = await models(key(), signal).catch((error) => {
      this.#lost ||= error.name !== "AbortError";
      throw error;
    });
    const before = this.#model ?? model;
    const stale = this.#lost || before.created !== model.created || before.id !== model.id;
    [this.#model, this.#lost] = [model, false];
    if (stale) this.clear();
    $("model").title = model.id;
    $("model").textContent = model.id.split("/").findLast(Boolean);
    $("attach").hidden = !model.input_modalities?.includes("image");
    offer(adapters.map((each) => each.id));
    return $("adapter").value || model.id;
  }

  async check() {
    this.#asking?.abort();
    const { signal } = (this.#asking = new AbortController());
    try {
      await this.identify(AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]));
      if (this.#retry) this.#checkSoon();
    } catch (error) {
      if (!signal.aborted) this.fail(error);
    }
  }

  // A server that is loading its model answers 503, and one that has failed may be restarted.
  fail(error) {
    const answered = error instanceof Refusal;
    this.say(answered ? error.message : "The server cannot be reached.");
    this.#lost ||= !answered || error.status === 401;
    if (this.#lost) $("model").textContent = "Not connected";
    if ((this.#lost && error.status !== 401) || error.status >= 500) this.#checkSoon();
    if (error.status === 401) {
      showSettings(true);
      $("key").focus();
    }
  }

  say(problem) {
    Object.assign($("problem"), { textContent: problem, hidden: !problem });
    if (problem || this.#lost) return;
    clearTimeout(this.#retry);
    this.#retry = 0;
  }

  clear() {
    this.#cleared += 1;
    for (const id of ["speed", "context", "reused", "pool"]) $(id).textContent = "–";
    this.say("");
  }

  // Returns a function for each chunk's usage. The speed is counted from the first chunk, so that it leaves out
  // the queue and the prompt.
  measure(signal) {
    let first = null;
    $("speed").textContent = "–";
    this.#watchPool(signal);
    return (usage) => {
      const now = performance.now();
      first ??= { now, tokens: usage.completion_tokens };
      const speed = ((usage.completion_tokens - first.tokens) * 1000) / (now - first.now);
      if (speed > 0 && speed < Infinity) $("speed").textContent = `${speed.toFixed(1)} tok/s`;
      $("context").textContent = [usage.total_tokens, this.#model.max_model_len].filter(Boolean).map(count).join(" / ");
      $("reused").textContent = `${count(usage.prompt_tokens_details?.cached_tokens ?? 0)} tokens`;
    };
  }

  // Until once after the reply has ended.
  async #watchPool(signal) {
    const cleared = this.#cleared;
    for (let last = false; !last; await sleep(POLL_MS)) {
      last = signal.aborted;
      const share = await poolUsage(key(), AbortSignal.timeout(PATIENCE_MS)).catch(() => NaN);
      if (Number.isNaN(share) || cleared !== this.#cleared) return;
      $("pool").textContent = `${(100 * share).toFixed(1)}%`;
    }
  }

  #checkSoon() {
    clearTimeout(this.#retry);
    this.#retry = setTimeout(() => this.check(), RETRY_MS);
  }
}
