// Wires the panels to the server. Only what is in view is asked for.

import { Unreachable, ask, repeat } from "./api.js";
import { $, showFailure } from "./dom.js";
import { say, showHealth, showServers } from "./health.js";
import { LISTS } from "./lists.js";
import { showPlots } from "./plots.js";
import { Rates } from "./rates.js";
import { Records } from "./records.js";
import { Shards } from "./shards.js";

const rates = new Rates();
const shards = new Shards();
const records = new Records();
const inOverview = () => !$("#overview-view").hidden;
let latest = null;

function route() {
  const [name, query] = location.hash.slice(1).split(/\?(.*)/);
  const view = name === "records" ? name : "overview";
  for (const other of ["overview", "records"]) {
    $(`#${other}-view`).hidden = other !== view;
    $(`nav a[href="#${other}"]`).setAttribute("aria-current", other === view);
  }
  if (view === "records") records.open(new URLSearchParams(query));
  else draw();
}

function draw() {
  if (!latest || !inOverview()) return;
  showServers(latest, rates.byServer);
  showPlots(rates.history);
  if (!$("#shards > .failure")) shards.show(latest.status, rates.history);
}

async function refreshStatus() {
  latest = await ask("status");
  rates.add(latest);
  document.body.className = "";
  $("#version").textContent = `${location.host} · version ${latest.version}`;
  showHealth(latest.status);
  draw();
}

function loseStatus(error) {
  document.body.className = error instanceof Unreachable ? "stale unreachable" : "stale";
  say("bad", `Health is unknown: ${error.message}.`);
}

async function refreshShards() {
  shards.add(await ask("shards"));
  if (latest) shards.show(latest.status, rates.history);
}

function poll(id, work, options) {
  repeat(work, (error) => showFailure(id, error), options);
}

addEventListener("hashchange", route);
addEventListener("resize", draw);
route();
repeat(refreshStatus, loseStatus, { everyMs: 1000 });
poll("shards", refreshShards, { everyMs: 1000, wanted: inOverview });
poll("records", () => records.advance(), { everyMs: 1000, thrift: 20, wanted: () => !inOverview() && records.following });
for (const [name, show] of Object.entries(LISTS)) {
  const wanted = () => inOverview() || (name === "topics" && !$("#topic-names").children.length);
  poll(name, async () => show(await ask(name)), { everyMs: 3000, thrift: 20, wanted });
}
