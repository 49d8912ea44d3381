// Asks the hub for what is on show, and only while the page can be seen.

import { showCharts, showOverview } from "./overview.js";
import { showRobot } from "./robot.js";
import { LISTINGS, fill } from "./tables.js";
import { byId, clock, count, element, time } from "./text.js";

const OVERVIEW_INTERVAL_MS = 1000;
const LISTING_INTERVAL_MS = 2000;
const TYPING_PAUSE_MS = 120;

const search = /** @type {HTMLInputElement} */ (byId("search"));
const previous = /** @type {HTMLButtonElement} */ (byId("previous"));
const next = /** @type {HTMLButtonElement} */ (byId("next"));

const view = { path: "clients", robot: "", sort: "", offset: 0, step: 0 };
let listingRequest = new AbortController();
/** @type {import("./overview.js").Counts} */
const counts = { robots: null, r2r: null };
/** The run of the hub that was last read: times are in seconds, on this browser's clock or as its uptime. */
const hub = { started: 0, chartedUntil: 0, lastRead: 0, hasR2r: false };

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
    throw new Error((await response.text()).trim(), { cause: response.status });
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

/**
 * @param {string} text
 * @param {"good" | "warn" | "bad"} colour When it is bad, what the page shows is no longer true.
 */
function showHealth(text, colour) {
  const isStale = colour === "bad";
  Object.assign(byId("health"), { className: `badge ${colour}`, textContent: text });
  byId("last-reading").textContent = isStale && hub.lastRead ? `last reading at ${clock(hub.lastRead * 1e3)}` : "";
  document.body.classList.toggle("stale", isStale);
}

/** @param {import("./overview.js").Stats} stats */
function impairment({ fleet, storage_problem }) {
  if (fleet && fleet.backbone !== "connected") {
    return "NATS is down";
  }
  if (fleet && (fleet.problems.length > 0 || fleet.peers.some((peer) => peer.state !== "linked"))) {
    return "the federation is impaired";
  }
  return storage_problem && "not saving";
}

/** @param {unknown} error */
function describeFailure(error) {
  if (!(error instanceof Error) || typeof error.cause !== "number") {
    return "no answer from the hub";
  }
  if (error.cause === 401) {
    return "the hub wants its token; reload to give it";
  }
  return error.cause === 503 && error.message.startsWith("the hub") ? error.message : `the answer was HTTP ${error.cause}`;
}

async function refreshOverview() {
  try {
    /** @returns {Promise<import("./overview.js").Overview>} */
    const read = () => ask("overview", { after: String(hub.chartedUntil) }, AbortSignal.timeout(5000));
    let overview = await read();
    const lastRead = Date.now() / 1e3 - overview.age_seconds;
    const started = lastRead - overview.stats.uptime_seconds;
    if (overview.stats.uptime_seconds < hub.chartedUntil || Math.abs(started - hub.started) > 5) {
      const hasRestarted = overview.stats.uptime_seconds < lastRead - hub.lastRead + 1 || overview.stats.uptime_seconds < hub.chartedUntil;
      hub.started = started;
      if (hasRestarted && hub.chartedUntil > 0) {
        hub.chartedUntil = 0;
        overview = await read();
      }
    }
    hub.chartedUntil = overview.points.at(-1)?.uptime_seconds ?? hub.chartedUntil;
    Object.assign(hub, { lastRead, hasR2r: Boolean(overview.stats.r2r) });
    showOverview(overview, hub.started, counts);
    showTabs();
    const problem = impairment(overview.stats);
    if (overview.healthy) {
      showHealth(problem || "live", problem ? "warn" : "good");
    } else {
      showHealth("the hub is stuck", "bad");
    }
  } catch (error) {
    showHealth(describeFailure(error), "bad");
  }
  showCharts();
}

/** Whichever of the robot and the whole hub is on show. A failure shows in the badge. */
async function refreshSummary() {
  /** @type {(path: string, parameters?: Record<string, string>) => Promise<any>} */
  const read = (path, parameters = {}) => ask(path, parameters, AbortSignal.timeout(30_000)).catch(() => null);
  const { robot } = view;
  if (robot) {
    const answer = await read("robot", { robot });
    if (answer && view.robot === robot) {
      showRobot(robot, answer);
    }
  } else {
    [counts.robots, counts.r2r] = await Promise.all([read("robots"), hub.hasR2r ? read("r2r") : null]);
  }
}

async function refreshListing() {
  listingRequest.abort();
  const { signal } = (listingRequest = new AbortController());
  const { columns = [] } = LISTINGS[view.path] ?? {};
  const parameters = { ...address(), search: search.value.trim(), sort: view.sort, offset: String(view.offset) };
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

/** All of the view but its tab, with nothing that is as it would be anyway. */
function address() {
  const sort = view.sort === LISTINGS[view.path]?.sort ? "" : view.sort;
  const all = { robot: view.robot, search: search.value.trim(), sort, offset: view.offset ? String(view.offset) : "" };
  return Object.fromEntries(Object.entries(all).filter(([, value]) => value));
}

/** @param {Partial<typeof view>} change */
function changeView(change) {
  Object.assign(view, { offset: 0 }, change);
  history.replaceState(null, "", `#${view.path}?${new URLSearchParams(address())}`.replace(/\?$/, ""));
  void refreshListing();
}

function showTabs() {
  for (const tab of byId("tabs").querySelectorAll("button")) {
    const { needsR2r = false, hasRobot = false } = LISTINGS[tab.value] ?? {};
    tab.hidden = view.robot ? !hasRobot : needsR2r && !hub.hasR2r;
    tab.ariaCurrent = String(tab.value === view.path);
  }
}

/** The address holds the whole view, so that it can be linked to, and outlives a reload. */
function openView() {
  const [path = "", ...query] = location.hash.slice(1).split("?");
  const asked = new URLSearchParams(query.join("?"));
  view.path = Object.hasOwn(LISTINGS, path) ? path : "clients";
  const { columns = [], hint = "", sort: usual = "", hasRobot = false } = LISTINGS[view.path] ?? {};
  const sort = columns.find((column) => column.sort === asked.get("sort"))?.sort ?? usual;
  const robot = (hasRobot && asked.get("robot")) || "";
  if (robot !== view.robot) {
    view.robot = robot;
    document.body.classList.toggle("robot", robot !== "");
    showRobot(robot, null);
    scrollTo(0, 0);
    void refreshSummary();
  }
  showTabs();
  Object.assign(search, { value: asked.get("search") ?? "", placeholder: `Search by ${hint}` });
  byId("range").textContent = "";
  previous.disabled = next.disabled = true;
  fill(byId("listing"), columns, [], "Reading…", sort);
  changeView({ sort, offset: Number(/^\d{1,9}$/.exec(asked.get("offset") ?? "")?.[0] ?? 0) });
}

for (const [path, { title }] of Object.entries(LISTINGS)) {
  const tab = Object.assign(element("button", "", title), { value: path });
  tab.addEventListener("click", () => {
    const kept = Object.entries(address()).filter(([name]) => name === "robot" || name === "search");
    location.hash = `${path}?${new URLSearchParams(kept)}`;
  });
  byId("tabs").append(tab);
}
// The flows that a reason stands for are further down.
byId("drops").addEventListener("click", ({ target }) => target instanceof HTMLAnchorElement && search.scrollIntoView());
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
window.addEventListener("hashchange", openView);

openView();
void keepUp(refreshSummary, LISTING_INTERVAL_MS);
void keepUp(refreshOverview, OVERVIEW_INTERVAL_MS);
void keepUp(refreshListing, LISTING_INTERVAL_MS);
