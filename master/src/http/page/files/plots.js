// The plots, of what this tab has seen in the last few minutes.

import { byId, compact, duration, fill, swatch, themeColour } from "./dom.js";

/** The time axis grows through these, in seconds. */
const SPANS = [60, 120, 300];
/** Samples further apart are not joined: the tab was hidden, or the node did not answer. */
const GAP_SECONDS = 15;
const MARGIN = { left: 52, top: 8, right: 4, bottom: 18 };
const TONES = ["busy", "alarm"];

const PLOTS = {
  throughput: { labels: ["requests", "proposals"], write: (rate) => (rate == null ? "–" : `${compact(rate)}/s`), least: 10 },
  latency: { labels: ["p50", "p99"], write: duration, least: 0.001 },
  sync: { labels: ["p50", "p99"], write: duration, least: 0.001 },
};

let samples = [];

/** `sample` has a value, or null, for each line of each plot. */
export function plot(sample) {
  const at = Date.now() / 1000;
  samples = [...samples.filter((old) => at - old.at <= SPANS.at(-1)), { ...sample, at }];
  drawAll();
}

function drawAll() {
  if (samples.length > 0) Object.entries(PLOTS).forEach(draw);
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10, 20].find((step) => step * unit >= value);
}

function draw([name, { labels, write, least }]) {
  const [canvas, latest, colours] = [byId(name).querySelector("canvas"), samples.at(-1), TONES.map(themeColour)];
  fill(byId(name).querySelector(".bar > span"),
    labels.flatMap((label, line) => [swatch(colours[line]), `${label} ${write(latest[name][line])}`]));

  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const span = SPANS.find((seconds) => seconds >= latest.at - samples[0].at);
  const top = roundUp(Math.max(least, ...samples.flatMap((sample) => sample[name])));
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const x = (at) => right - ((latest.at - at) / span) * (right - left);
  const y = (value) => bottom - (value / top) * (bottom - MARGIN.top);

  Object.assign(pen, { font: "11px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
  for (const value of [0, top / 2, top]) {
    pen.fillStyle = themeColour("line");
    pen.fillRect(left, Math.round(y(value)), right - left, 1);
    pen.fillStyle = themeColour("quiet");
    pen.fillText(value === 0 ? "0" : write(value), left - 6, y(value));
  }
  pen.fillText("now", right, height - 6);
  pen.textAlign = "left";
  pen.fillText(`${span / 60} min ago`, left, height - 6);

  colours.forEach((strokeStyle, line) => {
    Object.assign(pen, { strokeStyle, lineWidth: 2, lineJoin: "round", lineCap: "round" });
    pen.beginPath();
    samples.forEach((sample, number) => {
      const [value, before] = [sample[name][line], samples[number - 1]];
      if (value === null) return;
      const isJoined = before && before[name][line] !== null && sample.at - before.at < GAP_SECONDS;
      if (!isJoined) pen.moveTo(x(sample.at) - 0.5, y(value));
      pen.lineTo(x(sample.at), y(value));
    });
    pen.stroke();
  });
}

addEventListener("resize", drawAll);
