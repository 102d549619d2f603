// What outlasts a reload. Settings are the browser's. The key, the draft and the conversation are this tab's
// alone, so they go when it closes. A browser may refuse its storage, and then nothing is kept.

// Servers behind one proxy share an origin, and must not be given each other's key.
const PREFIX = `nybble${new URL(".", location).pathname.slice(0, -1)}.`;

export function load(storage, name) {
  try {
    return window[storage].getItem(PREFIX + name);
  } catch {
    return null;
  }
}

// Whether there was room. If not, the old value is gone too, so that it never comes back in the new one's place.
export function store(storage, name, text) {
  try {
    window[storage].removeItem(PREFIX + name);
    window[storage].setItem(PREFIX + name, text);
    return true;
  } catch {
    return false;
  }
}

// `chat` is { turns, draft }, and each of those has `images`. Text comes first: the oldest images give way,
// and leave their names.
export function storeChat({ turns, draft }) {
  const copy = ({ name, url, small, reduced }) => ({ name, url: small ?? url, reduced: Boolean(small || reduced) });
  const messages = [...turns, draft].map((each) => ({ ...each, images: each.images.map(copy) }));
  const images = messages.flatMap((each) => each.images);
  while (!store("sessionStorage", "chat", JSON.stringify(messages)) && images.length) delete images.shift().url;
}

export function loadChat() {
  const turns = JSON.parse(load("sessionStorage", "chat")) ?? [];
  return { turns, draft: turns.pop() ?? { text: "", images: [] } };
}
