// The chosen partition: its members, and how far behind each is.

import { badge, byId, count, fill, fillTable, nodeColour, swatch } from "./dom.js";

const TONES = { up: "good", restoring: "busy", silent: "warn", stopped: "bad", down: "bad" };

const COLUMNS = [
  ["Node", (member) => [swatch(nodeColour(member.node)), member.node]],
  ["Address", (member) => member.address],
  ["Zone", (member) => member.zone],
  ["Role", (member) => member.role],
  ["State", (member) => badge(member.state, TONES[member.state])],
  ["Last index", (member) => count(member.last), "number"],
  ["Log lag", (member) => count(member.log_lag), "number"],
  ["Applied", (member) => count(member.applied), "number"],
  ["Apply lag", (member) => count(member.apply_lag), "number"],
];

export function showPartition(partition) {
  const facts = [
    partition.leader ? `led by node ${partition.leader}` : "no leader",
    partition.term !== null && `term ${count(partition.term)}`,
    partition.committed !== null && `committed to ${count(partition.committed)}`,
    `replicas wanted: ${partition.replicas}`,
    partition.moving && "moving",
    partition.pinned && "pinned",
  ];
  fill(byId("partition-name"), [`Partition ${partition.id} of ${partition.volume}`]);
  fill(byId("facts"), [facts.filter(Boolean).join(" · ")]);
  byId("description").textContent = partition.description;
  fillTable(byId("members"), COLUMNS, partition.members);
}

export function showNoPartition(id, reason) {
  fill(byId("partition-name"), [`Partition ${id}`]);
  fill(byId("facts"), [reason]);
  for (const part of ["description", "members"]) byId(part).replaceChildren();
}
