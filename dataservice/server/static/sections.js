// Draws the status sections, each from the JSON of its route.

import { bytes, count, h, meter, percent, plural } from "./dom.js";
import { choose } from "./grid.js";

const STREAMS_SHOWN = 64;
const RATE_SECONDS = 5;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
let earlier = new Map();

/** Add each stream's rates over the last few polls; at first sight, over its life. */
export function withRates(streams) {
  const before = earlier;
  earlier = new Map();
  return streams.map((stream) => {
    const seen = (before.get(stream.id) ?? []).filter((old) => old.seconds < stream.seconds);
    const recent = seen.filter((old) => old.seconds > stream.seconds - RATE_SECONDS);
    const from = recent[0] ?? seen.at(-1) ?? { seconds: 0, samples: 0, bytes: 0 };
    const rate = (name) => (stream[name] - from[name]) / (stream.seconds - from.seconds || 1);
    earlier.set(stream.id, [...recent, stream]);
    return { ...stream, sampleRate: rate("samples"), byteRate: rate("bytes") };
  });
}

function tile(name, value, note, share) {
  return h(".card.tile", h(".quiet", name), h("strong", value), h(".quiet", note), share !== undefined && meter(share));
}

export function drawTiles({ status: { cache, batch_memory: memory }, streams, pools }) {
  const workers = pools.flatMap((pool) => pool.workers);
  const busy = workers.filter((worker) => worker.busy).length;
  const lookups = cache.hits + cache.misses;
  const hits = lookups ? `, ${percent(cache.hits / lookups)} hits` : "";
  const sent = `${bytes(sum(streams.map((each) => each.byteRate)))}/s to ${plural(streams.length, "stream")}`;
  const restarts = plural(sum(pools.map((pool) => pool.restarts)), "restart");
  return [
    tile("Samples a second", count(sum(streams.map((each) => each.sampleRate))), sent),
    tile("Busy workers", `${busy} of ${workers.length}`, restarts, busy / workers.length),
    cache.capacity
      ? tile(`Cache${cache.on_disk ? " on disk" : ""}`, bytes(cache.used), `of ${bytes(cache.capacity)}${hits}`, cache.used / cache.capacity)
      : tile("Cache", "off", "--cache-size turns it on"),
    tile("Memory for batches", bytes(memory.used), `of ${bytes(memory.capacity)}`, memory.used / memory.capacity),
  ];
}

function drawSplit(split) {
  const total = sum(Object.values(split)) || 1;
  const shares = Object.entries(split).map(([cause, seconds]) => [cause, seconds / total]);
  return [
    h(".split", shares.map(([cause, share]) => h(`i.${cause}`, { title: cause, style: { width: `${100 * share}%` } }))),
    h(".legend", shares.map(([cause, share]) => h("span", h(`i.${cause}`), `${cause} ${percent(share)}`))),
  ];
}

function drawStream(stream, slowest) {
  const missing = stream.missing_ranks;
  return h(
    ".card.stream",
    h(
      "",
      h(
        ".title",
        h("h3", stream.loader),
        stream.world_size > 1 && h("span.pill", `rank ${stream.rank} of ${stream.world_size}`),
        h("span.pill", stream.transport),
        slowest && h("span.pill.warn.lagging", `${plural(stream.lag, "step")} behind`),
        missing.length > 0 && h("span.pill.bad", `not connected: rank ${missing.join(", ")}`),
      ),
      h("p", h("strong", count(stream.sampleRate)), ` samples/s, ${bytes(stream.byteRate)}/s`),
      h("p.quiet", `epoch ${count(stream.epoch)}, ${plural(stream.batches, "batch", "batches")} sent`),
    ),
    h("", h("p.verdict", stream.verdict), drawSplit(stream.split)),
  );
}

export function drawStreams(streams) {
  if (!streams.length) return h("p.card.quiet", "No trainer is reading. Each stream appears here with what limits it.");
  const job = (stream) => `${stream.loader} ${stream.world_size}`;
  const lags = new Map();
  for (const stream of streams) lags.set(job(stream), Math.max(stream.lag, lags.get(job(stream)) ?? 0));
  const listed = [...streams]
    .sort((a, b) => b.lag - a.lag)
    .slice(0, STREAMS_SHOWN)
    .sort((a, b) => job(a).localeCompare(job(b)) || a.rank - b.rank || a.id - b.id);
  const cards = listed.map((stream) => drawStream(stream, stream.lag > 0 && stream.lag === lags.get(job(stream))));
  const rest = streams.length - listed.length;
  return rest ? [...cards, h("p.quiet", `${plural(rest, "more stream")}, none further behind.`)] : cards;
}

function drawHistogram(histogram) {
  const classes = Object.entries(histogram);
  const most = Math.max(...classes.map(([, samples]) => samples));
  const row = ([name, samples]) => [h("span", { title: name }, name), meter(samples / most), h("span.quiet", count(samples))];
  return h(".histogram", { tabIndex: 0 }, classes.sort((a, b) => b[1] - a[1]).map(row));
}

function drawProgress({ what, done, total }) {
  const text = what + (done ? `: ${count(done)}` : "") + (total ? ` of ${count(total)}` : "");
  return [h("p", text), h("progress", total ? { max: total, value: done } : {})];
}

function drawDataset(dataset) {
  const kind = { ready: "good", opening: "warn", failed: "bad" }[dataset.status];
  const classes = dataset.classes?.filter(Boolean).length;
  const facts = [dataset.length != null && plural(dataset.length, "sample"), classes && plural(classes, "class", "classes")];
  return h(
    ".card.dataset",
    h(
      ".title",
      h("h3", dataset.name),
      h("span.pill", dataset.type),
      h(`span.pill.${kind}`, dataset.status),
      dataset.status === "ready" && h("button.link", { onclick: () => choose(dataset.name) }, "Browse"),
    ),
    h("p", facts.filter(Boolean).join(", ")),
    dataset.version && h("p.quiet", "version ", h("code", { title: dataset.version }, dataset.version.slice(0, 12)),
      ", fingerprint ", h("code", { title: dataset.fingerprint }, dataset.fingerprint.slice(0, 12))),
    dataset.progress && drawProgress(dataset.progress),
    dataset.error && h("p.error", dataset.error),
    dataset.histogram && drawHistogram(dataset.histogram),
  );
}

export const drawDatasets = (datasets) => (datasets.length ? datasets.map(drawDataset) : h("p.card.quiet", "None yet."));

export function drawPools(pools) {
  const chip = ({ pid, busy }) => h(busy ? "span.pill.good" : "span.pill", { title: busy ? "busy" : "idle" }, `pid ${pid}`);
  return pools.map((pool) =>
    h(
      ".pool",
      h(".title", h("h3", pool.name), h("span.quiet", `${plural(pool.size, "worker")}, ${plural(pool.restarts, "restart")}`)),
      h(".title", pool.workers.map(chip)),
    ),
  );
}

export function drawFailures(failures) {
  const latest = new Map([...failures].reverse().map((failure) => [`${failure.dataset} ${failure.index}`, failure]));
  return [...latest.values()].map(({ detail, traceback }) =>
    traceback ? h("details.failure", h("summary", detail), h("pre", traceback)) : h("p.failure", detail),
  );
}
