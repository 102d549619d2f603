// The images that wait to go with the next message: chosen, pasted or dropped.

import { $, element } from "./dom.js";
import { Refusal } from "./server.js";

const MAX_MIB = 20;
const SIGNATURES = { jpeg: /^\xff\xd8\xff/, png: /^\x89PNG/, webp: /^RIFF.{4}WEBP/s, gif: /^GIF8/ };
// A tab's storage holds about 5 MB. Of an image above this size, it gets a copy that fits in this square.
const STORED_BYTES = 400_000, STORED_PIXELS = 1280;

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name, title: name });

// An image is { name, url }, and `small` if it is too large to store. Its content says what it is, not its name.
async function read(file) {
  const refuse = (why) => Promise.reject(new Refusal(`${file.name} ${why}.`));
  if (file.size > MAX_MIB * 2 ** 20) return refuse(`is larger than ${MAX_MIB} MiB`);
  const bytes = new Uint8Array(await file.arrayBuffer().catch(() => refuse("cannot be read")));
  const start = String.fromCharCode(...bytes.subarray(0, 12));
  const kind = Object.keys(SIGNATURES).find((each) => SIGNATURES[each].test(start));
  if (!kind) return refuse("is not a JPEG, PNG, WebP or GIF");
  const blob = new Blob([bytes], { type: `image/${kind}` });
  const bitmap = await createImageBitmap(blob).catch(() => refuse("is damaged or cut short"));
  const small = file.size > STORED_BYTES ? reduced(bitmap) : undefined;
  bitmap.close();
  return { name: file.name, url: await dataUrl(blob), small };
}

function dataUrl(blob) {
  return new Promise((done) => {
    const reader = new FileReader();
    reader.onload = () => done(reader.result);
    reader.readAsDataURL(blob);
  });
}

function reduced(bitmap) {
  const scale = Math.min(1, STORED_PIXELS / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height); // a JPEG has no transparency
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.85);
}

export class Attachments {
  #images = [];
  #complain;

  // `complain` shows a text, or with an empty one takes the last away.
  constructor(complain) {
    this.#complain = complain;
    $("attach").onclick = () => $("files").click();
    $("files").onchange = () => {
      this.#add([...$("files").files]);
      $("files").value = ""; // so that the same file can be chosen again
    };
    // A spreadsheet copies its cells as text and as an image, and the text is what is meant.
    document.onpaste = (event) => {
      const { files, types } = event.clipboardData;
      if (!types.includes("text/html") || !types.includes("text/plain")) this.#catch(event, files);
    };
    document.ondrop = (event) => this.#catch(event, event.dataTransfer.files);
    document.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault(); // or the browser would open the file
    };
  }

  get waiting() {
    return this.#images;
  }

  take() {
    const images = this.#images;
    this.#show([]);
    return images;
  }

  putBack(images) {
    this.#show([...images, ...this.#images]);
  }

  #catch(event, files) {
    if (!files.length) return;
    event.preventDefault();
    if ($("attach").hidden) this.#complain("This model takes only text.");
    else this.#add([...files]);
  }

  async #add(files) {
    const refusals = [];
    for (const file of files) {
      const image = await read(file).catch((error) => void refusals.push(error.message));
      if (image) this.#show([...this.#images, image]);
    }
    this.#complain(refusals.join("\n"));
    $("message").focus();
  }

  #show(images) {
    this.#images = images;
    const entries = images.map((image) => {
      const onclick = () => {
        this.#show(images.filter((other) => other !== image));
        $("message").focus();
      };
      const remove = element("button", { type: "button", ariaLabel: `Remove ${image.name}`, onclick }, "×");
      return element("li", {}, thumbnail(image), remove);
    });
    $("attached").replaceChildren(...entries);
  }
}
