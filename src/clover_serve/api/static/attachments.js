// The files of a message. Each is { name, url, image }, where `url` is a data URL.
import { element } from "./dom.js";

const AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const SMALL_BYTES = 2 ** 20;
const MAX_BYTES = 20 * 2 ** 20; // in base64, a larger file would not fit a request

/** A message's content, as Chat Completions takes it. The server reads the files. */
export function content(text, files) {
  if (!files.length) return text;
  const part = ({ name, url, image }) =>
    image ? { type: "image_url", image_url: { url } } : { type: "file", file: { filename: name, file_data: url } };
  return [...files.map(part), { type: "text", text }];
}

export const preview = ({ name, url, image }) =>
  image ? element("img", { src: url, alt: name }) : element("span", { className: "file" }, [name]);

/** `rules` are /health's for images: null for a model that reads text only. Throws what to tell the user. */
export async function attachment(file, rules) {
  const { name, type, size } = file;
  const image = type.startsWith("image/") && type !== "image/svg+xml"; // which is text
  if (image && !rules) throw new Error(`${name} is an image, and this model reads text only.`);
  if (!image && size > MAX_BYTES) throw new Error(`${name} is over ${MAX_BYTES / 2 ** 20} MiB.`);
  if (!size) throw new Error(`${name} is empty.`);
  try {
    return { name, image, url: image ? await scaled(file, rules) : await readAsUrl(file) };
  } catch {
    throw new Error(`${name} cannot be read${image ? " as an image. Use PNG, JPEG, WebP or GIF" : ""}.`);
  }
}

function readAsUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

/** Every turn sends the images again, so a large one is first scaled to what the model will see of it. */
async function scaled(file, rules) {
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
