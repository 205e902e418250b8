// What the page keeps, so that a reload loses nothing. It belongs to this tab, and goes when the tab closes.

const NAME = "clover-serve";
const FORMAT = 1;

export function load() {
  try {
    const state = JSON.parse(sessionStorage.getItem(NAME));
    return state?.format === FORMAT ? state : {};
  } catch {
    return {}; // storage is switched off
  }
}

/** The storage holds a few megabytes. If all does not fit, the images go, or else the chat, and `lost` says which. */
export function save(settings, chat) {
  const words = ({ images, text, ...rest }) => ({ ...rest, text: "[image omitted]\n".repeat(images.length) + text });
  const withoutImages = { turns: chat.turns.map(words), cleared: chat.cleared.map(words), lost: "images" };
  for (const kept of [chat, withoutImages, { lost: "conversation" }]) {
    try {
      return sessionStorage.setItem(NAME, JSON.stringify({ format: FORMAT, ...settings, ...kept }));
    } catch {
      continue; // storage is full, or switched off
    }
  }
}
