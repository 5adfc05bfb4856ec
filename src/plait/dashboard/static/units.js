// Numbers as people read them.

const three = (value) => String(Number(value.toPrecision(3)));

function scaled(value, units) {
  const step = Math.min(Math.max(Math.floor(Math.log10(Number(three(value))) / 3), 0), units.length - 1);
  return three(value / 1000 ** step) + units[step];
}

export const whole = (value) => Math.round(value).toLocaleString("en-US");
export const short = (value) => scaled(value, ["", "k", "M", "G"]);
export const size = (bytes) => scaled(bytes, [" B", " kB", " MB", " GB", " TB", " PB"]);
export const duration = (seconds) => (seconds < 1 ? `${three(seconds * 1000)} ms` : `${three(seconds)} s`);
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function utc(ms) {
  const date = new Date(ms ?? NaN);
  return isNaN(date) ? "" : date.toISOString().replace("T", " ").replace("Z", "");
}
