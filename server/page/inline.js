// Code spans and emphasis. Stars are also operators and wildcards, so this is stricter than CommonMark: a pair
// must stand outside whole words, and hold something that reads like a phrase. In doubt, the stars are shown.

import { element } from "./dom.js";

export const CODE_SPAN = /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>[^\n]{0,2000}?[^`\n])\k<ticks>(?!`)/;
const TOKEN = new RegExp(`${CODE_SPAN.source}|\\*+|\\n`, "g");
const TAGS = { "*": ["em"], "**": ["strong"], "***": ["em", "strong"] };
const MAY_PRECEDE = /^$|[\s\p{Ps}\p{Pi}"'—–，。：；！？、]/u;
const MAY_FOLLOW = /^$|[\s\p{Pe}\p{Pf}\p{Pd}"'.,:;!?…，。：；！？、（]/u;
// These scripts put no space between words, so bold may touch them. A single star there is a product.
const UNSPACED = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\p{scx=Thai}]/u;
const LONGEST_PHRASE = 2000;

export function inline(tag, text) {
  const nodes = [];
  let end = 0, openers = {}; // for each run of stars, the last one that may open: its node and where it ends
  for (const { 0: token, index, groups } of text.matchAll(TOKEN)) {
    nodes.push(text.slice(end, index));
    end = index + token.length;
    const opener = openers[token];
    if (groups.code) {
      nodes.push(element("code", {}, groups.code));
    } else if (opener && borders(token, text[end], MAY_FOLLOW) && isPhrase(token, text.slice(opener.end, index))) {
      const [, ...inner] = nodes.splice(opener.node);
      nodes.push(...TAGS[token].reduce((children, name) => [element(name, {}, ...children)], inner));
      openers = Object.fromEntries(Object.entries(openers).filter(([, { node }]) => node < opener.node));
    } else {
      if (token === "\n") openers = {};
      if (token in TAGS && borders(token, text[index - 1], MAY_PRECEDE) && /\S/.test(text[end] ?? "")) {
        openers[token] = { node: nodes.length, end };
      }
      nodes.push(token);
    }
  }
  const node = element(tag, { dir: "auto" });
  for (const child of [...nodes, text.slice(end)]) node.append(child);
  node.normalize();
  return node;
}

function borders(stars, neighbour = "", allowed) {
  return allowed.test(neighbour) || (stars !== "*" && UNSPACED.test(neighbour));
}

function isPhrase(stars, text) {
  if (text.length > LONGEST_PHRASE || !/[\p{L}\p{N}\p{So}]/u.test(text)) return false;
  if (/^[,)\]}]|[\s,/\\([{]$/.test(text) || (stars === "*" && /^[./_]|[_=+-]$/.test(text))) return false;
  return text.split("(").length === text.split(")").length || /^\w{1,2}\) /.test(text); // or a label, as in "a) "
}
