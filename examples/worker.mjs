// Crawls the pages under a URL and prints each one's address and depth. Any number of copies share
// the work, and any of them may be killed. It needs Node 18 or later and no package, and keeps its
// keys in the set `crawl`.
//
//   node examples/worker.mjs https://shop.example/docs/ http://127.0.0.1:7331
//
// It reads no robots.txt, so point it at a site of your own. To make it yours, replace `visit`.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const [start, server = "http://127.0.0.1:7331"] = process.argv.slice(2);
const CONCURRENCY = 4;
const LEASE_SECONDS = 5;
const RETRY_AFTER = "2s";

/** Does one page, and returns its links. Each has a `key`, and may have a `payload` and a `version`. */
async function visit({ key: url, payload: depth }) {
  const response = await fetch(url, { signal: AbortSignal.timeout(30_000) });
  const html = await response.text();
  if (response.status === 404 || response.status === 410) return [];
  if (!response.ok) throw new Error(`http_${response.status}`);
  const links = [];
  // A real crawler uses an HTML parser here.
  for (const [, ...forms] of html.matchAll(/<a\s[^>]*?href=(?:"([^"]*)"|'([^']*)'|([^\s>]+))/gi)) {
    try {
      const key = new URL(forms.join("").replaceAll("&amp;", "&"), response.url).href;
      if (key.startsWith(new URL("./", start).href)) links.push({ key, payload: depth + 1 });
    } catch {
      // Not a URL.
    }
  }
  console.log(url, String(depth));
  return links;
}

/** Calls the service. Retries send the same Idempotency-Key, so a lost answer is given again. */
async function call(method, path, body, timeout = 30_000) {
  const headers = { "idempotency-key": randomUUID() };
  const token = process.env.FIRSTSEEN_WORKER_TOKEN;
  if (token) headers.authorization = `Bearer ${token}`;
  for (const deadline = Date.now() + 60_000; ; await sleep(500)) {
    let status, text;
    try {
      const options = { method, headers, body: JSON.stringify(body) };
      const signal = AbortSignal.timeout(timeout);
      const response = await fetch(`${server}/sets/crawl${path}`, { ...options, signal });
      [status, text] = [response.status, await response.text()];
    } catch (error) {
      [status, text] = [503, `no answer from ${server}: ${error.cause?.message ?? error.message}`];
    }
    if (status < 300) return text ? JSON.parse(text) : null;
    if (status < 500) throw Object.assign(new Error(text), { code: JSON.parse(text).code });
    if (Date.now() > deadline) throw new Error(text);
  }
}

async function queue(links) {
  for (let from = 0; from < links.length; from += 200) {
    const part = links.slice(from, from + 200);
    const column = (name) => part.map((link) => link[name] ?? null);
    const body = { keys: column("key"), payloads: column("payload"), versions: column("version") };
    const { rejected = [] } = await call("POST", "/check-and-add", { ...body, queue: true });
    for (const { detail } of rejected) console.error(`a link was not queued: ${detail}`);
  }
}

async function attempt(lease, page) {
  // With the version, this work cannot finish a key that has changed meanwhile.
  const report = { keys: [page.key], versions: [page.version] };
  let links;
  try {
    links = await visit(page);
  } catch (error) {
    console.error(`${page.key} failed: ${error}`);
    const reason = Buffer.from(String(error.message)).subarray(0, 250).toString();
    await call("POST", "/fail", { ...report, lease, reason, retry_after: RETRY_AFTER });
    return;
  }
  await queue(links);
  // Only now is the page done. A crash before this brings it back.
  await call("POST", "/ack", report);
}

/** Works until no worker has an unfinished page, and returns how many are set aside. */
async function workUnder(lease) {
  const running = new Set();
  for (;;) {
    const limit = CONCURRENCY - running.size;
    const taken = limit > 0 ? await call("POST", "/reclaim", { lease, limit }) : { keys: [] };
    taken.keys.forEach((key, at) => {
      const page = { key, payload: taken.payloads[at], version: taken.versions[at] };
      const task = attempt(lease, page).finally(() => running.delete(task));
      running.add(task);
    });
    if (running.size === 0) {
      const params = await call("GET", "/params");
      if (params.unfinished === 0) return params.set_aside;
    }
    await Promise.race([...running, sleep(250)]);
  }
}

let lease, stopping;
const release = () => lease && call("DELETE", `/leases/${lease}`);
for (const signal of ["SIGINT", "SIGTERM"]) {
  // A release costs the pages in hand no attempt.
  process.once(signal, async () => {
    stopping = true;
    await Promise.race([Promise.allSettled([release()]), sleep(3000)]);
    process.exit(1);
  });
}

await call("PUT", "", { keys: "url" });
await queue([{ key: new URL(start).href, payload: 0 }]);
let setAside;
while (setAside === undefined && !stopping) {
  ({ lease } = await call("POST", "/leases", { ttl: `${LEASE_SECONDS}s` }));
  const period = (LEASE_SECONDS * 1000) / 3;
  // The next reclaim reports a lease that has lapsed.
  const renew = () => call("POST", `/leases/${lease}/renew`, {}, Math.ceil(period)).catch(() => {});
  const renewals = setInterval(renew, period);
  try {
    setAside = await workUnder(lease);
  } catch (error) {
    if (error.code !== "lease_lapsed") throw error;
  } finally {
    clearInterval(renewals);
  }
}
await release();
if (setAside > 0) {
  console.error(`${setAside} pages were set aside: GET /sets/crawl/set-aside lists them`);
  process.exitCode = 1;
}
