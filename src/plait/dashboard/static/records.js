// The record browser. The page's address holds its filter, so a view can be shared.

import { ask } from "./api.js";
import { $, h, note, show, showFailure, table } from "./dom.js";
import { size, utc, whole } from "./units.js";

const KEPT_ROWS = 200;

function text(shown) {
  if (shown === null) return h("span.quiet", "null");
  return [shown.binary && h("span.hex", "hex"), shown.text, shown.cut && h("span.quiet", ` … ${size(shown.size)} in all`)];
}

function details(row) {
  const headers = row.headers.map(([name, value]) => [h("dt", `header ${name}`), h("dd", text(value))]);
  const fields = h("dl", h("dt", "key"), h("dd", text(row.key)), h("dt", "value"), h("dd", text(row.value)), headers);
  return h("tr.details", h("td", { colspan: 7 }, fields));
}

const tone = (topic) => `c${[...topic].reduce((hash, letter) => (hash * 31 + letter.charCodeAt(0)) % 9973, 0) % 6}`;

export class Records {
  #filter = {};
  #page = null;
  #turn = 0; // an answer that comes after a later question is dropped
  following = true;

  constructor() {
    $("#filter").addEventListener("submit", (event) => {
      event.preventDefault();
      const fields = [...new FormData(event.target)].filter(([, value]) => value);
      const before = location.hash;
      location.hash = `records?${new URLSearchParams(fields)}`;
      if (location.hash === before) this.open(new URLSearchParams(fields));
    });
    $("#older").addEventListener("click", () => this.#go(false, { end: this.#page.start }));
    $("#newer").addEventListener("click", () => this.#go(false, { start: this.#page.end, forwards: true }));
    $("#follow").addEventListener("click", () => (this.following ? this.#follow(false) : this.#go(true, {})));
  }

  open(parameters) {
    const [topic, contains, start] = ["topic", "contains", "start"].map(
      (name) => ($("#filter").elements[name].value = parameters.get(name) ?? ""),
    );
    this.#filter = { topic: topic.trim(), contains };
    this.#page = null;
    show("records", note("Reading…"));
    this.#go(!start, start ? { start, forwards: true } : {});
  }

  /** Adds what is new. If more came than one answer holds, it starts afresh, so the rows never hide a gap. */
  async advance() {
    const [turn, old] = [this.#turn, this.#page];
    const page = await ask("records", { ...this.#filter, start: old?.end ?? 0 });
    if (turn !== this.#turn || old !== this.#page) return;
    if (page.start === old?.end) {
      const rows = [...old.rows, ...page.rows];
      page.rows = rows.slice(-KEPT_ROWS);
      page.start = rows.length > KEPT_ROWS ? page.rows[0].position : old.start;
    }
    this.#show(page);
  }

  #follow(following) {
    this.#turn++;
    this.following = following;
    $("#follow").setAttribute("aria-pressed", following);
    $("#older").disabled = !this.#page?.start;
    $("#newer").disabled = following || !this.#page;
  }

  async #go(following, range) {
    this.#follow(following);
    const turn = this.#turn;
    try {
      const page = await ask("records", { ...this.#filter, ...range });
      if (turn === this.#turn) this.#show(page);
    } catch (error) {
      if (turn === this.#turn) showFailure("records", error);
    }
  }

  #show(page) {
    this.#page = page;
    $("#older").disabled = !page.start;
    $("#newer").disabled = this.following;
    const rows = page.rows.map((row) => this.#row(row)).reverse();
    const headings = [">Position", "Time (UTC)", "Topic", ">Partition", ">Offset", "Key", "Value"];
    const range = page.end > page.start ? ` in positions ${whole(page.start)} to ${whole(page.end - 1)}` : "";
    const found = rows.length ? `${rows.length} found${range}, newest first.` : `Nothing found${range}.`;
    show("records", note(`${found} The tail is at ${whole(page.tail)}.`), rows.length && table(headings, rows));
  }

  #row(row) {
    const line = h(
      "tr.record",
      { tabindex: 0 },
      h("td.number", whole(row.position)),
      h("td.quiet", utc(row.timestamp)),
      h("td.topic", h(`i.${tone(row.topic)}`), row.topic),
      h("td.number", row.partition),
      h("td.number", whole(row.offset)),
      h("td.key", text(row.key)),
      h("td.value", text(row.value)),
    );
    const toggle = () => {
      this.#follow(false);
      if (line.nextSibling?.matches(".details")) line.nextSibling.remove();
      else line.after(details(row));
    };
    line.addEventListener("click", toggle);
    line.addEventListener("keydown", (event) => event.key === "Enter" && toggle());
    return line;
  }
}
