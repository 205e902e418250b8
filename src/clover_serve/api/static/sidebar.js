// The list of conversations, with its search and the actions of the one that is open.
import { button, byId, element, isEnter, setChildren, setText } from "./dom.js";
import { exportJson, exportMarkdown } from "./export.js";
import * as store from "./store.js";

export class Sidebar {
  #rows = new Map();
  #current;
  #inMemory;
  #drawing = 0;
  #actions;

  /** `current()` is the open conversation, and `inMemory()` all that this tab has opened. `remove()` deletes the first. */
  constructor(current, inMemory, remove) {
    [this.#current, this.#inMemory] = [current, inMemory];
    this.#actions = element("p", { className: "actions" }, [
      button("Rename", () => this.#rename()),
      button("Delete", () => confirm(`Delete “${current().title}”, with all its versions and files?`) && remove()),
      button("Export Markdown", () => exportMarkdown(current())),
      button("Export JSON", () => exportJson(current())),
    ]);
    byId("search").addEventListener("input", () => this.draw());
    byId("list").addEventListener("click", ({ target }) => target.closest("a") && this.close());
  }

  /** On a narrow screen, it lies over the conversation. */
  close() {
    if (byId("chats").matches(":popover-open")) byId("chats").hidePopover();
  }

  async draw() {
    const [drawing, words] = [++this.#drawing, byId("search").value.toLowerCase().match(/\S+/g) ?? []];
    const stored = await store.list(words).catch(() => []);
    if (drawing !== this.#drawing) return;
    const unsaved = this.#inMemory().filter((each) => !each.stored && each.messages.size && !words.length);
    const chats = [...new Map([...stored, ...unsaved].map((chat) => [chat.id, chat])).values()];
    setChildren(
      byId("list"),
      chats.sort((a, b) => b.updated - a.updated).map((chat) => this.#row(chat)),
    );
    setText(
      byId("none"),
      chats.length ? "" : words.length ? "No chat has those words." : "Your chats are kept here, in this browser.",
    );
  }

  #row({ id, title, updated }) {
    if (!this.#rows.has(id)) this.#rows.set(id, element("li", {}, [element("a", { href: `#${id}` })]));
    const [row, open] = [this.#rows.get(id), id === this.#current().id];
    const link = Object.assign(row.querySelector("a"), { ariaCurrent: open ? "page" : null });
    link.title = `${title}\n${new Date(updated).toLocaleString()}`;
    setText(link, title);
    if (open !== row.contains(this.#actions)) open ? row.append(this.#actions) : this.#actions.remove();
    return row;
  }

  #rename() {
    const conversation = this.#current();
    const link = this.#rows.get(conversation.id).querySelector("a");
    const box = element("input", { value: conversation.title, ariaLabel: "Title", maxLength: 200 });
    const end = (title) => {
      box.onblur = null;
      link.hidden = false;
      if (document.activeElement === box) link.focus();
      box.remove();
      if (title && title !== conversation.title) conversation.update({ title });
    };
    box.onblur = () => end(box.value.trim());
    box.onkeydown = (event) => {
      if (!isEnter(event) && event.key !== "Escape") return;
      event.preventDefault();
      event.stopPropagation();
      end(isEnter(event) && box.value.trim());
    };
    link.hidden = true;
    link.before(box);
    box.focus();
    box.select();
  }
}
