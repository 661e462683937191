// Whatever comes from the server or the visitor enters the page as text alone.

const REFRESH_MS = 1000;
const LONGEST_PAUSE_MS = 15000;
const TIMEOUT_MS = 15000;
// Rates are averaged over this long.
const WINDOW_MS = 5000;
const PAGE_KEYS = 100;
const NONE = "\u2013";

const byId = (id) => document.getElementById(id);
const cards = new Map();
const totalSamples = [];
let setsRead = 0;
let token = sessionStorage.getItem("token");

class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// JavaScript would round a large number into another key, so that is kept as its digits.
const keepDigits = (_, value, context) => (value > Number.MAX_SAFE_INTEGER && Number.isInteger(value) ? context?.source : value);

// A request that may read a whole set is `patient`, and has no timeout.
async function api(path, { body, patient } = {}) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    cache: "no-store",
    signal: patient ? null : AbortSignal.timeout(TIMEOUT_MS),
  });
  const answer = await response.text().then((text) => JSON.parse(text, keepDigits)).catch(() => null);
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

const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

// `append` takes a string as text.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function button(text, act) {
  const element = make("button", "plain", text);
  element.addEventListener("click", async () => {
    element.disabled = true;
    await act();
    element.disabled = false;
  });
  return element;
}

const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
const table = (headings, rows) =>
  make("div", "scroll", make("table", "", row("th", headings), ...rows.map((cells) => row("td", cells))));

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
  const y = (p) => (98 - (90 * p) / top).toFixed(1);
  const set = (selector, name, value) => svg.querySelector(selector).setAttribute(name, value);
  const steps = Array.from({ length: 61 }, (_, step) => (right * step) / 60);
  set(".curve", "d", `M${steps.map((n) => `${x(n)} ${y(designRate(params, n))}`).join("L")}`);
  set(".guides", "d", `M44 ${y(params.target_fpr)}H${x(params.capacity)}V98`);
  set("circle", "cx", x(params.count));
  set("circle", "cy", y(params.estimated_fpr));
  set(".capacity", "x", Math.max(76, x(params.capacity)));
  set(".target", "y", y(params.target_fpr));
  svg.querySelector(".capacity").textContent = short(params.capacity);
  svg.querySelector(".target").textContent = rate(params.target_fpr);
}

// The figures that a set and the whole server have in common.
function activity(samples, counts) {
  const now = { at: performance.now(), new: counts.claimed_new, duplicate: counts.claimed_duplicate };
  // The counts fall when the server restarts, or a set is deleted.
  const last = samples.at(-1);
  if (now.new < last?.new || now.duplicate < last?.duplicate) samples.length = 0;
  samples.push(now);
  while (samples.length > 2 && now.at - samples[0].at > WINDOW_MS) samples.shift();
  const [then] = samples;
  const perSecond = (name) => (1000 * (now[name] - then[name])) / (now.at - then.at);
  const [fresh, duplicate] = [perSecond("new"), perSecond("duplicate")];
  return {
    count: whole(counts.count),
    new: whole(fresh),
    duplicate: whole(duplicate),
    duplicates: fresh + duplicate > 0 ? `${share(duplicate / (fresh + duplicate))} of keys sent` : "",
    unfinished: whole(counts.unfinished),
    aside: whole(counts.set_aside),
  };
}

