// The conversation, the settings and the figures.

import { element, render } from "./markdown.js";
import { Attachments, thumbnail } from "./pictures.js";
import { Refusal, chunks, firstModel, poolUsage } from "./server.js";

const POLL_MS = 500;
const $ = (id) => document.getElementById(id);
const fields = [...$("settings").querySelectorAll("[name]")];
const key = () => $("key").value.trim();
const attachments = new Attachments(complain);

let model = null;
let history = [];
let running = null; // the AbortController of the reply in progress

// One reply on the screen. It is drawn at most once a frame, however fast its chunks come.
class Reply {
  text = "";
  reasoning = "";
  finish = null;
  #frame = 0;
  #thoughts = element("p", { dir: "auto" });
  #details = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thoughts);
  #answer = element("div", { className: "answer" });
  node = element("article", { ariaLabel: "Model", ariaBusy: "true" }, this.#details, this.#answer);

  add({ delta, finish_reason }) {
    this.text += delta.content ?? "";
    this.reasoning += delta.reasoning_content ?? "";
    this.finish = finish_reason;
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  end(note) {
    if (note) this.node.append(element("p", { className: "note" }, note));
    this.node.ariaBusy = "false";
    this.#draw();
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const view = $("scroller"), following = view.scrollHeight - view.scrollTop - view.clientHeight < 80;
    this.#details.hidden = !this.reasoning;
    this.#thoughts.textContent = this.reasoning.trim();
    render(this.#answer, this.text);
    if (following) view.scrollTop = view.scrollHeight;
  }
}

// The speed is counted from the first chunk, so that it leaves out the queue and the prompt.
function figures() {
  let first = null;
  return (usage) => {
    const now = performance.now(), count = (number) => number.toLocaleString("en");
    first ??= { now, tokens: usage.completion_tokens };
    const speed = ((usage.completion_tokens - first.tokens) * 1000) / (now - first.now);
    if (speed > 0 && speed < Infinity) $("speed").textContent = `${speed.toFixed(1)} tok/s`;
    $("context").textContent = [usage.total_tokens, model.max_model_len].filter(Boolean).map(count).join(" / ");
    $("reused").textContent = `${count(usage.prompt_tokens_details?.cached_tokens ?? 0)} tokens`;
  };
}

async function watchPool(signal) {
  for (let last = false; !last; await new Promise((wake) => setTimeout(wake, POLL_MS))) {
    last = signal.aborted;
    const share = await poolUsage(key()).catch(() => NaN);
    if (Number.isNaN(share)) return;
    $("pool").textContent = `${(100 * share).toFixed(1)}%`;
  }
}

// A setting left empty is not sent, so the model's own default holds.
function request(messages) {
  const { system, ...numbers } = Object.fromEntries(
    fields.filter((field) => field.value.trim()).map(({ name, type, value }) => [name, type === "number" ? +value : value]),
  );
  return { model: model.id, messages: [...(system ? [{ role: "system", content: system }] : []), ...messages], ...numbers };
}

async function send(text, pictures) {
  const parts = [...pictures.map(({ url }) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const asked = { role: "user", content: pictures.length ? parts : text };
  const turns = history, reply = new Reply(), show = figures();
  const question = element("article", { className: "user", ariaLabel: "You", dir: "auto" }, text);
  if (pictures.length) question.prepend(element("div", { className: "pictures" }, ...pictures.map(thumbnail)));
  $("turns").append(question, reply.node);
  $("scroller").scrollTop = $("scroller").scrollHeight;
  setRunning(new AbortController());
  const { signal } = running;
  try {
    await identify();
    watchPool(signal);
    for await (const chunk of chunks(request([...turns, asked]), key(), signal)) {
      if (chunk.choices.length) reply.add(chunk.choices[0]);
      if (chunk.usage) show(chunk.usage);
    }
    reply.end(reply.finish === "length" && "The reply reached its limit of tokens.");
  } catch (error) {
    reply.end(signal.aborted ? "Stopped." : "Cut short.");
    if (!signal.aborted) complain(error);
  }
  setRunning(null);
  if (reply.text || reply.reasoning || reply.finish) {
    turns.push(asked, { role: "assistant", content: reply.text });
  } else if (turns === history) { // nothing came of it, so the message goes back to be sent again
    question.remove();
    reply.node.remove();
    write([text, $("message").value].filter(Boolean).join("\n"));
    attachments.putBack(pictures);
  }
}

function setRunning(controller) {
  running?.abort();
  running = controller;
  $("send").textContent = running ? "Stop" : "Send";
  $("send").classList.toggle("stop", Boolean(running));
}

function write(text) {
  const box = $("message");
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

async function identify() {
  model = await firstModel(key());
  $("model").title = model.id;
  $("model").textContent = model.id.split("/").findLast(Boolean);
  $("attach").hidden = !model.input_modalities?.includes("image");
  $("problem").hidden = true;
}

function complain(error) {
  $("problem").hidden = false;
  $("problem").textContent = error instanceof Refusal ? error.message : "The server cannot be reached.";
  if (!model) $("model").textContent = "Not connected";
  if (error.status === 401) {
    if (!key()) $("problem").textContent = "This server needs an API key.";
    showSettings(true);
    $("key").focus();
  }
}

// A server that is loading its model answers 503.
function connect() {
  identify().catch((error) => {
    complain(error);
    if (error.status !== 401) setTimeout(connect, 4 * POLL_MS);
  });
}

function showSettings(open) {
  $("settings").hidden = !open;
  $("toggle").ariaExpanded = String(open);
}

// A browser may refuse its storage, and then nothing is remembered.
function remember(field, storage) {
  const name = `nybble.${field.name || field.id}`;
  try {
    field.value = window[storage].getItem(name) ?? "";
    field.addEventListener("input", () => window[storage].setItem(name, field.value));
  } catch {}
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("message").value;
  if (running) {
    running.abort();
  } else if (!$("settings").checkValidity()) {
    showSettings(true);
    $("settings").reportValidity();
  } else if (text.trim() || attachments.waiting) {
    write("");
    $("message").focus();
    send(text, attachments.take());
  }
};
$("message").oninput = window.onresize = () => write($("message").value);
$("message").onkeydown = (event) => {
  // An input method's Enter chooses a character, and a phone has no Shift to make a new line with.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || composing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!running) $("composer").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
$("clear").onclick = () => {
  running?.abort();
  history = [];
  $("turns").replaceChildren();
  $("problem").hidden = true;
  $("message").focus();
};
$("toggle").onclick = () => showSettings($("settings").hidden);
$("settings").onsubmit = (event) => event.preventDefault();
$("key").onchange = connect;

for (const field of fields) remember(field, "localStorage");
remember($("key"), "sessionStorage");
connect();
