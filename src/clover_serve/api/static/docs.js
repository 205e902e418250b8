// The API's reference, drawn from the server's own OpenAPI document.
import { byId, element, table } from "./dom.js";
import { inline } from "./inline.js";
import { Source } from "./source.js";

const LIMITS = {
  default: "default",
  minimum: "at least",
  exclusiveMinimum: "above",
  maximum: "at most",
  exclusiveMaximum: "below",
  minItems: "fewest items",
  maxItems: "most items",
  minLength: "shortest",
  maxLength: "longest",
};

const api = await (await fetch("openapi.json")).json();

const prose = (text) => text && element("p", {}, inline(new Source(text)));
const code = (text) => element("code", {}, [text]);

/** The schema with its reference followed. A reference's last step is the name of its type. */
function resolve({ $ref, ...rest }) {
  if (!$ref) return rest;
  const steps = $ref.split("/").slice(1).map((step) => decodeURIComponent(step).replaceAll("~1", "/"));
  return { title: steps.at(-1), ...steps.reduce((node, step) => node[step], api), ...rest };
}

function alternatives(schema) {
  const resolved = resolve(schema);
  return (resolved.anyOf ?? resolved.oneOf)?.flatMap(alternatives) ?? [resolved];
}

function typeName(schema) {
  const names = alternatives(schema).map((one) => {
    const values = "const" in one ? [one.const] : one.enum;
    if (values) return values.map((value) => JSON.stringify(value)).join(" | ");
    if (one.items) return `[${typeName(one.items)}]`;
    return [one.type ?? "any"].flat().join(" | ");
  });
  return [...new Set(names)].join(" | ");
}

/** The objects with named fields that a value may be, or be a list of. */
function objects(schema) {
  return alternatives(schema).flatMap((one) => (one.items ? objects(one.items) : one.properties ? [one] : []));
}

/** Its contents are built when it is first opened, since a schema may refer to itself. */
function fold(summary, contents) {
  const node = element("details", {}, [element("summary", {}, summary)]);
  node.addEventListener("toggle", () => node.append(...contents().filter(Boolean)), { once: true });
  return node;
}

function fields({ properties, required = [] }) {
  const rows = [...new Set([...required, ...Object.keys(properties)])].map((name) => {
    const schema = properties[name] ?? {};
    const facts = Object.assign({}, ...alternatives(schema), resolve(schema));
    const limits = Object.entries(LIMITS)
      .filter(([keyword]) => facts[keyword] != null)
      .map(([keyword, words]) => `${words} ${JSON.stringify(facts[keyword])}`);
    const notes = [...(required.includes(name) ? ["required"] : []), ...limits].join(", ");
    const inner = objects(schema).map((one) => fold([one.title ?? "Fields"], () => [fields(one)]));
    const about = [prose(facts.description), element("p", { className: "quiet" }, [notes]), ...inner];
    return [[code(name)], [typeName(schema)], about].map((children) => element("td", {}, children));
  });
  return table(["Field", "Type", "Notes"].map((name) => element("th", {}, [name])), rows);
}

function payload(title, { description, content = {} }) {
  const shapes = Object.values(content).flatMap(({ schema = {} }) => objects(schema).map(fields));
  const types = Object.keys(content).flatMap((type) => [" ", code(type)]);
  return [element("h3", {}, [title, ...types]), prose(description), ...shapes];
}

function operation(path, method, { summary, description, security, requestBody, responses }) {
  const title = [element("b", { className: "method" }, [method.toUpperCase()]), " ", code(path), summary];
  return fold(title, () => [
    prose(description),
    security && prose("Needs the API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."),
    ...(requestBody ? payload("Request", requestBody) : []),
    ...Object.entries(responses).flatMap(([status, response]) => payload(`Response ${status}`, response)),
  ]);
}

byId("version").textContent = api.info.version;
document.querySelector("main").append(
  prose(api.info.description),
  ...Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, details]) => operation(path, method, details)),
  ),
);
