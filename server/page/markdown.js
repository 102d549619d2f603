// The Markdown that models write, as DOM nodes. Their text only ever becomes text nodes: never a tag, an
// attribute, a link or an image.

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const ITEM = /^ ?(?:[-*+]|(\d{1,9})[.)]) +/;
const SPAN = /`([^`\n]+)`|\*\*([^*\n]+)\*\*|(?<![\w*])\*(?! )([^*\n]+)(?<! )\*(?![\w*])/g;
const KINDS = [["heading", /^#{1,6} /], ["rule", /^(-{3,}|\*{3,})\s*$/], ["list", ITEM], ["quote", /^>/], ["table", /^\|/]];

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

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
      open = null;
    } else {
      const plain = open?.kind === "list" && line.startsWith(" ") ? "list" : "paragraph";
      const kind = KINDS.find(([, pattern]) => pattern.test(line))?.[0] ?? plain;
      if (open?.kind !== kind || kind === "heading") blocks.push((open = { kind, lines: [] }));
      open.lines.push(line);
    }
  }
  return blocks;
}

function inline(tag, text) {
  const node = element(tag, { dir: "auto" });
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    const [whole, code, strong, em] = match;
    const span = code ? element("code", {}, code) : inline(strong ? "strong" : "em", strong ?? em);
    node.append(text.slice(end, match.index), span);
    end = match.index + whole.length;
  }
  node.append(text.slice(end));
  return node;
}

function code({ language, lines }) {
  const body = element("code", {}, lines.join("\n"));
  const copy = element("button", { type: "button" }, "Copy");
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(body.textContent);
      copy.textContent = "Copied";
    } catch { // plain HTTP has no clipboard, except on localhost
      getSelection().selectAllChildren(body);
      copy.textContent = "Selected";
    }
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  };
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, body));
}

function list({ lines }) {
  const first = ITEM.exec(lines[0])[1];
  const items = [];
  for (const line of lines) {
    if (ITEM.test(line)) items.push(line.replace(ITEM, ""));
    else items.push(`${items.pop()}\n${line}`);
  }
  return element(first ? "ol" : "ul", first ? { start: first } : {}, ...items.map((item) => inline("li", item)));
}

function table({ lines }) {
  if (!/^[|:\s]*-[-|:\s]*$/.test(lines[1] ?? "")) return inline("p", lines.join("\n"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split("|");
    return element("tr", {}, ...cells.map((cell) => inline(tag, cell.trim())));
  };
  return element("table", {}, row(lines[0], "th"), ...lines.slice(2).map((line) => row(line, "td")));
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
