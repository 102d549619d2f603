// One message and its reply, on the screen and as the server takes them.

import { copyButton, element } from "./dom.js";
import { render } from "./markdown.js";
import { thumbnail } from "./images.js";

export class Turn {
  #frame = 0;
  #thoughts = element("p", { dir: "auto" });
  #details = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thoughts);
  #answer = element("div", { className: "answer" });
  #question = element("article", { className: "user", ariaLabel: "You", dir: "auto" });
  #reply = element("article", { ariaLabel: "Model", ariaBusy: "true" }, this.#details, this.#answer);

  // Its public fields are what is stored. The note stands until `end` gives the true one.
  constructor({ text, images, answer = "", reasoning = "", finish = null, note = "Cut short." }) {
    Object.assign(this, { text, images, answer, reasoning, finish, note });
    const shown = images.filter(({ url }) => url).map(thumbnail);
    if (shown.length) this.#question.append(element("div", { className: "images" }, ...shown));
    this.#question.append(...storageNotes(images).map(noted), text);
  }

  get nodes() {
    return [this.#question, this.#reply];
  }

  get answered() {
    return Boolean(this.answer || this.reasoning || this.finish);
  }

  get asked() {
    const parts = this.images.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, { type: "text", text: this.text }] : this.text };
  }

  // It is drawn at most once a frame, however fast the chunks come.
  add({ delta, finish_reason }) {
    this.answer += delta.content ?? "";
    this.reasoning += delta.reasoning_content ?? "";
    this.finish = finish_reason;
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  end(note) {
    this.note = note;
    if (note) this.#reply.append(noted(note));
    if (this.answer) this.#reply.append(copyButton(this.answer));
    this.#reply.ariaBusy = "false";
    this.#draw();
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.#details.hidden = !this.reasoning;
    this.#thoughts.textContent = this.reasoning.trim();
    render(this.#answer, this.answer);
  }
}

const noted = (text) => element("p", { className: "note" }, text);

export function storageNotes(images) {
  return images.flatMap(({ name, url, reduced }) => {
    if (!url) return `${name} was lost in the reload, for lack of room.`;
    return reduced ? `${name} was made smaller to last over the reload.` : [];
  });
}
