// The chat's settings: the controls that hold them, and the request's fields that they give.
import { byId, element } from "./dom.js";
import { settings } from "./settings.js";

const CONTROLS = { system: "value", temperature: "value", think: "checked", tint: "checked" };
const MODES = {
  auto: "Drafts ahead while that pays",
  causal: "One token a pass",
  dflash: "The drafter guesses ahead in every cycle",
  mtp: "The model's multi-token head guesses ahead",
  spec: "Clover guesses ahead with its own preview pass",
  diffusion: "Fills in a block of tokens at a time",
};

let chosenMode = null; // which the model of the moment may lack

/** Each is saved by itself as it changes, so that two tabs do not undo each other's. */
export function restoreOptions() {
  for (const [id, property] of Object.entries(CONTROLS)) {
    byId(id)[property] = settings.get(id) ?? byId(id)[property];
    byId(id).addEventListener("input", () => settings.set(id, byId(id)[property]));
  }
  chosenMode = settings.get("mode");
  byId("mode").addEventListener("change", ({ target }) => settings.set("mode", (chosenMode = target.value)));
}

export function offerModes({ modes, decode }) {
  byId("mode").replaceChildren(...modes.map((mode) => element("option", { title: MODES[mode] ?? "" }, [mode])));
  byId("mode").value = modes.includes(chosenMode) ? chosenMode : decode;
}

/** `model` is /health's report. */
export function requestFor(messages, model) {
  const [system, temperature] = [byId("system").value, byId("temperature").valueAsNumber];
  const thinking = model?.thinking === false ? "high" : null; // null keeps the server's own effort
  return {
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...messages],
    decode: byId("mode").value || null,
    temperature: Number.isNaN(temperature) ? null : temperature,
    reasoning_effort: byId("think").checked ? thinking : "none",
  };
}
