// Asks the server, and asks again while someone is looking.

const PATIENCE_MS = 15_000;
const LONGEST_REST_MS = 15_000;

export class Unreachable extends Error {}

export async function ask(name, query = {}) {
  // Unlike a relative URL, this drops a password from the page's address, which fetch would refuse.
  const url = new URL(`api/${name}?${new URLSearchParams(query)}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
    throw new Unreachable(`the server at ${location.host} does not answer`);
  });
  if (!response.ok) throw new Error((await response.text()).trim());
  return response.json();
}

/** With `thrift`, it rests that many times as long as the work took, which spares a large or busy log. */
export async function repeat(work, onFailure, { everyMs, wanted = () => true, thrift = 0 }) {
  for (;;) {
    const began = performance.now();
    let restMs = 200;
    if (!document.hidden && wanted()) {
      await work().catch(onFailure);
      const tookMs = performance.now() - began;
      restMs = Math.max(everyMs - tookMs, restMs, Math.min(thrift * tookMs, LONGEST_REST_MS));
    }
    await new Promise((resolve) => setTimeout(resolve, restMs));
  }
}
