// The conversation: what is typed, sent, stopped and kept.

import { $ } from "./dom.js";
import { Attachments } from "./images.js";
import { chunks } from "./server.js";
import { key, sampling, settingsAreValid, systemMessages } from "./settings.js";
import { Status } from "./status.js";
import { loadChat, storeChat } from "./storage.js";
import { Turn, storageNotes } from "./turn.js";

const status = new Status();
const attachments = new Attachments((problem) => status.say(problem));
const view = $("scroller"), box = $("message");

let turns = []; // the last may be in progress
let running = null; // then this is its AbortController
let following = true; // whether the view keeps to the end
let scrolledTo = 0;
let pressed = null; // what the button said when the pointer went down on it

async function send(turn) {
  const earlier = turns.flatMap(({ asked, answer }) => [asked, { role: "assistant", content: answer }]);
  const request = { messages: [...systemMessages(), ...earlier, turn.asked], ...sampling() };
  show(turn);
  status.say("");
  setRunning(new AbortController());
  const { signal } = running;
  try {
    const model = await status.identify(signal), showUsage = status.measure(signal);
    for await (const chunk of chunks({ model, ...request }, key(), signal)) {
      if (chunk.choices.length) turn.add(chunk.choices[0]);
      if (chunk.usage) showUsage(chunk.usage);
    }
    turn.end(turn.finish === "length" ? "The reply reached its limit of tokens." : "");
  } catch (error) {
    turn.end(signal.aborted ? "Stopped." : "Cut short.");
    if (!signal.aborted) status.fail(withFileName(error));
  }
  setRunning(null);
  if (!turn.answered) takeBack(turn);
}

// The server knows an image only by its number.
function withFileName(error) {
  const images = turns.flatMap((turn) => turn.images).filter(({ url }) => url);
  const [start, number] = /^Image (\d+)/.exec(error.message) ?? [];
  if (images[number - 1]) error.message = images[number - 1].name + error.message.slice(start.length);
  return error;
}

function show(turn) {
  turns.push(turn);
  $("turns").append(...turn.nodes);
  following = true;
}

// Nothing came of it, so the message goes back to be sent again.
function takeBack(turn) {
  turns = turns.filter((other) => other !== turn);
  for (const node of turn.nodes) node.remove();
  write([turn.text, box.value].filter(Boolean).join("\n"));
  attachments.putBack(turn.images);
}

function submit() {
  const text = box.value;
  if (running || !(text.trim() || attachments.waiting.length) || !settingsAreValid()) return;
  write("");
  send(new Turn({ text, images: attachments.take() }));
}

function setRunning(controller) {
  running?.abort();
  running = controller;
  $("send").textContent = running ? "Stop" : "Send";
  $("send").classList.toggle("stop", Boolean(running));
}

function write(text) {
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
  follow();
}

function follow() {
  if (following) view.scrollTop = view.scrollHeight;
}

function keep() {
  storeChat({ turns, draft: { text: box.value, images: attachments.waiting } });
}

function restore() {
  const { turns: stored, draft } = loadChat();
  write(draft.text);
  attachments.putBack(draft.images);
  for (const turn of stored.map((each) => new Turn(each))) {
    show(turn);
    turn.end(turn.note);
    if (!turn.answered) takeBack(turn);
  }
  const waiting = attachments.take();
  attachments.putBack(waiting.filter(({ url }) => url));
  status.say(storageNotes(waiting).join("\n"));
}

// One button sends and stops. The second click of a double click, and a press that the reply's end overtook,
// were meant for what it said before.
$("send").onpointerdown = () => (pressed = $("send").textContent);
$("send").onclick = (event) => {
  event.preventDefault();
  const stale = event.detail > 1 || (event.detail === 1 && pressed !== $("send").textContent);
  box.focus();
  if (stale) return;
  if (running) running.abort();
  else submit();
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  submit();
};
box.oninput = window.onresize = () => write(box.value);
box.onkeydown = (event) => {
  // An input method's Enter chooses a character, and a phone has no Shift to make a new line with.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || composing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  if (!event.repeat) submit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
$("clear").onclick = () => {
  running?.abort();
  turns = [];
  $("turns").replaceChildren();
  status.clear();
  keep();
  box.focus();
};

// Only scrolling up leaves the end: a reply that grows, or a view that shrinks, does not.
view.onscroll = () => {
  const below = view.scrollHeight - view.scrollTop - view.clientHeight;
  if (view.scrollTop < scrolledTo && below > 1) following = false;
  else if (below < 40) following = true;
  scrolledTo = view.scrollTop;
};
$("turns").onclick = (event) => {
  if (event.target.localName === "summary") following = false; // reasoning is opened to be read
};
const resizes = new ResizeObserver(follow);
for (const node of [view, $("turns")]) resizes.observe(node);

window.onpagehide = document.onvisibilitychange = keep;
window.onfocus = () => running || status.check(); // the user may have been away to restart the server
$("key").onchange = () => status.check();

restore();
status.check();
