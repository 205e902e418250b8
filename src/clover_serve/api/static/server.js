// The pages' requests. Apart from /markdown, they are those of any client of the public API.
import { tab } from "./settings.js";

export class Refusal extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

async function request(path, { body, key = tab.get("key"), signal = AbortSignal.timeout(60_000) } = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  const { message = `The server answered ${response.status}.`, code } = refusal?.error ?? {};
  throw new Refusal(message, response.status, code);
}

const json = async (path, body) => (await request(path, { body })).json();

export const health = async () => (await fetch("health", { signal: AbortSignal.timeout(10_000) })).json();
export const checkKey = (key) => request("v1/models", { key });
export const stats = () => json("stats");
export const markdown = (text) => json("markdown", { text });
export const countTokens = async (messages) => (await json("tokenize", { messages })).count;

/** Yields the chunks of a streamed reply. */
export async function* chat(fields, signal) {
  const body = { ...fields, stream: true, return_progress: true };
  const response = await request("v1/chat/completions", { body, signal });
  const [reader, decoder] = [response.body.getReader(), new TextDecoder()];
  for (let rest = ""; ;) {
    const { value, done } = await reader.read();
    if (done) throw new Refusal("The connection closed before the reply ended.", 500);
    const lines = (rest + decoder.decode(value, { stream: true })).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message, 500, chunk.error.code);
      yield chunk;
    }
  }
}
