// The page's three calls to the server that it came from.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw new Refusal("A browser can send only an API key in plain ASCII.", 401);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Refusal(key ? "The server does not accept this API key." : "This server needs an API key.", 401);
  }
  const body = await response.json().catch(() => ({}));
  const message = (body.error ?? body).message ?? `The server answered ${response.status}.`;
  throw new Refusal(message, response.status);
}

// The model, and then its LoRA adapters. Any other entry is one more name of the model.
export async function models(key, signal) {
  const [first, ...rest] = (await (await call("v1/models", key, { signal })).json()).data;
  return [first, ...rest.filter((each) => each.parent)];
}

// From 0 to 1, or NaN if the server does not say.
export async function poolUsage(key, signal) {
  const text = await (await call("metrics", key, { signal })).text();
  return Number(/^vllm:kv_cache_usage_perc(?:\{.*\})? (\S+)$/m.exec(text)?.[1]);
}

// A reply's chunks. Aborting `signal` closes the connection, which stops the work on the server.
export async function* chunks(request, key, signal) {
  const usage = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...request, stream: true, stream_options: usage });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.message, 500);
      yield chunk;
    }
  }
  throw new Refusal("The connection closed before the reply ended.", 500);
}
