// The status page's script. It polls the API and updates the page.
// Whatever comes from the server or the visitor enters the page only as text, never as HTML.

const REFRESH_MS = 1000;
const LONGEST_PAUSE_MS = 15000;
// Between those bounds, the pause after a refresh is this many times as long as the refresh took.
const PAUSE_FACTOR = 4;
const TIMEOUT_MS = 15000;
// Rates are averaged over this long.
const WINDOW_MS = 5000;
const PAGE_KEYS = 100;
const SHOWN_DAMAGED_BLOCKS = 3;
const SHOWN_REASONS = 5;
const NONE = "\u2013";

// The area inside the axes of a set's chart, in the units of its viewBox in index.html.
const PLOT = { left: 44, bottom: 98, width: 288, height: 90 };
const CURVE_SEGMENTS = 60;
// Any further left, the capacity's label would overlap the axis's "0".
const MIN_CAPACITY_LABEL_X = 76;

const byId = (id) => document.getElementById(id);
// The card of each set that is shown, by name.
const cards = new Map();
const totalSamples = [];
let setsRead = 0;
let token = sessionStorage.getItem("token");

// The server answered, but with an error or with something other than JSON.
class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// A reviver for JSON.parse. JavaScript would round a large integer key into another key, so such a
// number is kept as its digits.
function keepDigits(_, value, context) {
  if (Number.isInteger(value) && value > Number.MAX_SAFE_INTEGER) return context?.source;
  return value;
}

// Pass `noTimeout` for a request that may read a whole set.
async function api(path, { body, noTimeout } = {}) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    cache: "no-store",
    signal: noTimeout ? null : AbortSignal.timeout(TIMEOUT_MS),
  });
  const answer = await response.text().then((text) => JSON.parse(text, keepDigits)).catch(() => null);
  if (!response.ok || !answer) {
    throw new Refusal(response.status, answer?.detail ?? `the answer was ${response.status}`);
  }
  return answer;
}

const numberFormatter = (options) => {
  const numbers = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? numbers.format(value) : NONE);
};
const formatWhole = numberFormatter({ maximumFractionDigits: 0 });
const formatCompact = numberFormatter({ notation: "compact", maximumSignificantDigits: 3 });
const formatPercent = numberFormatter({ style: "percent", maximumSignificantDigits: 3 });
const formatRate = (value) => (value > 0 && value < 1e-6 ? value.toExponential(1) : formatPercent(value));

function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const counted = (count, noun) => `${formatWhole(count)} ${noun}${count === 1 ? "" : "s"}`;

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

function setBadge(element, text, tone) {
  element.textContent = text;
  element.className = `badge ${tone}`;
}

// The rate that this filter is expected to have with n keys.
function designRate(params, n) {
  if (params.filter === "cuckoo") {
    // A cuckoo filter's rate is in proportion to its keys. Fingerprints of whole bits keep the rate
    // below the target, so prefer the slope that the filter shows.
    if (params.count > 0 && params.estimated_fpr > 0) return n * (params.estimated_fpr / params.count);
    return n * (params.target_fpr / params.capacity);
  }
  const emptyAtCapacity = 1 - params.target_fpr ** (1 / params.k);
  return (1 - emptyAtCapacity ** (n / params.capacity)) ** params.k;
}

function drawCurve(svg, params) {
  const maxKeys = Math.max(1.25 * params.capacity, 1.1 * params.count);
  const maxRate = 1.1 * Math.max(designRate(params, maxKeys), params.estimated_fpr, params.target_fpr);
  const x = (n) => (PLOT.left + (PLOT.width * n) / maxKeys).toFixed(1);
  const y = (p) => (PLOT.bottom - (PLOT.height * p) / maxRate).toFixed(1);
  const set = (selector, name, value) => svg.querySelector(selector).setAttribute(name, value);

  const steps = Array.from({ length: CURVE_SEGMENTS + 1 }, (_, step) => (maxKeys * step) / CURVE_SEGMENTS);
  set(".curve", "d", `M${steps.map((n) => `${x(n)} ${y(designRate(params, n))}`).join("L")}`);
  set(".guides", "d", `M${PLOT.left} ${y(params.target_fpr)}H${x(params.capacity)}V${PLOT.bottom}`);
  set("circle", "cx", x(params.count));
  set("circle", "cy", y(params.estimated_fpr));
  set(".capacity", "x", Math.max(MIN_CAPACITY_LABEL_X, x(params.capacity)));
  set(".target", "y", y(params.target_fpr));
  svg.querySelector(".capacity").textContent = formatCompact(params.capacity);
  svg.querySelector(".target").textContent = formatRate(params.target_fpr);
}

