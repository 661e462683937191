// Whatever comes from the server or the visitor enters the page through textContent alone.

const REFRESH_MS = 1000;
// Speed and duplicate share are averaged over this long.
const WINDOW_MS = 5000;
const NONE = "\u2013";

const byId = (id) => document.getElementById(id);
const cards = new Map();
let token = sessionStorage.getItem("token");

class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

async function api(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(15000),
  });
  const answer = await response.json().catch(() => null);
  if (!response.ok || !answer) {
    throw new Refusal(response.status, answer?.detail ?? `the answer was ${response.status}`);
  }
  return answer;
}

const format = (options) => {
  const numbers = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? numbers.format(value) : NONE);
};
const whole = format({ maximumFractionDigits: 0 });
const short = format({ notation: "compact", maximumSignificantDigits: 3 });
const share = format({ style: "percent", maximumSignificantDigits: 3 });
const rate = (value) => (value > 0 && value < 1e-6 ? value.toExponential(1) : share(value));

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function badge(element, text, tone) {
  element.textContent = text;
  element.className = `badge ${tone}`;
}

// The rate that this filter is expected to have with n keys.
function designRate(params, n) {
  if (params.filter === "cuckoo") {
    // Its rate is in proportion to its keys, and whole-bit fingerprints keep it below the target.
    const slope = params.count > 0 && params.estimated_fpr / params.count;
    return n * (slope || params.target_fpr / params.capacity);
  }
  const emptyAtCapacity = 1 - params.target_fpr ** (1 / params.k);
  return (1 - emptyAtCapacity ** (n / params.capacity)) ** params.k;
}

function drawCurve(svg, params) {
  const right = Math.max(1.25 * params.capacity, 1.1 * params.count);
  const top = 1.1 * Math.max(designRate(params, right), params.estimated_fpr, params.target_fpr);
  const x = (n) => (44 + (288 * n) / right).toFixed(1);
  const y = (p) => (148 - (140 * p) / top).toFixed(1);
  const set = (selector, name, value) => svg.querySelector(selector).setAttribute(name, value);
  const steps = Array.from({ length: 61 }, (_, step) => (right * step) / 60);
  set(".curve", "d", `M${steps.map((n) => `${x(n)} ${y(designRate(params, n))}`).join("L")}`);
  set(".guides", "d", `M44 ${y(params.target_fpr)}H${x(params.capacity)}V148`);
  set("circle", "cx", x(params.count));
  set("circle", "cy", y(params.estimated_fpr));
  set(".capacity", "x", Math.max(76, x(params.capacity)));
  set(".target", "y", y(params.target_fpr));
  svg.querySelector(".capacity").textContent = short(params.capacity);
  svg.querySelector(".target").textContent = rate(params.target_fpr);
}

function traffic(samples, params) {
  const now = {
    at: performance.now(),
    sent: params.claimed_new + params.claimed_duplicate,
    duplicates: params.claimed_duplicate,
  };
  // The counts start afresh when the server does.
  if (now.sent < samples.at(-1)?.sent) samples.length = 0;
  samples.push(now);
  while (samples.length > 2 && now.at - samples[0].at > WINDOW_MS) samples.shift();
  const [then] = samples;
  const sent = now.sent - then.sent;
  return {
    speed: (1000 * sent) / (now.at - then.at),
    duplicates: sent > 0 ? (now.duplicates - then.duplicates) / sent : now.duplicates / now.sent,
  };
}

function filterState(params) {
  if (params.rebuilding) return [`rebuilding ${whole(100 * params.rebuild_progress)}%`, "warn"];
  if (!params.filter_complete) return ["filter not in use; answers stay exact", "warn"];
  if (params.estimated_fpr > 2 * params.target_fpr) return ["rate above target", "warn"];
  return ["filter in use", "good"];
}

function describeDamage(blocks) {
  const more = blocks.length > 3 ? `, and ${whole(blocks.length - 3)} more` : "";
  return `Damaged: ${blocks.slice(0, 3).join("; ")}${more}. Requests that need these blocks fail. ` +
    "Stop the server and run firstseen repair.";
}

