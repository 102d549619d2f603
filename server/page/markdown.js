// The Markdown that models write, as DOM nodes. Their text only ever becomes text nodes: never a tag, an
// attribute, a link or an image.

import { copyButton, element } from "./dom.js";
import { CODE_SPAN, inline } from "./inline.js";

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const ITEM = /^(?<indent>[ \t]*)(?:(?<bullet>[-*+])|(?<number>\d{1,9})[.)]) +/;
const CELL_PART = new RegExp(`${CODE_SPAN.source}|\\\\?.`, "g"); // a bar in a code span, or escaped, ends no cell
const KINDS = Object.entries({
  heading: /^#{1,6} /, rule: /^(-{3,}|\*{3,})\s*$/, list: ITEM, quote: /^>( |$)/, table: /^\|/,
});

// Blocks that have not changed keep their nodes, so a selection in them outlives the stream.
export function render(parent, text) {
  const blocks = split(text);
  blocks.forEach((block, index) => {
    const old = parent.children[index], source = JSON.stringify(block);
    if (old?.source === source) return;
    const node = Object.assign(BUILDERS[block.kind](block), { source });
    if (old) old.replaceWith(node);
    else parent.append(node);
  });
  while (parent.children.length > blocks.length) parent.lastChild.remove();
}

// A fence that is still open counts as closed at the end, since the rest may be on its way.
function split(text) {
  const blocks = [];
  let open = null;
  for (const line of text.split(/\r?\n/)) {
    const fence = FENCE.exec(line);
    if (open?.kind === "code") {
      if (fence?.[2].startsWith(open.fence) && !fence[3].trim()) open = null;
      else open.lines.push(line.slice(Math.min(open.indent, line.search(/[^ ]|$/))));
    } else if (fence) {
      open = { kind: "code", indent: fence[1].length, fence: fence[2], language: fence[3].trim(), lines: [] };
      blocks.push(open);
    } else if (!line.trim()) {
      if (open?.kind !== "list") open = null;
    } else {
      const plain = open?.kind === "list" && /^[ \t]/.test(line) ? "list" : "paragraph";
      const kind = KINDS.find(([, pattern]) => pattern.test(line))?.[0] ?? plain;
      if (open?.kind !== kind || kind === "heading") blocks.push((open = { kind, lines: [] }));
      open.lines.push(line);
    }
  }
  return blocks;
}

function code({ language, lines }) {
  const text = lines.join("\n");
  const caption = element("figcaption", {}, element("span", {}, language), copyButton(text));
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, element("code", {}, text)));
}

// Every item shows the number that the model wrote, and is nested by its indent.
function list({ lines }) {
  const items = [];
  for (const line of lines) {
    const match = ITEM.exec(line);
    if (match) items.push({ ...match.groups, text: line.slice(match[0].length) });
    else items.at(-1).text += `\n${line.trimStart()}`;
  }
  const root = element("div", {}), outer = []; // the items that the next one may be inside
  for (const { indent, bullet, number, text } of items) {
    const depth = indent.replaceAll("\t", "    ").length, tag = number ? "ol" : "ul";
    while (outer.length && depth < outer.at(-1).depth + 2) outer.pop();
    const parent = outer.at(-1)?.node ?? root, node = inline("li", text);
    if (parent.lastChild?.localName !== tag) parent.append(element(tag, number ? { start: number } : {}));
    if (number) node.value = number;
    if (bullet === "+") node.className = "plus"; // it may be a sum, or a diff
    parent.lastChild.append(node);
    outer.push({ depth, node });
  }
  return root;
}

function table({ lines }) {
  if (!/^[|:\s]*-[-|:\s]*$/.test(lines[1] ?? "")) return inline("p", lines.join("\n"));
  const row = (line, tag) => element("tr", {}, ...cells(line).map((cell) => inline(tag, cell)));
  return element("table", {}, row(lines[0], "th"), ...lines.slice(2).map((line) => row(line, "td")));
}

function cells(line) {
  const texts = [""];
  for (const [part] of line.trim().slice(1).matchAll(CELL_PART)) {
    if (part === "|") texts.push("");
    else texts[texts.length - 1] += part.replaceAll("\\|", "|");
  }
  if (!texts.at(-1)) texts.pop();
  return texts.map((text) => text.trim());
}

const BUILDERS = {
  code,
  list,
  table,
  rule: () => element("hr", {}),
  heading: ({ lines }) => inline("h3", lines[0].replace(/^#+ /, "")),
  quote: ({ lines }) => inline("blockquote", lines.map((line) => line.replace(/^> ?/, "")).join("\n")),
  paragraph: ({ lines }) => inline("p", lines.join("\n")),
};