// Adds `counts` to `samples`, and returns the texts that a set and the whole server have in common.
function activityTexts(samples, counts) {
  const now = { at: performance.now(), new: counts.claimed_new, duplicate: counts.claimed_duplicate };
  // The counts fall when the server restarts, or a set is deleted.
  const last = samples.at(-1);
  if (now.new < last?.new || now.duplicate < last?.duplicate) samples.length = 0;
  samples.push(now);
  while (samples.length > 2 && now.at - samples[0].at > WINDOW_MS) samples.shift();

  const oldest = samples[0];
  const perSecond = (name) => (1000 * (now[name] - oldest[name])) / (now.at - oldest.at);
  const fresh = perSecond("new");
  const duplicate = perSecond("duplicate");
  return {
    count: formatWhole(counts.count),
    new: formatWhole(fresh),
    duplicate: formatWhole(duplicate),
    duplicates: fresh + duplicate > 0 ? `${formatPercent(duplicate / (fresh + duplicate))} of keys sent` : "",
    unfinished: formatWhole(counts.unfinished),
    aside: formatWhole(counts.set_aside),
  };
}

const fieldOf = (element, name) => element.querySelector(`[data-field="${name}"]`);

function fillFields(element, counts, texts) {
  for (const [name, text] of Object.entries(texts)) {
    const field = fieldOf(element, name);
    // Replacing the same text would clear the visitor's selection.
    if (field.textContent !== text) field.textContent = text;
  }
  fieldOf(element, "aside").className = counts.set_aside > 0 ? "warn" : "";
}

function filterState(params) {
  if (params.rebuilding) return { text: `rebuilding ${formatWhole(100 * params.rebuild_progress)}%`, tone: "warn" };
  if (!params.filter_complete) return { text: "filter not in use; answers stay exact", tone: "warn" };
  if (params.estimated_fpr > 2 * params.target_fpr) return { text: "rate above target", tone: "warn" };
  return { text: "filter in use", tone: "good" };
}

function describeDamage(blocks) {
  const shown = blocks.slice(0, SHOWN_DAMAGED_BLOCKS);
  const more = blocks.length > shown.length ? `, and ${formatWhole(blocks.length - shown.length)} more` : "";
  return `Damaged: ${shown.join("; ")}${more}. Requests that need these blocks fail. ` +
    "Stop the server and run firstseen repair.";
}

function showSet({ element, samples }, params) {
  const exact = params.filter === "bitmap";
  fillFields(element, params, {
    ...activityTexts(samples, params),
    kind: `${params.keys} keys, ${params.filter} filter${params.ttl ? `, ttl ${params.ttl}` : ""}`,
    leases: formatWhole(params.leases),
    reclaimable: params.unfinished > 0 ? `${formatWhole(params.reclaimable)} reclaimable` : "",
    capacity: `${formatPercent(params.count / params.capacity)} of its capacity of ${formatWhole(params.capacity)} keys`,
    m: formatWhole(params.m),
    k: formatWhole(params.k),
    memory: formatBytes(params.memory_bytes) + (params.layers > 1 ? ` in ${params.layers} layers` : ""),
    target: formatRate(params.target_fpr),
    estimated: formatRate(params.estimated_fpr),
    observed: formatRate(params.observed_fpr),
    caption: exact ? "A bitmap has no false positives" : "False-positive rate against keys stored",
  });
  element.querySelector('[data-action="hosts"]').hidden = params.keys === "integer";

  const damage = fieldOf(element, "damage");
  damage.hidden = !params.damage;
  damage.textContent = params.damage ? describeDamage(params.damage) : "";

  const state = filterState(params);
  setBadge(fieldOf(element, "state"), state.text, state.tone);
  const rebuild = element.querySelector(".rebuild");
  rebuild.hidden = !params.rebuilding;
  rebuild.value = params.rebuild_progress ?? 0;

  const svg = element.querySelector("svg");
  svg.toggleAttribute("hidden", exact);
  if (!exact) drawCurve(svg, params);
}

async function showHosts(name, panel) {
  const { hosts } = await api(`sets/${name}/hosts`, { noTimeout: true });
  const rows = hosts.map(({ host, count }) => [host, formatWhole(count)]);
  panel.replaceChildren(rows.length ? table(["Host", "Keys"], rows) : "None of this set's keys is a URL.");
}

