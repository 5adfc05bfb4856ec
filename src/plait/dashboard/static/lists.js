// Topics, consumer groups, objects and stream jobs.

import { $, bar, h, note, pill, show, table } from "./dom.js";
import { counted, duration, size, whole } from "./units.js";

const GROUP_STATES = { Stable: ["stable", "good"], Empty: ["idle", "plain"] };
const JOB_TONES = { running: "good", failed: "bad", stopped: "warn", finished: "plain" };
const SIZES = { queue: "item", latch: "count", semaphore: "free permit", map: "key", set: "member" };

function list(id, { rows, total }, nothing, headings, row, ...notes) {
  const more = total > rows.length && note(`And ${whole(total - rows.length)} more.`);
  show(id, rows.length ? table(headings, rows.map(row)) : note(nothing), more, ...notes);
}

const twoLines = (first, second) => h("td.name", { title: `${first}\n${second}` }, first, h("small", second));

/** Goes before a figure that rests on a partition's end, which no replica may have confirmed. */
const atLeast = ({ stale }) => (stale ? "≥ " : "");

function topics(report) {
  $("#topic-names").replaceChildren(...report.rows.map(({ name }) => h("option", { value: name })));
  list("topics", report, "There are no topics yet.", ["Topic", ">Partitions", ">Appended", ">Size"], (topic) =>
    h(
      "tr",
      h("td.name", h("a", { href: `#records?${new URLSearchParams({ topic: topic.name })}` }, topic.name)),
      h("td.number", whole(topic.partitions)),
      h("td.number", atLeast(topic) + whole(topic.appended)),
      h("td.number", atLeast(topic) + size(topic.bytes)),
    ),
  );
}

function groups(report) {
  const worst = Math.max(1, ...report.rows.map(({ lag }) => lag));
  list("groups", report, "No group has read yet.", ["Group", "State", ">Lag"], (group) =>
    h(
      "tr",
      twoLines(group.name, [counted(group.members, "member"), group.topics.join(", ")].filter(Boolean).join(" · ")),
      h("td", pill(...(GROUP_STATES[group.state] ?? ["rebalancing", "warn"]))),
      h("td.number", atLeast(group) + whole(group.lag), bar(group.lag / worst, "c2")),
    ),
  );
}

function standing({ kind, size, held, holders }) {
  if (kind === "lock" || kind === "election") {
    return held ? `held by ${holders[0].owner}, fence ${holders[0].fence}` : "free";
  }
  const taken = held ? `, ${whole(held)} ${kind === "queue" ? "taken" : "holding"}` : "";
  return SIZES[kind] ? counted(size, SIZES[kind]) + taken : "";
}

function objects(report) {
  const unread = report.unread_namespaces && note(`${counted(report.unread_namespaces, "more namespace")} not read.`);
  const row = (object) =>
    h(
      "tr",
      twoLines((object.namespace === "default" ? "" : `${object.namespace} / `) + object.name, standing(object)),
      h("td", pill(object.kind, object.held ? "accent" : "plain")),
      h("td.number", object.waiting ? whole(object.waiting) : h("span.quiet", "–")),
    );
  list("objects", report, "There are no shared objects yet.", ["Object", "Kind", ">Waiting"], row, unread);
}

function recovery({ predicted_recovery: predicted, recover_within: target }) {
  if (predicted === null) return "–";
  if (target === null) return duration(predicted);
  const tone = predicted > target ? "bad" : "c1";
  return [duration(predicted), h("span.quiet", ` of ${duration(target)}`), bar(predicted / target, tone)];
}

function jobs(report) {
  const headings = ["Job", "State", "Standby mode", ">Predicted recovery", ">Workers", ">Records/s", ">Lag", ">Written"];
  const row = (job) => [
    h(
      "tr",
      twoLines(job.name, `${job.guarantee} recovery`),
      h("td", pill(job.state, JOB_TONES[job.state])),
      twoLines(job.mode.replaceAll("_", " "), job.reason),
      h("td.number", recovery(job)),
      [job.workers.length, job.input_rate].map((count) => h("td.number", whole(count))),
      h("td.number", atLeast(job) + whole(job.lag)),
      h("td.number", whole(job.written)),
    ),
    job.failure && h("tr", h("td", { colspan: headings.length }, h("pre.failure", job.failure))),
  ];
  const nothing = report.unreadable.length ? "" : "No stream job has run yet.";
  list("jobs", report, nothing, headings, row, ...report.unreadable.map((reason) => note(reason)));
}

export const LISTS = { topics, groups, objects, jobs };
