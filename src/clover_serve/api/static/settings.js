// Small values that the browser keeps: settings for every tab, and the key and the draft for this tab alone.

const FORMAT = 2;

/** Storage may be switched off or full. The value then lasts as long as the page. */
function valuesIn(storage) {
  const unsaved = new Map();
  const entry = (name) => `clover-serve/${FORMAT}/${name}`;
  return {
    get(name) {
      try {
        return unsaved.get(name) ?? JSON.parse(window[storage].getItem(entry(name)));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        window[storage].setItem(entry(name), JSON.stringify(value));
        unsaved.delete(name);
      } catch {
        unsaved.set(name, value);
      }
    },
  };
}

export const settings = valuesIn("localStorage");
export const tab = valuesIn("sessionStorage");
