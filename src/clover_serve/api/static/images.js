// The images of a message: pasted, dropped or picked, and held as data URLs.
import { byId, element } from "./dom.js";

const AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const SMALL_BYTES = 2 ** 20;

/** A message's content, as Chat Completions takes it. */
export function content(text, images) {
  if (!images.length) return text;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
}

const thumbnail = (src, index) => element("img", { src, alt: `Image ${index + 1}` });

export const thumbnails = (images) =>
  images.length ? element("div", { className: "images" }, images.map(thumbnail)) : null;

function readAsUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

/** Every turn sends the images again, so a large one is first scaled to what the model will see of it. */
async function prepared(file, rules) {
  const image = element("img", { src: await readAsUrl(file) });
  await image.decode();
  if (AS_THEY_ARE.includes(file.type) && file.size <= SMALL_BYTES) return image.src;
  const { naturalWidth, naturalHeight } = image;
  const scale = Math.min(1, rules.token_side * Math.sqrt(rules.max_tokens / (naturalWidth * naturalHeight)));
  const [width, height] = [naturalWidth, naturalHeight].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

/** The images that wait in the composer. */
export class Attachments {
  images = [];
  reading = Promise.resolve(); // settles once every file so far has been added or refused
  #rules = null;
  #notify;

  constructor(notify) {
    this.#notify = notify;
    const offer = (event, files) => {
      if (!files.length) return;
      event.preventDefault();
      this.#add([...files]);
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
  }

  /** `rules` are those in /health: null for a model that reads text only. */
  allow(rules) {
    this.#rules = rules;
    byId("attach").hidden = !rules;
  }

  take() {
    const { images } = this;
    this.show([]);
    return images;
  }

  show(images) {
    this.images = images;
    const removable = (src, index) => {
      const onclick = () => this.show(images.filter((_, other) => other !== index));
      const ariaLabel = `Remove image ${index + 1}`;
      return element("button", { type: "button", ariaLabel, onclick }, [thumbnail(src, index)]);
    };
    byId("attached").replaceChildren(...images.map(removable));
  }

  #add(files) {
    if (!this.#rules) return this.#notify("This model reads text only.");
    this.#notify("");
    for (const file of files) {
      this.reading = this.reading
        .then(() => prepared(file, this.#rules))
        .then((url) => this.show([...this.images, url]))
        .catch(() => this.#notify(`${file.name} cannot be read as an image. Use PNG, JPEG, WebP or GIF.`));
    }
  }
}
