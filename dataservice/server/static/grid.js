// The picture grid: one batch of a loader, each row beside its original. The server does the drawing.

import { get } from "./api.js";
import { $, count, h, plural, show } from "./dom.js";

const ROWS = 12;
const form = $("choice");
const fields = form.elements;
let loading;
let rowsShown = 0;

function drawView(view, name) {
  if (!view) return null;
  const figure = ({ name: field, about, url }, number) =>
    h("figure", h("img", { src: url, alt: `${name}: ${field}`, title: `${field}: ${about}` }),
      h("figcaption", number ? field : name, " ", h("span.quiet", about.split(/[ ,]/)[1])));
  return view.pictures.map(figure);
}

function drawTexts(view, name) {
  const entries = view?.texts.map((entry) => [h("dt", entry.name), h("dd", entry.text)]) ?? [];
  if (!entries.length) return null;
  return view.pictures.length ? h("details", h("summary", `${name} fields`), h("dl", entries)) : h("", h("h4", name), h("dl", entries));
}

function drawRow({ index, valid, file, original, result }) {
  const pictures = (original?.pictures.length ?? 0) + (result?.pictures.length ?? 0);
  return h(
    pictures ? `article.row.pictures-${Math.min(pictures, 3)}` : "article.row.text",
    h(".figures", drawView(original, "original"), drawView(result, "result")),
    h(".title", h("strong.label", (result ?? original).label ?? ""), !valid && h("span.pill.warn", "filler"),
      h("span.quiet.file", { title: file ?? "" }, `#${index}`, file && ` ${file.split("/").pop()}`)),
    drawTexts(original, "original"),
    drawTexts(result, "result"),
  );
}

async function load(start = 0) {
  loading?.abort();
  if (!fields.loader.value || !form.reportValidity()) return;
  const { signal } = (loading = new AbortController());
  const { loader, step, ...rest } = Object.fromEntries([...new FormData(form)].filter(([, value]) => value));
  const query = new URLSearchParams({ ...rest, start, limit: ROWS });
  $("grid").ariaBusy = "true";
  $("more").hidden = true;
  try {
    const batch = await get(`loaders/${encodeURIComponent(loader)}/pictures/${step}?${query}`, signal);
    const skipped = start ? [] : batch.skipped.map((failure) => h("p.error", `Skipped: ${failure.detail}`));
    $("grid")[start ? "append" : "replaceChildren"](...skipped, ...batch.rows.map(drawRow));
    $("grid").dataset.side = rest.side;
    rowsShown = start + ROWS;
    $("more").hidden = rowsShown >= batch.size;
    $("next").disabled = batch.steps != null && batch.step + 1 >= batch.steps;
    const range = batch.steps == null ? "" : ` (${plural(batch.steps, "step")} an epoch)`;
    const about = batch.rows[0]?.result?.pictures[0]?.about;
    const caption = `${batch.loader}: step ${count(batch.step)}${range}, ${plural(batch.size, "row")}`;
    $("caption").textContent = about ? `${caption}. The first is ${about}.` : caption;
  } catch (error) {
    if (signal.aborted) return;
    $("grid").replaceChildren(h("p.error", error.message));
    $("caption").textContent = "";
    $("next").disabled = false;
  }
  $("previous").disabled = Number(step) === 0;
  $("grid").ariaBusy = "false";
}

export function choose(name) {
  fields.loader.value = name;
  fields.step.value = 0;
  $("batches").scrollIntoView({ behavior: "smooth" });
  load();
}

/** List the loaders and the datasets whose data is open, and show the first if nothing is shown yet. */
export function offerChoices(loaders, datasets) {
  const ready = datasets.filter((dataset) => dataset.status === "ready").map((dataset) => dataset.name);
  const named = loaders.filter((loader) => ready.includes(loader.dataset)).map((loader) => loader.name);
  const groups = { Loaders: named, Datasets: ready.filter((name) => !named.includes(name)) };
  const chosen = fields.loader.value;
  show(fields.loader, groups, () =>
    Object.entries(groups).map(([label, names]) => h("optgroup", { label }, names.map((name) => h("option", name)))),
  );
  if ([...named, ...ready].includes(chosen)) fields.loader.value = chosen;
  else load();
}

function move(steps) {
  fields.step.value = Math.max(0, Number(fields.step.value) + steps);
  load();
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("change", ({ target }) => {
  if (target === fields.loader) fields.step.value = 0;
  load();
});
$("previous").addEventListener("click", () => move(-1));
$("next").addEventListener("click", () => move(1));
$("more").addEventListener("click", () => load(rowsShown));
