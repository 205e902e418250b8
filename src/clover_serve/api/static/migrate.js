// Format 1 kept one chat and the settings in the tab. A tab that was open during an upgrade still has them.
import { Conversation, emptyReply } from "./conversation.js";
import { settings, tab } from "./settings.js";
import * as store from "./store.js";

const OLD_NAME = "clover-serve";

const asFiles = (images = []) => images.map((url, at) => ({ name: `Image ${at + 1}`, url, image: true }));

/** Moves them to where they now belong. Returns the id of the chat that was on show, if there was one. */
export async function migrate() {
  const old = JSON.parse(sessionStorage.getItem(OLD_NAME));
  if (old?.format !== 1) return null;
  const { message = "", ...fields } = old.fields ?? {};
  for (const [name, value] of Object.entries({ ...fields, mode: old.mode ?? null })) settings.set(name, value);
  tab.set("key", old.key ?? "");
  await keep(old.cleared ?? []);
  const id = await keep(old.turns ?? []);
  await store.writeDraft(id ?? "", "text", message);
  await store.writeDraft(id ?? "", "files", asFiles(old.attached));
  sessionStorage.removeItem(OLD_NAME);
  return id;
}

async function keep(turns) {
  if (!turns.length) return null;
  const conversation = new Conversation();
  for (const { text, images, forgotten, reply } of turns) {
    const { mode, content, reasoning, passes = [], timings, ending } = reply;
    const texts = { ...content, reasoning: reasoning.text, reasoningMarks: reasoning.marks };
    conversation.add({ role: "user", text, files: asFiles(images) }, conversation.leaf);
    conversation.add({ ...emptyReply(mode), ...texts, passes, timings, ending }, conversation.leaf);
    if (forgotten) conversation.dropped = conversation.leaf;
  }
  if (!(await conversation.save(...conversation.messages.values()))) throw new Error("The chat was not saved.");
  return conversation.id;
}