function fill(element, counts, texts) {
  const field = (name) => element.querySelector(`[data-field="${name}"]`);
  for (const [name, text] of Object.entries(texts)) {
    // Replacing the same text would clear the visitor's selection.
    if (field(name).textContent !== text) field(name).textContent = text;
  }
  field("aside").className = counts.set_aside > 0 ? "warn" : "";
  return field;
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

function showSet({ element, samples }, params) {
  const exact = params.filter === "bitmap";
  const field = fill(element, params, {
    ...activity(samples, params),
    kind: `${params.keys} keys, ${params.filter} filter${params.ttl ? `, ttl ${params.ttl}` : ""}`,
    leases: whole(params.leases),
    reclaimable: params.unfinished > 0 ? `${whole(params.reclaimable)} reclaimable` : "",
    capacity: `${share(params.count / params.capacity)} of its capacity of ${whole(params.capacity)} keys`,
    m: whole(params.m),
    k: whole(params.k),
    memory: size(params.memory_bytes) + (params.layers > 1 ? ` in ${params.layers} layers` : ""),
    target: rate(params.target_fpr),
    estimated: rate(params.estimated_fpr),
    observed: rate(params.observed_fpr),
    caption: exact ? "A bitmap has no false positives" : "False-positive rate against keys stored",
  });
  element.querySelector('[data-action="hosts"]').hidden = params.keys === "integer";
  field("damage").hidden = !params.damage;
  field("damage").textContent = params.damage ? describeDamage(params.damage) : "";
  badge(field("state"), ...filterState(params));
  const rebuild = element.querySelector(".rebuild");
  rebuild.hidden = !params.rebuilding;
  rebuild.value = params.rebuild_progress ?? 0;
  const svg = element.querySelector("svg");
  svg.toggleAttribute("hidden", exact);
  if (!exact) drawCurve(svg, params);
}

async function showHosts(name, panel) {
  const { hosts } = await api(`sets/${name}/hosts`, { patient: true });
  const rows = hosts.map(({ host, count }) => [host, whole(count)]);
  panel.replaceChildren(rows.length ? table(["Host", "Keys"], rows) : "None of this set's keys is a URL.");
}

async function showSetAside(name, panel, cursor = "", message = "") {
  const page = await api(`sets/${name}/set-aside?limit=${PAGE_KEYS}&cursor=${cursor}`);
  const requeue = (text, body) =>
    button(text, () =>
      inPanel(panel, async () => {
        const { requeued } = await api(`sets/${name}/requeue`, { body, patient: true });
        await showSetAside(name, panel, "", `Requeued ${counted(requeued, "key")}.`);
      }),
    );
  const rows = page.keys.map((key, at) => [
    key.hex ? `hex ${key.hex}` : String(key),
    page.reasons[at] ?? NONE,
    whole(page.attempts[at]),
    requeue("Requeue", { keys: [key] }),
  ]);
  const reasons = [...new Set(page.reasons)].filter((reason) => reason !== null).slice(0, 5);
  const actions = [
    requeue("Requeue all", { all: true }),
    ...reasons.map((reason) => requeue(`Requeue all with ${reason}`, { reasons: [reason] })),
  ];
  if (page.cursor) {
    actions.push(button("Next page", () => inPanel(panel, () => showSetAside(name, panel, page.cursor))));
  }
  const list = [table(["Key", "Reason", "Attempts", ""], rows), make("p", "row", ...actions)];
  panel.replaceChildren(
    ...(message ? [make("p", "good", message)] : []),
    ...(rows.length ? list : [make("p", "", "No key is set aside.")]),
  );
}

const inPanel = (panel, work) => work().catch((error) => panel.replaceChildren(make("p", "bad", error.message)));

function newCard(name) {
  const element = byId("set").content.firstElementChild.cloneNode(true);
  element.querySelector("h2").textContent = element.dataset.set = name;
  for (const [kind, show] of Object.entries({ hosts: showHosts, aside: showSetAside })) {
    const toggle = element.querySelector(`[data-action="${kind}"]`);
    const panel = element.querySelector(`[data-panel="${kind}"]`);
    toggle.addEventListener("click", async () => {
      panel.hidden = !panel.hidden;
      toggle.ariaExpanded = !panel.hidden;
      if (panel.hidden) return;
      panel.replaceChildren("Reading the set\u2026");
      toggle.disabled = true;
      await inPanel(panel, () => show(name, panel));
      toggle.disabled = false;
    });
  }
  return { element, samples: [] };
}

function listSets(names) {
  if (names.join() === [...cards.keys()].join()) return;
  const before = new Map(cards);
  cards.clear();
  for (const name of names) cards.set(name, before.get(name) ?? newCard(name));
  byId("sets").replaceChildren(...[...cards.values()].map((card) => card.element));
  const select = byId("lookup-set");
  const chosen = select.value || "default";
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

async function refreshSets() {
  const find = byId("find").value;
  const overview = await api(`status.json?find=${encodeURIComponent(find)}`);
  const { shown, disk_used_bytes: disk } = overview;
  // Rates over other sets cannot be compared.
  if (overview.sets_read !== setsRead) totalSamples.length = 0;
  setsRead = overview.sets_read;
  fill(byId("totals"), overview, {
    ...activity(totalSamples, overview),
    sets: `in ${setsRead < overview.sets ? `${whole(setsRead)} of ` : ""}${counted(overview.sets, "set")}`,
    disk: disk ? size(disk) : NONE,
    free: disk ? `${size(overview.disk_free_bytes)} free` : "in the shared store",
  });
  listSets(shown.map((set) => set.name));
  for (const set of shown) showSet(cards.get(set.name), set);
  const isPart = overview.found > shown.length;
  byId("search").hidden = !(isPart || find || document.activeElement === byId("find"));
  byId("shown").textContent = isPart
    ? `Showing ${shown.length} of ${whole(overview.found)}: those that need attention, then the largest`
    : `Found ${counted(overview.found, "set")}`;
  byId("lookup").hidden = shown.length === 0;
  byId("report").hidden = !byId("login").hidden;
  byId("change-token").hidden = !token;
}

function askForToken(problem) {
  token = null;
  sessionStorage.removeItem("token");
  listSets([]);
  byId("report").hidden = byId("change-token").hidden = true;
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
  byId("report").classList.toggle("stale", Boolean(unread));
}

function describe(entry) {
  if (!entry) return "not stored, so its next claim is new.";
  const facts = [`first seen ${entry.first_seen}`];
  if (entry.expires_at) facts.push(`expires ${entry.expires_at}`);
  if (entry.state) facts.push(entry.state.replace("_", " "), `attempt ${entry.attempts}`);
  if (entry.reason) facts.push(`reason ${entry.reason}`);
  if (entry.version) facts.push(`version ${entry.version}`);
  if (entry.lease) facts.push(`lease ${entry.lease}`);
  if ("payload" in entry) facts.push(`payload ${JSON.stringify(entry.payload)}`);
  return `${facts.join(", ")}.`;
}

byId("lookup").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("key").value;
  const verdict = await api(`sets/${byId("lookup-set").value}/lookup`, { body: { key } }).then(
    (answer) => describe(answer.entries),
    (error) => error.message,
  );
  byId("found").replaceChildren(make("code", "", key), `: ${verdict}`);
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

byId("change-token").addEventListener("click", () => askForToken(""));

let wake = () => {};
byId("find").addEventListener("input", () => wake());

for (;;) {
  const typed = new Promise((resolve) => (wake = resolve));
  const started = performance.now();
  if (!document.hidden) await refresh();
  // With many sets a refresh is slow, and the page must not become a load of its own.
  const pause = Math.min(Math.max(REFRESH_MS, 4 * (performance.now() - started)), LONGEST_PAUSE_MS);
  await Promise.race([typed, new Promise((resolve) => setTimeout(resolve, pause))]);
}
