// Turns the servers' counts into rates. The history is this page's own, and begins when it is opened.

import { sum } from "./units.js";

export const WINDOW_SECONDS = 60;
export const now = () => performance.now() / 1000;

/** Adds a sample to a history, and drops what has left the window. */
export function remember(history, sample) {
  history.push({ time: now(), ...sample });
  while (history[0].time < now() - WINDOW_SECONDS) history.shift();
}

/** Interpolates within a bucket, as Prometheus does. */
export function quantile(share, counts, bounds) {
  let rank = share * sum(counts);
  for (const [index, count] of counts.entries()) {
    if (count && rank <= count) {
      const low = bounds[index - 1] ?? 0;
      return low + (((bounds[index] ?? low) - low) * rank) / count;
    }
    rank -= count;
  }
  return null;
}

export class Rates {
  history = [];
  byServer = new Map(); // records a second
  #before = new Map();

  add({ status, counts, bounds }) {
    const latest = new Map(status.servers.map((server, index) => [server.id, counts[index]]));
    // A server that is new, silent or restarted has no rate yet.
    const pairs = [...latest]
      .map(([id, after]) => ({ id, after, before: this.#before.get(id) }))
      .filter(({ before, after }) => before && after)
      .filter(({ before, after }) => after.uptime_seconds > before.uptime_seconds && after.records >= before.records);
    const rate = ({ before, after }, name) =>
      Math.max(after[name] - before[name], 0) / (after.uptime_seconds - before.uptime_seconds);
    const total = (name) => (pairs.length ? sum(pairs.map((pair) => rate(pair, name))) : null);
    const durations = [...bounds, Infinity].map((_, n) =>
      sum(pairs.map(({ before, after }) => after.durations[n] - before.durations[n])),
    );
    this.#before = latest;
    this.byServer = new Map(pairs.map((pair) => [pair.id, rate(pair, "records")]));
    remember(this.history, {
      cut: status.cut,
      records: total("records"),
      bytes: total("bytes"),
      received: total("received_bytes"),
      sent: total("sent_bytes"),
      median: quantile(0.5, durations, bounds),
      slow: quantile(0.99, durations, bounds),
    });
  }
}
