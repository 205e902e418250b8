// A conversation as a file: what is on show as Markdown, or everything as JSON.
import { element } from "./dom.js";

const FORMAT = 1;

export function exportMarkdown({ title, thread }) {
  const file = ({ name, url, image }) =>
    image ? `![${name.replace(/[[\]\\]/g, "\\$&")}](${url})` : `Attached: ${name}`;
  const parts = thread.flatMap(({ role, model, files, text }) => [
    `## ${role === "user" ? "You" : (model ?? "Clover")}`,
    ...files.map(file),
    text,
  ]);
  download(title, "md", `${[`# ${title}`, ...parts].join("\n\n")}\n`);
}

export function exportJson({ title, thread, messages }) {
  const all = [...messages.values()].sort((a, b) => a.created - b.created);
  const kept = all.map(({ chat, marks, reasoningMarks, passes, ...message }) => message);
  download(
    title,
    "json",
    JSON.stringify({ format: FORMAT, title, thread: thread.map(({ id }) => id), messages: kept }, null, 2),
  );
}

function download(title, extension, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  const name =
    title
      .match(/[\p{L}\p{N}]+/gu)
      ?.join("-")
      .slice(0, 60) ?? "chat";
  element("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
