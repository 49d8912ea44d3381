// Asks the hub for what is on show, and only while the page can be seen.

import { chartedUntil, clearCharts, showOverview } from "./overview.js";
import { LISTINGS, fill } from "./tables.js";
import { byId, count, element, time } from "./text.js";

const OVERVIEW_INTERVAL_MS = 1000;
const LISTING_INTERVAL_MS = 2000;
const TYPING_PAUSE_MS = 120;

const search = /** @type {HTMLInputElement} */ (byId("search"));
const previous = /** @type {HTMLButtonElement} */ (byId("previous"));
const next = /** @type {HTMLButtonElement} */ (byId("next"));

const view = { path: "clients", sort: "", offset: 0, step: 0 };
let listingRequest = new AbortController();
/** @type {import("./overview.js").RobotCounts | null} */
let robots = null;

/**
 * @param {string} path
 * @param {Record<string, string>} parameters
 * @param {AbortSignal} signal
 */
async function ask(path, parameters, signal) {
  // `location` leaves out a password in the address bar, which `fetch` would refuse.
  const url = new URL(`api/${path}?${new URLSearchParams(parameters)}`, location.origin + location.pathname);
  const response = await fetch(url, { signal });
  if (!response.ok) {
    throw new Error((await response.text()).trim());
  }
  return response.json();
}

/**
 * @param {() => Promise<void>} refresh
 * @param {number} intervalMs
 */
async function keepUp(refresh, intervalMs) {
  for (;;) {
    if (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    await refresh();
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}

/** @param {string} [problem] */
function showHealth(problem) {
  const badge = byId("health");
  badge.className = `badge ${problem ? "bad" : "good"}`;
  badge.textContent = problem ?? "live";
  document.body.classList.toggle("stale", Boolean(problem));
}

/** When the hub started, by this browser's clock. */
let hubStarted = 0;

async function refreshOverview() {
  try {
    /** @returns {Promise<import("./overview.js").Overview>} */
    const read = () => ask("overview", { after: String(chartedUntil()) }, AbortSignal.timeout(5000));
    let overview = await read();
    const started = Date.now() / 1e3 - overview.stats.uptime_seconds;
    const hasRestarted = overview.stats.uptime_seconds < chartedUntil() || started > hubStarted + 5;
    hubStarted = started;
    if (hasRestarted && chartedUntil() > 0) {
      clearCharts();
      overview = await read();
    }
    showOverview(overview, robots);
    showHealth(overview.healthy ? undefined : "the hub is stuck");
    for (const tab of byId("tabs").querySelectorAll("button")) {
      tab.hidden = Boolean(LISTINGS[tab.value]?.needsR2r) && !overview.stats.r2r;
    }
  } catch {
    showHealth("no answer from the hub");
  }
}

async function refreshRobots() {
  robots = await ask("robots", {}, AbortSignal.timeout(30_000)).catch(() => null);
}

async function refreshListing() {
  listingRequest.abort();
  const { signal } = (listingRequest = new AbortController());
  const { columns = [] } = LISTINGS[view.path] ?? {};
  const parameters = { search: search.value.trim(), sort: view.sort, offset: String(view.offset) };
  try {
    /** @type {{ total: number, offset: number, step: number, age_seconds: number, rows: unknown[] }} */
    const page = await ask(view.path, parameters, AbortSignal.any([signal, AbortSignal.timeout(30_000)]));
    const end = page.offset + page.rows.length;
    Object.assign(view, { offset: page.offset, step: page.step });
    fill(byId("listing"), columns, page.rows, parameters.search ? "Nothing matches." : "There are none.", view.sort);
    const age = page.age_seconds > 5 ? `, as of ${time(Math.round(page.age_seconds))} ago` : "";
    byId("range").textContent = page.total > 0 ? `${count(page.offset + 1)}–${count(end)} of ${count(page.total)}${age}` : "";
    previous.disabled = page.offset === 0;
    next.disabled = end >= page.total;
  } catch (error) {
    if (!signal.aborted) {
      byId("range").textContent = `Not up to date: ${error instanceof Error ? error.message : error}`;
    }
  }
}

/** @param {Partial<typeof view>} change */
function changeView(change) {
  Object.assign(view, { offset: 0 }, change);
  void refreshListing();
}

/** The address holds the tab, so that it can be linked to. */
function openTab() {
  const asked = location.hash.slice(1);
  view.path = Object.hasOwn(LISTINGS, asked) ? asked : "clients";
  const { columns = [], hint = "", sort = "" } = LISTINGS[view.path] ?? {};
  for (const tab of byId("tabs").querySelectorAll("button")) {
    tab.ariaCurrent = String(tab.value === view.path);
  }
  search.placeholder = `Search by ${hint}`;
  byId("range").textContent = "";
  previous.disabled = next.disabled = true;
  fill(byId("listing"), columns, [], "Reading…", sort);
  changeView({ sort });
}

for (const [path, { title, needsR2r = false }] of Object.entries(LISTINGS)) {
  const tab = Object.assign(element("button", "", title), { value: path, hidden: needsR2r });
  tab.addEventListener("click", () => (location.hash = path));
  byId("tabs").append(tab);
}
byId("listing").addEventListener("click", ({ target }) => {
  if (target instanceof HTMLButtonElement) {
    changeView({ sort: target.value });
  }
});
let typing = 0;
search.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => changeView({}), TYPING_PAUSE_MS);
});
previous.addEventListener("click", () => changeView({ offset: Math.max(0, view.offset - view.step) }));
next.addEventListener("click", () => changeView({ offset: view.offset + view.step }));
window.addEventListener("hashchange", openTab);

openTab();
void keepUp(refreshRobots, LISTING_INTERVAL_MS);
void keepUp(refreshOverview, OVERVIEW_INTERVAL_MS);
void keepUp(refreshListing, LISTING_INTERVAL_MS);
