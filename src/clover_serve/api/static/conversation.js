// The conversation: its turns, on the page and as a request's messages. A turn is { text, images, reply, forgotten }.
import { button, byId, element } from "./dom.js";
import { content, thumbnails } from "./images.js";
import { Reply } from "./reply.js";

export class Conversation {
  #turns = [];
  #cleared = []; // what New chat took away, until the next message
  #nodes = new WeakMap();
  #redo;
  #follow = follower(byId("scroller"), byId("turns"));

  /** `redo(turn, text)` is to answer the last turn again, with this text as its message. */
  constructor(redo) {
    this.#redo = redo;
    byId("undo").addEventListener("click", () => this.#cleared.forEach((turn) => this.add(turn)));
  }

  /** The turns that the model is still shown. */
  get remembered() {
    return this.#turns.filter((turn) => !turn.forgotten);
  }

  /** Up to the last turn's message, whose reply is yet to come. */
  get messages() {
    const pair = ({ text, images, reply }) => [{ role: "user", content: content(text, images) }, reply.message];
    return this.remembered.flatMap(pair).slice(0, -1);
  }

  add(turn) {
    const asked = element("article", { className: "user", ariaLabel: "You" }, [thumbnails(turn.images), turn.text]);
    const actions = element("p", { className: "actions" }, [
      button("Regenerate", () => this.#redo(turn, turn.text), "regenerate"),
      button("Retry", () => this.#redo(turn, turn.text), "retry"),
      button("Edit message", () => this.#edit(turn, asked)),
    ]);
    const node = element("div", { className: turn.forgotten ? "forgotten" : "" }, [asked, turn.reply.node, actions]);
    this.#nodes.set(turn, node);
    this.#turns.push(turn);
    this.#setCleared([]);
    byId("turns").append(node);
    this.#follow();
    return turn;
  }

  /** Returns whether it was there. */
  remove(turn) {
    if (this.#turns.at(-1) !== turn) return false;
    this.#nodes.get(this.#turns.pop()).remove();
    return true;
  }

  clear() {
    if (this.#turns.length) this.#setCleared(this.#turns.splice(0));
    byId("turns").replaceChildren();
  }

  /** They stay on the page, dimmed. `kept` is the turn being answered. */
  forgetOlderHalf(kept) {
    const older = this.remembered.filter((turn) => turn !== kept);
    for (const turn of older.slice(0, Math.ceil(older.length / 2))) {
      turn.forgotten = true;
      this.#nodes.get(turn).className = "forgotten";
    }
  }

  toJSON() {
    return { turns: this.#turns, cleared: this.#cleared };
  }

  restore({ turns = [], cleared = [] }) {
    const restored = (turn) => ({ images: [], ...turn, reply: Reply.restore(turn.reply) });
    for (const turn of turns) this.add(restored(turn));
    this.#setCleared(cleared.map(restored));
  }

  #setCleared(turns) {
    this.#cleared = turns;
    byId("undo").hidden = !turns.length;
  }

  #edit(turn, asked) {
    const box = element("textarea", { value: turn.text, rows: 4, ariaLabel: "Edited text" });
    const form = element("div", { className: "editing" }, [
      box,
      button("Cancel", () => form.replaceWith(asked)),
      button("Ask again", () => (box.value.trim() || turn.images.length) && this.#redo(turn, box.value), "primary"),
    ]);
    asked.replaceWith(form);
    box.focus();
  }
}

/** Keeps `scroller` at its end as `inside` grows, until the reader scrolls up. Returns a function that resumes that. */
function follower(scroller, inside) {
  let [following, top] = [true, 0];
  const stick = () => {
    if (following) scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
  };
  // Distance from the end cannot tell, since a fast reply opens any distance between two frames. Direction can.
  scroller.addEventListener("scroll", () => {
    if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2) following = true;
    else if (scroller.scrollTop < top) following = false;
    top = scroller.scrollTop;
  });
  const observer = new ResizeObserver(stick);
  for (const node of [scroller, inside]) observer.observe(node);
  return () => {
    following = true;
    stick();
  };
}
