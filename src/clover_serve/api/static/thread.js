// The messages on show, each with its versions, its actions and its edit box.
import { preview } from "./attachments.js";
import { button, byId, copyButton, element, fitToText, isSend, setChildren, setText } from "./dom.js";
import { ReplyView } from "./reply.js";

const modelChange = (from, to) => (from && to && from !== to ? `The model changed from ${from} to ${to}.` : "");

export class ThreadView {
  follow = follower(byId("scroller"), byId("turns"));
  #views = new WeakMap();
  #actions;
  #last = element("p", { className: "divider" });

  /** `actions` are choose(message), edit(message, text, close), and answer(message) for a reply or a message without one. */
  constructor(actions) {
    this.#actions = actions;
  }

  viewOf(message) {
    if (!this.#views.has(message)) this.#views.set(message, new MessageView(message, this.#actions));
    return this.#views.get(message);
  }

  /** `model` is the one that the server has now. */
  show(conversation, model) {
    const [turns, thread, focused] = [byId("turns"), conversation.thread, document.activeElement];
    const focusedAt = [...turns.children].findIndex((node) => node.contains(focused));
    const dropped = thread.findIndex(({ id }) => id === conversation.dropped);
    let speaker = null;
    const states = thread.map((message, at) => {
      const next = thread[at + 1]?.model; // a change is shown above the question that the new model answered
      const notes = [
        at && at === dropped + 1 && "The model no longer sees the messages above.",
        modelChange(speaker, next),
      ];
      speaker = next ?? speaker;
      const divider = notes.filter(Boolean).join(" ");
      return {
        versions: conversation.versions(message),
        last: at === thread.length - 1,
        forgotten: at <= dropped,
        divider,
      };
    });
    setText(this.#last, modelChange(speaker, model));
    const views = thread.map((message) => this.viewOf(message));
    setChildren(turns, [...views.map(({ node }) => node), ...(this.#last.textContent ? [this.#last] : [])]);
    for (let at = views.length; at--;) views[at].draw(states[at]); // the newest is rendered first
    if (focusedAt >= 0 && !focused.isConnected) (views[focusedAt] ?? views.at(-1))?.focus(focused.ariaLabel);
  }
}

class MessageView {
  #message;
  #actions;
  #versions = [];
  #divider = element("p", { className: "divider" });
  #number = element("span");
  #arrows = [
    ["‹", "Previous version", -1],
    ["›", "Next version", 1],
  ].map(([sign, ariaLabel, step]) =>
    Object.assign(
      button(sign, () => this.#turn(step)),
      { ariaLabel },
    ),
  );
  #switcher = element("span", { className: "versions" }, [this.#arrows[0], this.#number, this.#arrows[1]]);
  #again = button("", () => this.#actions.answer(this.#message));
  #editButton = button("", () => this.#edit());
  #body;

  constructor(message, actions) {
    [this.#message, this.#actions] = [message, actions];
    const files = message.files.length && element("div", { className: "files" }, message.files.map(preview));
    this.reply = message.role === "assistant" ? new ReplyView(message) : null;
    this.#body = this.reply?.node ?? element("article", { className: "user", ariaLabel: "You" }, [files, message.text]);
    this.#editButton.textContent = this.reply ? "Edit reply" : "Edit message";
    const buttons = [this.#switcher, this.#again, this.#editButton, copyButton(() => message.text)];
    const children = [this.#divider, this.#body, element("p", { className: "actions" }, buttons)];
    this.node = element("div", { className: "turn", tabIndex: -1 }, children);
  }

  draw({ versions, last, forgotten, divider }) {
    const at = versions.indexOf(this.#message);
    this.#versions = versions;
    this.#switcher.hidden = versions.length < 2;
    setText(this.#number, `${at + 1} / ${versions.length}`);
    // `disabled` would drop the focus.
    [this.#arrows[0].ariaDisabled, this.#arrows[1].ariaDisabled] = [at === 0, at === versions.length - 1].map(String);
    setText(this.#again, this.reply && this.#message.ending !== "failed" ? "Regenerate" : "Retry");
    this.#again.hidden = !this.reply && !last;
    setText(this.#divider, divider);
    this.node.classList.toggle("forgotten", forgotten);
    this.reply?.draw();
  }

  /** Takes the focus from the message that it replaces: to the arrow with that label, if one had it. */
  focus(label) {
    (this.#arrows.find((arrow) => arrow.ariaLabel === label) ?? this.node).focus({ preventScroll: true });
  }

  #turn(step) {
    const other = this.#versions[this.#versions.indexOf(this.#message) + step];
    if (other) this.#actions.choose(other);
  }

  #edit() {
    const box = element("textarea", { value: this.#message.text, rows: 2, ariaLabel: "Edited text" });
    const close = () => {
      const focused = form.contains(document.activeElement);
      form.replaceWith(this.#body);
      if (focused) this.#editButton.focus();
    };
    const submit = () =>
      (box.value.trim() || this.#message.files.length) && this.#actions.edit(this.#message, box.value, close);
    const buttons = [button("Cancel", close), button(this.reply ? "Save" : "Ask again", submit, "primary")];
    const form = element("div", { className: "editing" }, [box, ...buttons]);
    box.addEventListener("input", () => fitToText(box));
    box.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) close();
      else if (isSend(event) && !this.reply) submit();
      else return;
      event.preventDefault();
      event.stopPropagation();
    });
    this.#body.replaceWith(form);
    fitToText(box);
    box.focus({ preventScroll: true });
    form.scrollIntoView({ block: "nearest" });
  }
}

/** Keeps `scroller` at its end as `inside` grows, until the reader scrolls up. Returns a function that resumes that. */
function follower(scroller, inside) {
  let [following, top] = [true, 0];
  const stick = () => {
    const editing = document.activeElement?.closest(".editing");
    if (editing) editing.scrollIntoView({ block: "nearest" });
    else if (following) scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
  };
  // Distance from the end cannot tell, since a fast reply opens any distance between two frames. Direction can.
  scroller.addEventListener("scroll", () => {
    if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2) following = true;
    else if (scroller.scrollTop < top) following = false;
    top = scroller.scrollTop;
  });
  // What the reader opens or turns to must stay where it is, though the thread grows by it.
  inside.addEventListener("click", ({ target }) => (following &&= !target.closest(".versions, summary")));
  const observer = new ResizeObserver(stick);
  for (const node of [scroller, inside]) observer.observe(node);
  return () => {
    following = true;
    stick();
  };
}
