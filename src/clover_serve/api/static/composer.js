// The composer: the text and the files that wait to be sent. Each conversation keeps its own draft.
import { attachment, preview } from "./attachments.js";
import { notify } from "./connection.js";
import { byId, element, fitToText } from "./dom.js";
import { tab } from "./settings.js";
import * as store from "./store.js";

const box = byId("message");

export class Composer {
  files = [];
  reading = Promise.resolve(); // settles once every file so far has been added or refused
  #chat;
  #imageRules;

  /** `chat()` is the id that the draft is kept under, and `imageRules()` what /health says of images. */
  constructor(chat, imageRules) {
    [this.#chat, this.#imageRules] = [chat, imageRules];
    const offer = (event, files) => {
      if (!files.length) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    // A spreadsheet or a word processor copies a picture of the text beside the text, which is what is meant.
    const isText = ({ types }) => types.includes("text/plain") && types.includes("text/html");
    addEventListener("paste", (event) => isText(event.clipboardData) || offer(event, event.clipboardData.files));
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => offer(event, event.dataTransfer.files));
    byId("attach").addEventListener("click", () => byId("files").click());
    byId("files").addEventListener("change", (event) => {
      offer(event, event.target.files);
      event.target.value = "";
    });
    box.addEventListener("input", () => this.#setText(box.value));
  }

  get empty() {
    return !box.value.trim() && !this.files.length;
  }

  take() {
    const taken = { text: box.value, files: this.files };
    this.#setText("");
    this.#setFiles([]);
    return taken;
  }

  /** Puts a message back, before whatever has been typed since. */
  giveBack({ text, files }) {
    this.#setText([text, box.value].filter(Boolean).join("\n"));
    this.#setFiles([...files, ...this.files]);
  }

  /** Shows the draft of the conversation that has just been opened. `typed` is what was typed for it already. */
  async open(typed = "") {
    const [chat, own] = [this.#chat(), tab.get("draft")];
    box.value = typed;
    this.#showFiles([]);
    const [text, files] = await Promise.all(
      ["text", "files"].map((part) => store.readDraft(chat, part).catch(() => null)),
    );
    if (chat !== this.#chat()) return;
    box.value ||= (own?.chat === chat ? own.text : text) ?? ""; // another tab may have a draft for it too
    this.#showFiles([...(files ?? []), ...this.files]);
    fitToText(box);
  }

  #setText(text) {
    if (box.value !== text) box.value = text;
    fitToText(box);
    tab.set("draft", { chat: this.#chat(), text });
    store.writeDraft(this.#chat(), "text", text).catch(() => {}); // the tab has it
  }

  #setFiles(files) {
    this.#showFiles(files);
    const unsaved = () =>
      files.length && notify("The browser could not save the attached files. A reload would lose them.");
    store.writeDraft(this.#chat(), "files", files).catch(unsaved);
  }

  #showFiles(files) {
    this.files = files;
    const removable = (file) => {
      const onclick = () => {
        this.#setFiles(files.filter((other) => other !== file));
        box.focus();
      };
      return element("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick }, [preview(file)]);
    };
    byId("attached").replaceChildren(...files.map(removable));
  }

  #attach(files) {
    notify("");
    for (const file of files) {
      this.reading = this.reading
        .then(() => attachment(file, this.#imageRules()))
        .then((read) => this.#setFiles([...this.files, read]))
        .catch((error) => notify(error.message));
    }
  }
}
