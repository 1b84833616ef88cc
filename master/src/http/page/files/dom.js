// Builds elements and writes figures. A string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export const badge = (text, tone) => element("span", `badge ${tone}`, text);

export function swatch(colour) {
  const made = element("span", "swatch");
  made.style.background = colour;
  return made;
}

/** Replaces the children only if they differ, so that a selection or the focus outlives a refresh. */
export function fill(parent, children) {
  const nodes = [...element("div", "", ...children).childNodes];
  const old = parent.childNodes;
  if (nodes.length !== old.length || nodes.some((node, at) => !node.isEqualNode(old[at]))) {
    parent.replaceChildren(...nodes);
  }
}

/** A column is its heading, what it shows of a row, and optionally a class. */
export function fillTable(table, columns, rows) {
  const line = (tag, content) =>
    element("tr", "", ...columns.map((column) => element(tag, column[2] ?? "", ...[content(column) ?? "–"].flat())));
  fill(table, [line("th", ([heading]) => heading), ...rows.map((row) => line("td", ([, show]) => show(row)))]);
}

export const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** The golden angle keeps the hues of near ids far apart. */
export const nodeColour = (id) => `hsl(${(75 + id * 137.508) % 360} 55% 55%)`;

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (number) => (number == null ? "–" : whole.format(number));
export const compact = (number) => (number == null ? "–" : short.format(number));

export function duration(seconds) {
  if (seconds == null) return "–";
  return seconds < 1 ? `${Number((seconds * 1000).toPrecision(2))} ms` : `${Number(seconds.toPrecision(2))} s`;
}

export function size(bytes) {
  if (bytes == null) return "–";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
