// The pages are built only from these. A string always becomes a text node, so nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);
export const count = (number) => Math.round(number).toLocaleString("en");

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) node.append(child);
  return node;
}

export const button = (label, onclick, className = "") =>
  element("button", { type: "button", className, onclick }, [label]);

/** Written again, the same words would be read out again, and would lose their selection. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Makes `nodes` the children of `parent`. Those that are there already stay in place, and keep the focus. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, at) => parent.children[at] === node || parent.insertBefore(node, parent.children[at] ?? null));
}

/** `text` gives what to copy. Browsers offer no clipboard to a page that came over plain HTTP from another machine. */
export function copyButton(text) {
  const copy = async ({ target }) => {
    target.textContent = await navigator.clipboard.writeText(text()).then(
      () => "Copied",
      () => "Not copied",
    );
    setTimeout(() => (target.textContent = "Copy"), 1500);
  };
  return Object.assign(button("Copy", copy), { hidden: !navigator.clipboard });
}

/** Whether a key is Enter itself. An input method's Enter picks a word, and Safari marks that only by this key code. */
export const isEnter = (event) => event.key === "Enter" && !event.isComposing && event.keyCode !== 229;

/** Whether a key sends what a text box holds. A phone has no Shift+Enter, so its Enter starts a line. */
export const isSend = (event) => isEnter(event) && !event.shiftKey && !matchMedia("(pointer: coarse)").matches;

export function fitToText(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
}
