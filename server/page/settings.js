// The system prompt, the sampling fields and the API key.

import { $ } from "./dom.js";
import { load, store } from "./storage.js";

const system = $("settings").elements.system;
const numbers = [...$("settings").querySelectorAll("[inputmode]")];

export const key = () => $("key").value.trim();
export const systemMessages = () => (system.value.trim() ? [{ role: "system", content: system.value }] : []);

// A setting left empty is not sent, so the model's own default holds.
export function sampling() {
  const filled = numbers.filter((field) => field.value.trim());
  return Object.fromEntries(filled.map((field) => [field.name, numberIn(field)]));
}

// If not, it shows which one is wrong.
export function settingsAreValid() {
  for (const field of numbers) check(field);
  if ($("settings").checkValidity()) return true;
  showSettings(true);
  return $("settings").reportValidity();
}

export function showSettings(open) {
  $("settings").hidden = !open;
  $("toggle").ariaExpanded = String(open);
}

// A fraction has a point or a comma. A whole number has neither, since 1,000 and 1.000 can each be read two ways.
function numberIn(field) {
  const text = field.value.normalize("NFKC").trim();
  const shape = field.inputMode === "decimal" ? /^(\d+[.,]?\d*|[.,]\d+)$/ : /^-?\d{1,15}$/;
  return shape.test(text) ? Number(text.replace(",", ".")) : NaN;
}

function check(field) {
  const { min, max } = field.dataset, number = numberIn(field);
  const fits = !field.value.trim() || (number >= (min ?? -Infinity) && number <= (max ?? Infinity));
  const whole = `a whole number${min ? ` from ${min} up` : ""}, in at most 15 digits`;
  const wanted = field.inputMode === "decimal" ? `a number from ${min} to ${max}` : whole;
  field.setCustomValidity(fits ? "" : `Enter ${wanted}.`);
}

function remember(field, storage) {
  const name = field.name || field.id;
  field.value = load(storage, name) ?? "";
  field.addEventListener("input", () => store(storage, name, field.value));
}

for (const field of [system, ...numbers]) remember(field, "localStorage");
remember($("key"), "sessionStorage");
for (const field of numbers) field.oninput = () => check(field);
$("toggle").onclick = () => showSettings($("settings").hidden);
$("settings").onsubmit = (event) => event.preventDefault();
