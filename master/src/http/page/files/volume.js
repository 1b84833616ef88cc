// The chosen volume: its ranges as a heat map, and the splits and merges under way.

import { byId, compact, count, element, fill, fillTable, size } from "./dom.js";

/** Neighbours share a cell beyond this many, and the table lists only so many partitions. */
const [MAX_CELLS, MAX_ROWS] = [256, 20];

const bounds = (first, last) => `${first.Start || "the start"} to ${last.End ?? "the end"}`;
const link = (id) => Object.assign(element("a", "", id), { href: `#partition=${id}` });
const sum = (ranges, field) => ranges.reduce((total, range) => total + range[field], 0);

const COLUMNS = [
  ["Partition", (range) => link(range.PartitionID)],
  ["Range", (range) => bounds(range, range)],
  ["Size", (range) => size(range.UsedSize), "number"],
  ["Operations/s", (range) => count(range.Load), "number"],
];

/** A cell is as wide as its share of the bytes, and as hot as its load is beside the busiest. */
function cellsOf(ranges) {
  const each = Math.ceil(ranges.length / MAX_CELLS);
  const groups = Array.from({ length: Math.ceil(ranges.length / each) }, (_, at) => ranges.slice(at * each, (at + 1) * each));
  const [total, busiest] = [sum(ranges, "UsedSize"), Math.max(1, ...groups.map((group) => sum(group, "Load")))];
  return groups.map((group) => {
    const [bytes, load] = [sum(group, "UsedSize"), sum(group, "Load")];
    const cell = element("a", "");
    cell.href = `#partition=${group[0].PartitionID}`;
    cell.title = `${bounds(group[0], group.at(-1))}\n${size(bytes)}, ${compact(load)} operations/s`;
    cell.style.flexGrow = total > 0 ? bytes / total * 1000 : 1;
    cell.style.setProperty("--heat", `${Math.round((100 * load) / busiest)}%`);
    return cell;
  });
}

function describe({ From, To, Start, IsMerge, IsRouted }) {
  const work = IsMerge ? `Partition ${From} is merging into ${To}` : `Partition ${From} is splitting at ${Start}, into ${To}`;
  return element("li", "", `${work}: ${IsRouted ? "tidying up" : "copying"}`);
}

export function showVolume(name, volume) {
  const { Ranges: ranges, CalledOff: setback } = volume;
  const limit = volume.SplitBytes > 0 ? `splits at ${size(volume.SplitBytes)}` : "does not split by itself";
  fill(byId("volume-name"), [`Volume ${name}`]);
  fill(byId("volume-facts"), [`${volume.Layout} · ${count(ranges.length)} partitions · ${limit}`]);
  fill(byId("heat"), cellsOf(ranges));
  const calledOff = setback ? [element("li", "quiet", `The last hand-over to be called off was from ${setback.From} to ${setback.To}: ${setback.Reason}`)] : [];
  fill(byId("hand-overs"), [...volume.HandOvers.map(describe), ...calledOff]);
  const notable = new Set(ranges.toSorted((one, other) => other.Load - one.Load || other.UsedSize - one.UsedSize).slice(0, MAX_ROWS));
  fillTable(byId("ranges"), COLUMNS, ranges.filter((range) => notable.has(range)));
}

export function showNoVolume(name, reason) {
  fill(byId("volume-name"), [`Volume ${name}`]);
  fill(byId("volume-facts"), [reason]);
  for (const part of ["heat", "hand-overs", "ranges"]) byId(part).replaceChildren();
}
