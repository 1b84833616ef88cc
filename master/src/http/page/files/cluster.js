// The verdict, the problems and warnings, the headline figures and the nodes, from /admin/clusterStatus.

import { badge, byId, count, element, fill, fillTable, nodeColour, swatch } from "./dom.js";

const TONES = { up: "good", draining: "busy", expected: "warn", down: "bad", lost: "bad" };

export function showVerdict(text, tone) {
  byId("verdict").className = `badge ${tone}`;
  fill(byId("verdict"), [text]);
}

/** `leading` counts each node's partitions, and `rates` has its requests a second. */
export function showCluster(status, leading, rates) {
  const isImpaired = status.WithoutQuorum > 0 || status.Leader === 0;
  const [verdict, tone] = status.Healthy ? ["Healthy", "good"] : isImpaired ? ["Impaired", "bad"] : ["Degraded", "warn"];
  document.title = `${status.Name}: ${verdict}`;
  fill(byId("name"), [status.Name]);
  showVerdict(verdict, tone);

  const problems = byId("problems");
  problems.hidden = status.Healthy;
  problems.className = `notice ${tone}`;
  fill(problems, status.Problems.map((problem) => element("li", "", problem)));
  byId("warnings").hidden = status.Warnings.length === 0;
  fill(byId("warnings"), status.Warnings.map((warning) => element("li", "", warning)));

  const up = status.Nodes.filter((node) => node.State === "up").length;
  const figures = [
    ["Nodes up", `${up} of ${status.Nodes.length}`, up < status.Nodes.length && "warn"],
    ["Failures it can bear", count(status.FailuresTolerated), status.FailuresTolerated === 0 && "warn"],
    ["Metadata leader", status.Leader ? `node ${status.Leader}` : "none", !status.Leader && "bad"],
    ["Volumes", count(status.Volumes)],
    ["Partitions", count(status.Partitions)],
    ["Moving", count(status.Moving) + (status.Frozen ? ", frozen" : "")],
  ];
  fill(byId("figures"), figures.map(([name, value, tone]) =>
    element("div", tone || "", element("dt", "", name), element("dd", "", value))));

  showNodes(status, leading, rates);
}

function showNodes(status, leading, rates) {
  const zones = new Set(status.Nodes.map((node) => node.Zone)).size;
  const fate = status.SurvivesZoneLoss ? "any one of them can be lost" : "losing one could cost a quorum";
  fill(byId("zones"), [zones === 1 ? "1 zone" : `${zones} zones; ${fate}`]);

  const gibibytes = (bytes) => count(bytes / 2 ** 30);
  const columns = [
    ["Zone", (node) => node.Zone],
    ["Node", (node) => [swatch(nodeColour(node.ID)), node.ID]],
    ["Address", (node) => node.Addr],
    ["State", (node) => badge(node.State, TONES[node.State])],
    ["Metadata", (node) => (node.ID === status.Leader ? "leader" : node.Voter ? "voter" : "learner")],
    ["Replicas", (node) => count(node.Replicas), "number"],
    ["Leaders", (node) => count(leading.get(node.ID)), "number"],
    ["Requests/s", (node) => count(rates.get(node.ID)), "number"],
    ["Disk", (node) => node.TotalBytes && `${gibibytes(node.UsedBytes)} of ${gibibytes(node.TotalBytes)} GiB`, "number"],
  ];
  const nodes = status.Nodes.toSorted((one, other) => one.Zone.localeCompare(other.Zone) || one.ID - other.ID);
  fillTable(byId("nodes"), columns, nodes);
}
