// The page's requests. It is an ordinary client of the public API.

export class Refusal extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

async function request(path, key, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const { message = `The server answered ${response.status}.`, code } = body?.error ?? {};
  throw new Refusal(message, response.status, code);
}

export const health = async () => (await fetch("health", { signal: AbortSignal.timeout(10_000) })).json();
export const checkKey = (key) => request("v1/models", key);

/** Yields the chunks of a streamed reply. */
export async function* chat(body, key, signal) {
  const streamed = JSON.stringify({ ...body, stream: true, return_progress: true });
  const response = await request("v1/chat/completions", key, { method: "POST", body: streamed, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Refusal("The connection closed before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message, 500, chunk.error.code);
      yield chunk;
    }
  }
}
