// The map: a square for each partition, volume by volume. The route gives each one's kind as a character.
//
// It is drawn as an image of one pixel a partition, scaled up, so its cost hardly grows with their number.

import { byId, count, element, fill, nodeColour, swatch, themeColour } from "./dom.js";

const FIRST_KIND = "0".charCodeAt(0);
/** Squares shrink until the map is about this high. Past the smallest size it grows instead. */
const HEIGHT = 220;
const [SMALLEST, LARGEST] = [2, 28];
const MAX_HEIGHT = 8192;

const HEALTH = {
  healthy: ["healthy", "good"],
  moving: ["moving", "busy"],
  under_replicated: ["under-replicated", "warn"],
  leaderless: ["no leader", "alarm"],
  no_quorum: ["no quorum", "bad"],
  unknown: ["unknown", "none"],
};

const [canvas, tip, marker] = ["map", "tip", "marker"].map(byId);

let map = { volumes: [], runs: [], kinds: [], cells: "" };
/** The cells that are shown, from `start` to before `end`, and their layout. */
let grid = { start: 0, end: 0, size: LARGEST, columns: 1 };
let selected = null;

const kindAt = (cell) => map.cells.charCodeAt(cell) - FIRST_KIND;
const volumeAt = (cell) => map.volumes.findLast((volume) => volume.start <= cell);

function idAt(cell) {
  const run = map.runs.findLast(({ start }) => start <= cell);
  return run.first + cell - run.start;
}

function cellOf(id) {
  const run = map.runs.find(({ first, length }) => first <= id && id < first + length);
  return run ? run.start + id - run.first : -1;
}

function countKinds(start, end) {
  const counts = new Uint32Array(map.kinds.length);
  for (let cell = start; cell < end; cell++) counts[kindAt(cell)]++;
  return counts;
}

/** The entry of the legend that a kind falls under. */
function entryOf({ health, leader }) {
  if (byId("colouring").value === "health") {
    const [label, tone] = HEALTH[health];
    return { label, colour: themeColour(tone), rank: Object.keys(HEALTH).indexOf(health) };
  }
  if (leader === null) return { label: "no leader", colour: themeColour("none"), rank: Infinity };
  return { label: `node ${leader}`, colour: nodeColour(leader), rank: leader };
}

/** Draws a new map, and returns how many partitions each node leads. */
export function showMap(latest) {
  map = latest;
  map.volumes.reduce((start, volume) => (volume.start = start) + volume.partitions, 0);
  map.runs.reduce((start, run) => (run.start = start) + run.length, 0);
  const menu = byId("volume");
  const [chosen, names] = [menu.value, map.volumes.map((volume) => volume.name).sort()];
  fill(menu, [new Option("all", ""), ...names.map((name) => new Option(name))]);
  if (menu.value !== chosen && names.includes(chosen)) menu.value = chosen;
  draw();

  const leading = new Map();
  countKinds(0, map.cells.length).forEach((number, kind) => {
    const { leader } = map.kinds[kind];
    leading.set(leader, (leading.get(leader) ?? 0) + number);
  });
  return leading;
}

export function markPartition(id) {
  selected = id;
  const { start, end, size, columns } = grid;
  const cell = cellOf(id);
  marker.hidden = cell < start || cell >= end;
  const [row, column, side] = [Math.floor((cell - start) / columns), (cell - start) % columns, size - gapOf(size)];
  Object.assign(marker.style, { left: `${column * size}px`, top: `${row * size}px`, width: `${side}px`, height: `${side}px` });
}

const gapOf = (size) => (size >= 14 ? 2 : size >= 5 ? 1 : 0);

function layOut() {
  const only = map.volumes.find((volume) => volume.name === byId("volume").value);
  const [start, cells] = only ? [only.start, only.partitions] : [0, map.cells.length];
  const width = Math.max(byId("field").clientWidth, LARGEST);
  const smallest = cells * SMALLEST ** 2 > width * MAX_HEIGHT ? 1 : SMALLEST;
  const size = Math.max(smallest, Math.min(LARGEST, Math.floor(Math.sqrt((width * HEIGHT) / cells))));
  const columns = Math.floor(width / size);
  return { start, end: start + cells, size, columns, rows: Math.max(1, Math.ceil(cells / columns)) };
}

