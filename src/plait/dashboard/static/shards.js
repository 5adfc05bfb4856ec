// A lane for each open shard: where its copies are, and how many records the cuts took from it over time.

import { $, h, note, show, svg } from "./dom.js";
import { WINDOW_SECONDS, now, remember } from "./rates.js";
import { counted, whole } from "./units.js";

const HEAD = 24;
const LANE = 34;
const NAME_WIDTH = 84;
const FIGURES_WIDTH = 250;
const LEAST_LANE_WIDTH = 240;
const LABEL_WIDTH = 110;
const TONES = 6;
const MAX_FINALIZED_LANES = 8;

export class Shards {
  #history = [];
  #latest = null;
  #finalized = []; // each keeps its lane until its records have left the window

  add(report) {
    const before = this.#latest;
    const lengths = new Map(before?.rows.map((shard) => [shard.id, shard.records]));
    this.#latest = { ...report, time: now() };
    if (!before) return;
    const gone = before.rows.filter(({ id }) => !report.rows.some((shard) => shard.id === id));
    this.#finalized = [...this.#finalized, ...gone.map((shard) => ({ ...shard, ended: now() }))]
      .filter(({ ended }) => ended > now() - WINDOW_SECONDS)
      .slice(-MAX_FINALIZED_LANES);
    const seconds = now() - before.time;
    const rates = report.rows.map(({ id, records }) => [id, Math.max(records - (lengths.get(id) ?? 0), 0) / seconds]);
    remember(this.#history, { seconds, rates: new Map(rates) });
  }

  /** `cuts` is a history with the number of the last cut in each sample. */
  show(status, cuts) {
    if (!this.#latest) return;
    const { rows, total, finalized } = this.#latest;
    const lanes = [...rows, ...this.#finalized].sort((a, b) => a.id - b.id);
    const step = status.servers.length > 6 ? 30 : 62;
    const left = NAME_WIDTH + step * status.servers.length + 16;
    const width = Math.max($("#shards .body").clientWidth, left + LEAST_LANE_WIDTH + FIGURES_WIDTH);
    const right = width - FIGURES_WIDTH;
    const height = HEAD + LANE * lanes.length;
    const frame = {
      width,
      left,
      right,
      x: (time) => Math.max(right - ((now() - time) / WINDOW_SECONDS) * (right - left), left),
      column: new Map(status.servers.map(({ address }, n) => [address, NAME_WIDTH + step * (n + 0.5)])),
      peak: Math.max(1, ...this.#history.map(({ rates }) => Math.max(...rates.values()))),
    };
    const servers = status.servers.map(({ id, address, state }) => {
      const x = frame.column.get(address);
      return [
        svg("text", { x, y: 12, "text-anchor": "middle", class: state }, step > 30 ? `server ${id}` : id),
        svg("line", { class: "rule", x1: x, x2: x, y1: HEAD - 4, y2: height }),
      ];
    });
    const drawing = svg(
      "svg",
      { width, height, role: "img", "aria-label": "the open shards" },
      servers,
      lanes.map((shard, n) => this.#lane(shard, HEAD + LANE * n, `c${shard.id % TONES}`, frame)),
      cutMarks(cuts, height, frame),
      figures(12, frame, "", ["records/s", "records", "partitions"]),
    );
    const more = total > rows.length ? `, of which ${rows.length} are drawn` : "";
    const legend = h(
      "div.legend",
      h("span", h("i.primary"), "primary", status.replicas > 1 && [h("i.backup"), "backup"]),
      h("span", `${counted(total, "open shard")}${more}, ${whole(finalized)} finalized`),
      h("span", `${cutRate(cuts)} cuts/s`),
      h("span", `tail at position ${whole(status.tail)}`),
    );
    show("shards", lanes.length ? drawing : note("No shard is open."), legend);
  }

  #lane(shard, top, tone, frame) {
    const middle = top + LANE / 2;
    const floor = top + LANE - 4;
    const columns = [shard.primary, ...shard.backups].map((address) => frame.column.get(address)).filter(Boolean);
    const bars = this.#history.map(({ time, seconds, rates }) => {
      const [from, to] = [frame.x(time - seconds), frame.x(time) - 2];
      const rate = rates.get(shard.id);
      return rate && to > from ? `M${from},${floor}v${-1 - ((LANE - 9) * rate) / frame.peak}H${to}V${floor}z` : "";
    });
    const rate = this.#history.at(-1)?.rates.get(shard.id);
    const numbers = [rate === undefined ? "–" : whole(rate), whole(shard.records), whole(shard.partitions)];
    return svg(
      "g",
      { class: `lane ${shard.ended ? "plain finalized" : tone}` },
      svg("text", { class: "strong", x: 0, y: middle + 4 }, `Shard ${shard.id}`),
      svg("path", { class: "line", d: columns.map((x, n) => `${n ? "L" : "M"}${x},${middle}`).join("") }),
      columns.map((cx, n) => svg("circle", { class: n ? "backup" : "primary", cx, cy: middle, r: n ? 5.5 : 7 })),
      svg("line", { class: "rule", x1: frame.left, x2: frame.right, y1: floor, y2: floor }),
      svg("path", { class: "bars", d: bars.join("") }),
      figures(middle + 4, frame, "figure", shard.ended ? ["finalized"] : numbers),
    );
  }
}

function figures(y, { width }, style, texts) {
  const edges = [width - 178, width - 76, width];
  return texts.map((text, n) => svg("text", { class: style, x: edges[n], y, "text-anchor": "end" }, text));
}

function cutRate(cuts) {
  const [before, after] = cuts.slice(-2);
  return after ? whole(Math.max(after.cut - before.cut, 0) / (after.time - before.time)) : "–";
}

/** The newest cut, and an earlier one every ten seconds, which travels with its records. */
function cutMarks(cuts, height, { x, left, right }) {
  const mark = (at, cut, style) =>
    svg(
      "g",
      { class: style },
      svg("line", { x1: at, x2: at, y1: 2, y2: height }),
      svg("text", { x: at - 6, y: 12, "text-anchor": "end" }, `cut ${whole(cut)}`),
    );
  const marks = [mark(right, cuts.at(-1).cut, "cut newest")];
  let edge = right;
  for (let n = cuts.length - 1; n > 0; n--) {
    const [{ time, cut }, before] = [cuts[n], cuts[n - 1]];
    const due = Math.floor(time / 10) > Math.floor(before.time / 10) && cut > before.cut;
    if (due && x(time) < edge - LABEL_WIDTH && x(time) > left + LABEL_WIDTH * 0.7) {
      marks.push(mark((edge = x(time)), cut, "cut"));
    }
  }
  return marks;
}
