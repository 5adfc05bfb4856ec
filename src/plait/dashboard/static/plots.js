// Throughput, latency and network over the last minute.

import { $, h, show, svg } from "./dom.js";
import { WINDOW_SECONDS, now } from "./rates.js";
import { duration, short, size, whole } from "./units.js";

const HEIGHT = 112;
const MARGIN = { left: 52, top: 8, bottom: 18 };
const GAP_SECONDS = 5; // a line is broken where samples are further apart

function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * [1, 2, 3, 4, 6, 8, 10].find((step) => step * magnitude >= value);
}

/** The stretches in which the history has a value. */
function stretches(history, key) {
  const found = [];
  for (const [index, sample] of history.entries()) {
    const previous = history[index - 1];
    if (sample[key] === null) continue;
    if (!previous || previous[key] === null || sample.time - previous.time > GAP_SECONDS) found.push([]);
    found.at(-1).push(sample);
  }
  return found;
}

function plot(id, history, lines, format, least) {
  const width = $(`#${id} .body`).clientWidth;
  const top = roundUp(Math.max(least, ...history.flatMap((sample) => lines.map(({ key }) => sample[key]))));
  const floor = HEIGHT - MARGIN.bottom;
  const x = (time) => width - 3 - ((now() - time) / WINDOW_SECONDS) * (width - 3 - MARGIN.left);
  const y = (value) => floor - (value / top) * (floor - MARGIN.top);
  const grid = [0, top / 2, top].map((value) => [
    svg("line", { class: "rule", x1: MARGIN.left, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  const curves = lines.map(({ key, tone }) =>
    stretches(history, key).map((samples) => {
      const path = `M${samples.map((sample) => `${x(sample.time)},${y(sample[key])}`).join("L")}`;
      return [
        svg("path", { class: `area ${tone}`, d: `${path}V${floor}H${x(samples[0].time)}z` }),
        svg("path", { class: `line ${tone}`, d: `${path}h0` }),
      ];
    }),
  );
  return svg(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": `${id} over the last minute` },
    grid,
    curves,
    svg("text", { x: MARGIN.left, y: HEIGHT - 2 }, `${WINDOW_SECONDS} s ago`),
    svg("text", { x: width, y: HEIGHT - 2, "text-anchor": "end" }, "now"),
  );
}

function panel(id, history, figures, axis, least) {
  const latest = history.at(-1);
  const legend = figures.map(({ key, tone, format, label }) =>
    h("span", h("b", latest[key] === null ? "–" : format(latest[key])), tone && h(`i.${tone}`), label),
  );
  const lines = figures.filter(({ tone }) => tone);
  show(id, h("div.figures", legend), plot(id, history, lines, axis, least));
}

export function showPlots(history) {
  const perSecond = (bytes) => `${size(bytes)}/s`;
  const throughput = [
    { key: "records", tone: "c0", format: whole, label: "records/s" },
    { key: "bytes", format: perSecond, label: "appended" },
  ];
  const latency = [
    { key: "median", tone: "c1", format: duration, label: "median" },
    { key: "slow", tone: "c2", format: duration, label: "99th percentile" },
  ];
  const traffic = [
    { key: "received", tone: "c3", format: perSecond, label: "in" },
    { key: "sent", tone: "c4", format: perSecond, label: "out" },
  ];
  panel("throughput", history, throughput, short, 10);
  panel("latency", history, latency, duration, 0.001);
  panel("traffic", history, traffic, size, 1000);
}
