// Lists the operations of openapi.json, each with its types and a form that sends its example.

import { get, request, token } from "./api.js";
import { $, bytes, h } from "./dom.js";

const SHOWN_BYTES = 1 << 16;
// Before anything is awaited, or a token typed meanwhile would be lost.
if ($("token").value) token.set($("token").value);
$("token").value = token.get();
$("token").addEventListener("input", ({ target }) => token.set(target.value));

const api = await get("openapi.json");
const nameOf = (reference) => reference.split("/").pop();
const resolve = (schema) => (schema.$ref ? api.components.schemas[nameOf(schema.$ref)] : schema);
const choices = (schema) => schema.anyOf ?? schema.oneOf;

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema.$ref);
  if (choices(schema)) return choices(schema).map(typeOf).join(" | ");
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  return schema.type === "array" ? `[${typeOf(schema.items ?? {})}]` : String(schema.format ?? schema.type ?? "any");
}

/** Draw a type's fields. Nested types open on demand, as some refer to themselves. */
function drawSchema(schema) {
  if (choices(schema)) return choices(schema).flatMap(drawSchema);
  const { properties, items, required = [] } = resolve(schema);
  if (!properties) return items ? drawSchema(items) : [];
  const field = ([name, property]) => {
    const fallback = "default" in property ? ` = ${JSON.stringify(property.default)}` : "";
    const type = h("code", typeOf(property) + fallback);
    const nested = /[A-Z]/.test(typeOf(property)) && h("details", h("summary", type));
    if (nested) nested.addEventListener("toggle", () => nested.append(...drawSchema(property)), { once: true });
    return [h("dt", name, required.includes(name) && " *"), h("dd", nested || type, " ", property.description)];
  };
  return [h("dl", Object.entries(properties).map(field))];
}

function drawContent(title, content = {}) {
  return Object.entries(content).map(([type, { schema = {} }]) => [
    h("h4", `${title} `, h("span.quiet", `${type} ${schema.$ref || schema.items ? typeOf(schema) : ""}`)),
    ...drawSchema(schema),
  ]).flat();
}

/** Show the start of a reply. A stream may be endless, so no more than that is read. */
async function describe(reply) {
  const chunks = [];
  let size = 0;
  const reader = reply.body?.getReader();
  while (reader && size < SHOWN_BYTES) {
    const { done, value } = await reader.read();
    if (done) break;
    chunks.push(value);
    size += value.length;
  }
  await reader?.cancel();
  const type = reply.headers.get("content-type") ?? "";
  const head = `${reply.status} ${type}, ${size >= SHOWN_BYTES ? "at least " : ""}${bytes(size)}`;
  if (!/json|text/.test(type)) return head;
  const text = await new Blob(chunks).slice(0, SHOWN_BYTES).text();
  return `${head}\n\n${type.includes("json") && size < SHOWN_BYTES ? JSON.stringify(JSON.parse(text), null, 2) : text}`;
}

function drawForm(method, path, { parameters = [], requestBody }) {
  const json = requestBody?.content["application/json"];
  const example = json && (Object.values(json.examples ?? {})[0]?.value ?? json.example ?? (json.schema.examples ?? resolve(json.schema).examples)?.[0]);
  const body = json && h("textarea", { rows: 6, ariaLabel: "Body", value: JSON.stringify(example ?? {}, null, 2) });
  const inputs = parameters.map(({ name, required, schema, description }) =>
    h("input", { name, required: Boolean(required), value: schema.examples?.[0] ?? "", placeholder: schema.default ?? "", title: description ?? typeOf(schema) }),
  );
  const output = h("pre.reply", { hidden: true });
  async function onsubmit(event) {
    event.preventDefault();
    const query = new URLSearchParams();
    let target = path.slice(1);
    for (const [number, { name, value }] of inputs.entries()) {
      if (parameters[number].in === "path") target = target.replace(`{${name}}`, encodeURIComponent(value));
      else if (value) query.set(name, value);
    }
    const options = { method, body: body?.value, headers: body ? { "Content-Type": "application/json" } : {} };
    output.textContent = await request(`${target}?${query}`, options).then(describe).catch(String);
    output.hidden = false;
  }
  const labels = inputs.map((input) => h("label", input.name, input));
  return h("form", { onsubmit }, body, h(".controls", labels, h("button.primary", "Send")), output);
}

function drawOperation({ method, path, operation }) {
  const [status, success] = Object.entries(operation.responses).find(([code]) => code.startsWith("2"));
  return h(
    "details.card.operation",
    h("summary", h("span.pill", method), " ", h("code", path), " ", h("span.quiet", operation.summary)),
    h("p", operation.description),
    drawContent("Request", operation.requestBody?.content),
    drawContent(`Reply ${status}`, success.content),
    drawForm(method, path, operation),
  );
}

const operations = Object.entries(api.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => ({ method: method.toUpperCase(), path, operation })),
);
for (const tag of new Set(operations.map(({ operation }) => operation.tags[0]))) {
  const listed = operations.filter(({ operation }) => operation.tags[0] === tag);
  $("operations").append(h("section", h("h2", tag), listed.map(drawOperation)));
}
