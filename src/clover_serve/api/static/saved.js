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

/** Returns whether it was kept. */
export function save(state) {
  try {
    sessionStorage.setItem(NAME, JSON.stringify({ format: FORMAT, ...state }));
    return true;
  } catch {
    return false; // Storage is full or switched off. The chat goes on without it.
  }
}