async function showSetAside(name, panel, cursor = "", message = "") {
  const page = await api(`sets/${name}/set-aside?limit=${PAGE_KEYS}&cursor=${cursor}`);
  const requeue = (text, body) =>
    button(text, () =>
      inPanel(panel, async () => {
        const { requeued } = await api(`sets/${name}/requeue`, { body, noTimeout: true });
        await showSetAside(name, panel, "", `Requeued ${counted(requeued, "key")}.`);
      }),
    );
  const rows = page.keys.map((key, at) => [
    key.hex ? `hex ${key.hex}` : String(key),
    page.reasons[at] ?? NONE,
    formatWhole(page.attempts[at]),
    requeue("Requeue", { keys: [key] }),
  ]);

  const reasons = [...new Set(page.reasons)].filter((reason) => reason !== null).slice(0, SHOWN_REASONS);
  const actions = [
    requeue("Requeue all", { all: true }),
    ...reasons.map((reason) => requeue(`Requeue all with ${reason}`, { reasons: [reason] })),
  ];
  if (page.cursor) {
    actions.push(button("Next page", () => inPanel(panel, () => showSetAside(name, panel, page.cursor))));
  }

  const children = [];
  if (message) children.push(make("p", "good", message));
  if (rows.length > 0) {
    children.push(table(["Key", "Reason", "Attempts", ""], rows), make("p", "row", ...actions));
  } else {
    children.push(make("p", "", "No key is set aside."));
  }
  panel.replaceChildren(...children);
}

// Runs `work`, and shows its error in the panel if it fails.
async function inPanel(panel, work) {
  try {
    await work();
  } catch (error) {
    panel.replaceChildren(make("p", "bad", error.message));
  }
}

function newCard(name) {
  const element = byId("set").content.firstElementChild.cloneNode(true);
  element.dataset.set = name;
  element.querySelector("h2").textContent = name;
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
  // Totals over different sets cannot be compared, so the rates start afresh.
  if (overview.sets_read !== setsRead) totalSamples.length = 0;
  setsRead = overview.sets_read;
  fillFields(byId("totals"), overview, {
    ...activityTexts(totalSamples, overview),
    sets: `in ${setsRead < overview.sets ? `${formatWhole(setsRead)} of ` : ""}${counted(overview.sets, "set")}`,
    disk: disk ? formatBytes(disk) : NONE,
    free: disk ? `${formatBytes(overview.disk_free_bytes)} free` : "in the shared store",
  });

  listSets(shown.map((set) => set.name));
  for (const set of shown) showSet(cards.get(set.name), set);

  const isPart = overview.found > shown.length;
  byId("search").hidden = !(isPart || find || document.activeElement === byId("find"));
  byId("shown").textContent = isPart
    ? `Showing ${shown.length} of ${formatWhole(overview.found)}: those that need attention, then the largest`
    : `Found ${counted(overview.found, "set")}`;
  byId("lookup").hidden = shown.length === 0;
  byId("report").hidden = !byId("login").hidden;
  byId("change-token").hidden = !token;
}

function askForToken(problem) {
  token = null;
  sessionStorage.removeItem("token");
  listSets([]);
  byId("report").hidden = true;
  byId("change-token").hidden = true;
  byId("login").hidden = false;
  byId("login-error").textContent = problem;
  byId("token").focus();
}

// Resolves to the promise's error, or to null if it succeeds.
async function errorOf(promise) {
  try {
    await promise;
    return null;
  } catch (error) {
    return error;
  }
}

async function refresh() {
  const readyError = await errorOf(api("readyz"));
  if (readyError) setBadge(byId("health"), readyError instanceof Refusal ? "not ready" : "no answer", "bad");
  else setBadge(byId("health"), "ready", "good");

  let setsError = null;
  if (byId("login").hidden) setsError = await errorOf(refreshSets());
  if (setsError?.status === 401) {
    askForToken(token ? "That token is wrong." : "");
    setsError = null;
  }

  const trouble = readyError ?? setsError;
  byId("trouble").hidden = !trouble;
  byId("trouble").textContent =
    trouble instanceof Refusal ? trouble.message : "The server does not answer.";
  byId("report").classList.toggle("stale", Boolean(setsError));
}

function describeEntry(entry) {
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
  let verdict;
  try {
    const answer = await api(`sets/${byId("lookup-set").value}/lookup`, { body: { key } });
    verdict = describeEntry(answer.entries);
  } catch (error) {
    verdict = error.message;
  }
  byId("found").replaceChildren(make("code", "", key), `: ${verdict}`);
});

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token = byId("token").value.trim();
  byId("token").value = "";
  // An Authorization header can carry only printable ASCII.
  if (!/^[!-~]+$/.test(token)) return askForToken("That token is wrong.");
  sessionStorage.setItem("token", token);
  byId("login").hidden = true;
});

byId("change-token").addEventListener("click", () => askForToken(""));

// Typing in the search box ends the pause between two refreshes.
let wake = () => {};
byId("find").addEventListener("input", () => wake());

for (;;) {
  const typed = new Promise((resolve) => (wake = resolve));
  const started = performance.now();
  if (!document.hidden) await refresh();
  // With many sets a refresh is slow, and the page must not become a load of its own.
  const took = performance.now() - started;
  const pause = Math.min(Math.max(REFRESH_MS, PAUSE_FACTOR * took), LONGEST_PAUSE_MS);
  await Promise.race([typed, new Promise((resolve) => setTimeout(resolve, pause))]);
}
