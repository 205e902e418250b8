// The chat page is built only from these. A string always becomes a text node, so nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) node.append(child);
  return node;
}

export const button = (label, onclick, className = "") =>
  element("button", { type: "button", className, onclick }, [label]);

/** `head` is a row of cells and `rows` a list of them. A wide table scrolls by itself. */
export function table(head, rows) {
  const thead = element("thead", {}, [element("tr", {}, head)]);
  const tbody = element("tbody", {}, rows.map((cells) => element("tr", {}, cells)));
  return element("div", { className: "table" }, [element("table", {}, [thead, tbody])]);
}

/** Browsers offer no clipboard to a page that came over plain HTTP from another machine. */
export function copyButton(text) {
  if (!navigator.clipboard) return null;
  const copy = async ({ target }) => {
    target.textContent = await navigator.clipboard.writeText(text).then(() => "Copied", () => "Not copied");
    setTimeout(() => (target.textContent = "Copy"), 1500);
  };
  return button("Copy", copy, "copy");
}