/** Each colour as one pixel of an image. */
function pixelsOf(colours) {
  const pen = new OffscreenCanvas(colours.length + 1, 1).getContext("2d", { willReadFrequently: true });
  colours.forEach((colour, at) => {
    pen.fillStyle = colour;
    pen.fillRect(at, 0, 1, 1);
  });
  return new Uint32Array(pen.getImageData(0, 0, colours.length + 1, 1).data.buffer);
}

function draw() {
  const began = performance.now();
  grid = layOut();
  const { start, end, size, columns, rows } = grid;
  const entries = map.kinds.map(entryOf);
  const palette = pixelsOf(entries.map((entry) => entry.colour));
  const image = new ImageData(columns, rows);
  const pixels = new Uint32Array(image.data.buffer);
  for (let cell = start; cell < end; cell++) pixels[cell - start] = palette[kindAt(cell)];
  const small = new OffscreenCanvas(columns, rows);
  small.getContext("2d").putImageData(image, 0, 0);

  [canvas.width, canvas.height] = [columns * size, rows * size];
  const [pen, gap] = [canvas.getContext("2d"), gapOf(size)];
  pen.imageSmoothingEnabled = false;
  pen.drawImage(small, 0, 0, canvas.width, canvas.height);
  if (gap > 0) {
    for (let column = 1; column <= columns; column++) pen.clearRect(column * size - gap, 0, gap, canvas.height);
    for (let row = 1; row <= rows; row++) pen.clearRect(0, row * size - gap, canvas.width, gap);
  }
  drawLegend(entries);
  markPartition(selected);
  performance.clearMeasures("map");
  performance.measure("map", { start: began });
}

function drawLegend(entries) {
  const totals = new Map();
  countKinds(grid.start, grid.end).forEach((number, kind) => {
    const entry = entries[kind];
    if (number > 0) totals.set(entry.label, { ...entry, number: number + (totals.get(entry.label)?.number ?? 0) });
  });
  const buttons = [...totals.values()].sort((one, other) => one.rank - other.rank).map(({ label, colour, number }) =>
    Object.assign(element("button", "", swatch(colour), `${label}: ${count(number)}`), {
      title: "Go to the next of these",
      onclick: () => selectNext(label),
    }));
  fill(byId("legend"), buttons.length > 0 ? buttons : ["There are no volumes yet."]);
}

/** One bad square in 100,000 is hard to see, and harder to hit. */
function selectNext(label) {
  const { start, end } = grid;
  const isWanted = map.kinds.map((kind) => entryOf(kind).label === label);
  const after = marker.hidden ? 0 : cellOf(selected) - start + 1;
  for (let step = 0; step < end - start; step++) {
    const cell = start + ((after + step) % (end - start));
    if (isWanted[kindAt(cell)]) return select(idAt(cell));
  }
}

function select(id) {
  location.hash = `partition=${id}`;
}

function cellUnder({ offsetX, offsetY }) {
  const { start, end, size, columns } = grid;
  const cell = start + Math.floor(offsetY / size) * columns + Math.floor(offsetX / size);
  return start <= cell && cell < end ? cell : null;
}

canvas.onclick = (event) => {
  const cell = cellUnder(event);
  if (cell !== null) select(idAt(cell));
};
canvas.onmousemove = (event) => {
  const cell = cellUnder(event);
  tip.hidden = cell === null;
  if (tip.hidden) return;
  const { health, leader } = map.kinds[kindAt(cell)];
  tip.textContent = `Partition ${idAt(cell)} of ${volumeAt(cell).name}\n${HEALTH[health][0]}${leader ? `, led by node ${leader}` : ""}`;
  tip.style.left = `${Math.max(0, Math.min(event.offsetX + 12, canvas.width - tip.offsetWidth))}px`;
  tip.style.top = `${event.offsetY + 16}px`;
};
canvas.onmouseleave = () => (tip.hidden = true);
byId("find").onsubmit = (event) => {
  event.preventDefault();
  select(byId("wanted").valueAsNumber);
};
byId("volume").onchange = byId("colouring").onchange = draw;
addEventListener("resize", draw);
