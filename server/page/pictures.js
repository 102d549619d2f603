// The pictures that wait to go with the next message: chosen, pasted or dropped.

import { element } from "./markdown.js";
import { Refusal } from "./server.js";

const MOST_MIB = 20;
const $ = (id) => document.getElementById(id);

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name, title: name });

function read(file) {
  return new Promise((done, fail) => {
    const refuse = (why) => fail(new Refusal(`${file.name} ${why}.`));
    if (!$("files").accept.split(",").includes(file.type)) return refuse("is not a JPEG, PNG, WebP or GIF");
    if (file.size > MOST_MIB * 2 ** 20) return refuse(`is larger than ${MOST_MIB} MiB`);
    const reader = new FileReader();
    reader.onload = () => done({ name: file.name, url: reader.result });
    reader.onerror = () => refuse("cannot be read");
    reader.readAsDataURL(file);
  });
}

export class Attachments {
  #pictures = [];
  #complain;

  constructor(complain) {
    this.#complain = complain;
    $("attach").onclick = () => $("files").click();
    $("files").onchange = () => {
      this.#add([...$("files").files]);
      $("files").value = ""; // so that the same file can be chosen again
    };
    // A spreadsheet copies its cells as text and as a picture, and the text is what is meant.
    document.onpaste = (event) => {
      const { files, types } = event.clipboardData;
      if (!types.includes("text/html") || !types.includes("text/plain")) this.#catch(event, files);
    };
    document.ondrop = (event) => this.#catch(event, event.dataTransfer.files);
    document.ondragover = (event) => {
      if (!$("attach").hidden && event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
  }

  get waiting() {
    return this.#pictures.length > 0;
  }

  take() {
    const pictures = this.#pictures;
    this.#show([]);
    return pictures;
  }

  putBack(pictures) {
    this.#show([...pictures, ...this.#pictures]);
  }

  #catch(event, files) {
    if ($("attach").hidden || !files.length) return;
    event.preventDefault();
    this.#add([...files]);
  }

  async #add(files) {
    $("problem").hidden = true;
    for (const file of files) {
      await read(file).then((picture) => this.#show([...this.#pictures, picture]), this.#complain);
    }
    $("message").focus();
  }

  #show(pictures) {
    this.#pictures = pictures;
    const entries = pictures.map((picture) => {
      const onclick = () => {
        this.#show(pictures.filter((other) => other !== picture));
        $("message").focus();
      };
      const remove = element("button", { type: "button", ariaLabel: `Remove ${picture.name}`, onclick }, "×");
      return element("li", {}, thumbnail(picture), remove);
    });
    $("attached").replaceChildren(...entries);
  }
}
