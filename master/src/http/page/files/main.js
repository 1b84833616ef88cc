// Asks the node, again and again while the tab is visible, and hands the answers to the parts that show them.

import { showCluster, showVerdict } from "./cluster.js";
import { byId, fill } from "./dom.js";
import { markPartition, showMap } from "./map.js";
import { showNoPartition, showPartition } from "./partition.js";
import { plot } from "./plots.js";
import { measure } from "./traffic.js";
import { showNoVolume, showVolume } from "./volume.js";

const PAUSE_MS = 2000;
const TIMEOUT_MS = 15000;
const TOKEN = "token";

const main = document.querySelector("main");

/** The node answered, and not with what was asked for. */
class Refusal extends Error {
  constructor(status, text) {
    super(text);
    this.status = status;
  }
}

async function ask(path) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) return response.json();
  const error = await response.json().catch(() => ({}));
  throw new Refusal(response.status, error.message ?? `HTTP status ${response.status}`);
}

async function refresh() {
  const [status, overview] = await Promise.all([ask("admin/clusterStatus"), ask("status/map")]);
  [main.hidden, byId("trouble").hidden, byId("forget").hidden] = [false, true, !sessionStorage.getItem(TOKEN)];
  main.classList.remove("stale");
  const [traffic, leading] = [measure(overview.traffic), showMap(overview.map)];
  for (const id of Object.keys(overview.traffic).map(Number)) leading.set(id, leading.get(id) ?? 0);
  showCluster(status.data, leading, traffic.rates);
  plot(traffic);
  fill(byId("source"), [`as node ${overview.node} saw it at ${new Date().toLocaleTimeString()} · v${overview.version}`]);
  await Promise.all([refreshPartition(), refreshVolume()]);
}

/** The ranges are made of keys, so they need a token even under --public-reads. */
async function refreshVolume() {
  const name = byId("volume").value;
  const answer = name && (await ask(`dataPartition/list?name=${encodeURIComponent(name)}`).catch((error) => error));
  if (name !== byId("volume").value) return;
  byId("ranges-card").hidden = !name;
  if (answer instanceof Error) showNoVolume(name, answer.message);
  else if (answer?.code) showNoVolume(name, answer.msg);
  else if (answer) showVolume(name, answer.data);
}

const chosenPartition = () => location.hash.match(/^#partition=(\d{1,15})$/)?.[1];

async function refreshPartition() {
  const id = chosenPartition();
  markPartition(Number(id));
  const answer = id && (await ask(`status/partition?id=${id}`).catch((error) => error));
  if (id !== chosenPartition()) return;
  byId("partition").hidden = !id;
  if (answer instanceof Error) showNoPartition(id, answer.message);
  else if (answer) showPartition(answer);
}

/** What was last known stays on the page, faded. */
function showTrouble(error) {
  const cause = error instanceof Refusal ? `The node refuses: ${error.message}.` : `The node does not answer (${error.message}).`;
  fill(byId("trouble"), [`${cause} This page keeps trying, and every other node serves it too.`]);
  byId("trouble").hidden = false;
  main.classList.add("stale");
  showVerdict("Unknown", "warn");
  document.title = `${byId("name").textContent}: Unknown`;
}

/** Resolves once one has been given. */
async function askForToken() {
  byId("refusal").hidden = !sessionStorage.getItem(TOKEN);
  sessionStorage.removeItem(TOKEN);
  for (const part of [main, byId("trouble"), byId("forget")]) part.hidden = true;
  showVerdict("", "");
  const [form, input] = [byId("login"), byId("token")];
  form.hidden = false;
  input.focus();
  await next(form, "submit");
  sessionStorage.setItem(TOKEN, input.value.trim());
  form.reset();
  form.hidden = true;
}

const next = (target, event) => new Promise((resolve) => target.addEventListener(event, resolve, { once: true }));

byId("login").onsubmit = (event) => event.preventDefault();
byId("forget").onclick = () => {
  sessionStorage.removeItem(TOKEN);
  location.reload();
};
byId("volume").addEventListener("change", refreshVolume);
addEventListener("hashchange", async () => {
  await refreshPartition();
  byId("partition").scrollIntoView({ block: "nearest" });
});

for (;;) {
  while (document.hidden) await next(document, "visibilitychange");
  try {
    await refresh();
  } catch (error) {
    if (error.status === 401) {
      await askForToken();
      continue;
    }
    showTrouble(error);
  }
  await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
}
