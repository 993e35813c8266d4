// Polls the server, and keeps the page's sections up to date.

import { get, token } from "./api.js";
import { $, show } from "./dom.js";
import { offerChoices } from "./grid.js";
import { drawDatasets, drawFailures, drawPools, drawStreams, drawTiles, withRates } from "./sections.js";

const POLL_MS = 1500;
const CATALOG_MS = 10_000;
let timer;
let catalogDue = 0;

function setState(text, kind) {
  Object.assign($("state"), { textContent: text, className: `pill ${kind}` });
}

function setSignedIn(signedIn) {
  document.querySelector("main").hidden = !signedIn;
  $("sign-in").hidden = signedIn;
  $("sign-out").hidden = !signedIn || !token.get();
}

async function refresh() {
  const signal = AbortSignal.timeout(20_000);
  const [status, listed, pools] = await Promise.all(["status", "streams", "pools"].map((path) => get(path, signal)));
  const streams = withRates(listed);
  $("version").textContent = status.version;
  setState(status.ready ? "ready" : "opening datasets", status.ready ? "good" : "warn");
  setSignedIn(true);
  show($("tiles"), { status, streams, pools }, drawTiles);
  show($("streams"), streams, drawStreams);
  show($("pools"), pools, drawPools);
  show($("failures"), status.failures, drawFailures);
  $("failed").hidden = !status.failures.length;
  if (Date.now() < catalogDue) return;
  // Class lists can be long, so these are fetched often only while something is being indexed.
  const [datasets, loaders] = await Promise.all(["datasets", "loaders"].map((path) => get(path, signal)));
  catalogDue = datasets.some((dataset) => dataset.progress || dataset.status === "opening") ? 0 : Date.now() + CATALOG_MS;
  show($("datasets"), datasets, drawDatasets);
  offerChoices(loaders, datasets);
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    catalogDue = 0;
    if (error.status === 401) {
      setState("needs a token", "warn");
      setSignedIn(false);
      $("refusal").textContent = token.get() ? "That token is wrong." : "";
      $("token").focus();
      clearTimeout(timer);
      return;
    }
    setState(error.status ? error.message : "unreachable", "bad");
  }
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set($("token").value);
  $("token").value = "";
  poll();
});
$("sign-out").addEventListener("click", () => {
  token.set("");
  location.reload();
});
poll();
