// Turns the nodes' running counts into the cluster's rates and latencies between two refreshes.

const ALL = "+Inf";

let earlier = {};

/** `nodes` has each node's counts. With no earlier ones to compare, the figures are null. */
export function measure(nodes) {
  const [rates, requests, syncs] = [new Map(), new Map(), new Map()];
  let proposals = 0;
  for (const [id, now] of Object.entries(nodes)) {
    const before = earlier[id];
    if (!before || now.at_ms <= before.at_ms || hasRestarted(before, now)) continue;
    const seconds = (now.at_ms - before.at_ms) / 1000;
    rates.set(Number(id), (total(now.requests) - total(before.requests)) / seconds);
    proposals += (now.proposals - before.proposals) / seconds;
    addGrowth(requests, before.requests, now.requests);
    addGrowth(syncs, before.syncs, now.syncs);
  }
  earlier = nodes;
  const quantiles = (buckets) => [0.5, 0.99].map((share) => quantile(buckets, share));
  return {
    rates,
    throughput: rates.size > 0 ? [[...rates.values()].reduce((sum, rate) => sum + rate), proposals] : [null, null],
    latency: quantiles(requests),
    sync: quantiles(syncs),
  };
}

const total = (buckets) => buckets[ALL] ?? 0;

const hasRestarted = (before, now) =>
  now.proposals < before.proposals || ["requests", "syncs"].some((it) => total(now[it]) < total(before[it]));

function addGrowth(sums, before, now) {
  for (const [bound, number] of Object.entries(now)) {
    sums.set(bound, (sums.get(bound) ?? 0) + number - (before[bound] ?? 0));
  }
}

/** As Prometheus estimates it: evenly within a bucket, and never past the last bound. */
function quantile(buckets, share) {
  const rank = share * (buckets.get(ALL) ?? 0);
  if (rank <= 0) return null;
  let [floor, below] = [0, 0];
  for (const [bound, number] of [...buckets].filter(([bound]) => bound !== ALL).sort(([a], [b]) => a - b)) {
    if (number >= rank) return floor + ((bound - floor) * (rank - below)) / (number - below);
    [floor, below] = [Number(bound), number];
  }
  return floor;
}