function show({ element, samples }, set, params) {
  const field = (name) => element.querySelector(`[data-field="${name}"]`);
  const live = traffic(samples, params);
  const exact = params.filter === "bitmap";
  const texts = {
    kind: `${params.keys} keys, ${params.filter} filter${set.ttl ? `, ttl ${set.ttl}` : ""}`,
    count: whole(params.count),
    capacity: `of a capacity of ${whole(params.capacity)} (${share(params.count / params.capacity)})`,
    speed: whole(live.speed),
    duplicates: share(live.duplicates),
    estimated: rate(params.estimated_fpr),
    observed: rate(params.observed_fpr),
    m: whole(params.m),
    k: whole(params.k),
    memory: size(params.memory_bytes),
    layers: whole(params.layers),
    leases: whole(params.leases),
    unfinished: whole(params.unfinished),
    reclaimable: whole(params.reclaimable),
    aside: whole(params.set_aside),
    caption: exact ? "A bitmap has no false positives" : "False-positive rate against keys stored",
  };
  for (const [name, text] of Object.entries(texts)) field(name).textContent = text;
  field("aside").className = params.set_aside > 0 ? "warn" : "";
  field("damage").hidden = !params.damage;
  field("damage").textContent = params.damage ? describeDamage(params.damage) : "";
  badge(field("state"), ...filterState(params));
  element.querySelector(".used").value = params.count / params.capacity || 0;
  const rebuild = element.querySelector(".rebuild");
  rebuild.hidden = !params.rebuilding;
  rebuild.value = params.rebuild_progress ?? 0;
  const svg = element.querySelector("svg");
  svg.toggleAttribute("hidden", exact);
  if (!exact) drawCurve(svg, params);
}

function listSets(names) {
  if (names.join() === [...cards.keys()].join()) return;
  const before = new Map(cards);
  cards.clear();
  for (const name of names) {
    const element = byId("set").content.firstElementChild.cloneNode(true);
    element.querySelector("h2").textContent = element.dataset.set = name;
    cards.set(name, before.get(name) ?? { element, samples: [] });
  }
  byId("sets").replaceChildren(...[...cards.values()].map((card) => card.element));
  const select = byId("lookup-set");
  const chosen = select.value || "default";
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

async function refreshSets() {
  const { sets } = await api("sets");
  listSets(sets.map((set) => set.name));
  byId("lookup").hidden = sets.length === 0;
  for (const set of sets) {
    try {
      show(cards.get(set.name), set, await api(`sets/${set.name}/params`));
    } catch (error) {
      // A set that was deleted just now leaves the list at the next refresh.
      if (error.status !== 404) throw error;
    }
  }
}

function askForToken(problem) {
  token = null;
  sessionStorage.removeItem("token");
  listSets([]);
  byId("lookup").hidden = true;
  byId("login").hidden = false;
  byId("login-error").textContent = problem;
  byId("token").focus();
}

async function refresh() {
  const failure = (promise) => promise.then(() => null, (error) => error);
  const unready = await failure(api("readyz"));
  if (!unready) badge(byId("health"), "ready", "good");
  else badge(byId("health"), unready instanceof Refusal ? "not ready" : "no answer", "bad");

  let unread = byId("login").hidden ? await failure(refreshSets()) : null;
  if (unread?.status === 401) {
    askForToken(token ? "That token is wrong." : "");
    unread = null;
  }
  const trouble = unready ?? unread;
  byId("trouble").hidden = !trouble;
  byId("trouble").textContent =
    trouble instanceof Refusal ? trouble.message : "The server does not answer.";
  byId("sets").classList.toggle("stale", Boolean(unread));
}

function describe(entry) {
  if (!entry) return "not stored, so its next claim is new.";
  const facts = [`first seen ${entry.first_seen}`];
  if (entry.expires_at) facts.push(`expires ${entry.expires_at}`);
  if (entry.state) facts.push(entry.state.replace("_", " "), `attempt ${entry.attempts}`);
  if (entry.lease) facts.push(`lease ${entry.lease}`);
  if ("payload" in entry) facts.push(`payload ${JSON.stringify(entry.payload)}`);
  return `${facts.join(", ")}.`;
}

byId("lookup").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("key").value;
  const verdict = await api(`sets/${byId("lookup-set").value}/lookup`, { key }).then(
    (answer) => describe(answer.entries),
    (error) => error.message,
  );
  const quoted = document.createElement("code");
  quoted.textContent = key;
  byId("found").replaceChildren(quoted, `: ${verdict}`);
});

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token = byId("token").value.trim();
  byId("token").value = "";
  // A header cannot carry anything else.
  if (!/^[!-~]+$/.test(token)) return askForToken("That token is wrong.");
  sessionStorage.setItem("token", token);
  byId("login").hidden = true;
});

for (;;) {
  const started = performance.now();
  if (!document.hidden) await refresh();
  // With many sets a refresh is slow, and the page must not become a load of its own.
  const pause = Math.min(Math.max(REFRESH_MS, 2 * (performance.now() - started)), 5 * REFRESH_MS);
  await new Promise((resolve) => setTimeout(resolve, pause));
}
