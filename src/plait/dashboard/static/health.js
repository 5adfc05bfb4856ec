// The log's health in one sentence, and its servers.

import { $, h, pill, show } from "./dom.js";
import { counted, size, whole } from "./units.js";

const TONES = { up: "good", down: "bad", draining: "warn", drained: "plain" };

export function say(tone, sentence, problems = []) {
  $("#health").className = tone;
  if ($("#sentence").textContent !== sentence) $("#sentence").textContent = sentence;
  $("#problems").replaceChildren(...problems.map(({ layer, message }) => h("li", pill(layer, "plain"), message)));
  document.title = tone === "good" ? "Plait" : `Plait: ${tone === "bad" ? "trouble" : "needs care"}`;
}

export function showHealth({ writable, problems, servers, open_shards, replicas }) {
  const [first, ...others] = problems;
  const up = servers.filter((server) => server.state !== "down").length;
  const copies = replicas === 1 ? "synced to disk" : `synced to ${replicas} disks`;
  if (!writable) say("bad", `Appends are not accepted: ${first.message}.`, others);
  else if (first) say("warn", `Appends are accepted, but ${first.message}.`, others);
  else {
    const ordering = `${counted(up, "server")} ${up === 1 ? "orders" : "order"} ${counted(open_shards, "shard")}`;
    say("good", `All is well: ${ordering}, and every record is ${copies}.`);
  }
}

function serverCard(server, counts, rate, isSequencer) {
  const fact = (label, value) => h("div", h("dt", label), h("dd", value ?? "–"));
  const known = (value, format) => (value === null || value === undefined ? null : format(value));
  const { stored_bytes: stored, free_bytes: free } = server;
  return h(
    `article.card.server.${server.state}`,
    h(
      "div.title",
      h("b", `Server ${server.id}`),
      h("span.address", server.address, server.zone && ` · zone ${server.zone}`),
      isSequencer && pill("sequencer", "accent"),
      pill(server.state, TONES[server.state]),
    ),
    h(
      "dl",
      fact("records/s", known(rate, whole)),
      fact("connections", known(counts?.connections, whole)),
      fact("behind", known(server.lag_cuts, (cuts) => counted(cuts, "cut"))),
      fact("clock", known(server.clock_skew_ms, (ms) => `${ms > -0.5 ? "+" : "−"}${whole(Math.abs(ms))} ms`)),
      fact("stored", known(stored, size)),
      fact("free", known(free, size)),
    ),
    server.shards_to_copy ? h("p.note", `${counted(server.shards_to_copy, "shard")} to copy elsewhere`) : null,
  );
}

export function showServers({ status, counts }, rates) {
  const cards = status.servers.map((server, index) =>
    serverCard(server, counts[index], rates.get(server.id), server.address === status.sequencer),
  );
  show("servers", cards);
}
