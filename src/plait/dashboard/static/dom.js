// Builds the page. A string only ever becomes a text node, and the page's policy refuses any other way.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const $ = (selector) => document.querySelector(selector);

/** `h("td.number.quiet", "12")`. The first child may be an object of attributes. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, children[0]?.constructor === Object ? children.shift() : {}, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const pill = (text, tone) => h(`span.pill.${tone}`, text);
export const note = (...text) => h("p.note", ...text);

/** A heading that begins with ">" is over numbers. */
export function table(headings, rows) {
  const cells = headings.map((text) => (text[0] === ">" ? h("th.number", text.slice(1)) : h("th", text)));
  return h("table", h("thead", h("tr", cells)), h("tbody", rows));
}

export function bar(share, tone) {
  const filled = h(`span.${tone}`);
  filled.style.width = `${100 * Math.min(Math.max(share, 0), 1)}%`;
  return h("span.bar", filled);
}

/** Replaces a panel's content, unless someone is selecting text in it. */
export function show(id, ...content) {
  const body = $(`#${id} .body`);
  const selection = getSelection();
  $(`#${id} > .failure`)?.remove();
  if (selection.type !== "Range" || !body.contains(selection.anchorNode)) {
    body.replaceChildren(...content.flat().filter(Boolean));
  }
}

/** What the panel had stays, dimmed. */
export function showFailure(id, error) {
  $(`#${id} > .failure`)?.remove();
  $(`#${id} .body`).before(h("p.failure", error.message));
}
