// The upper half of the page: tiles, charts, drops and shards.

import { Chart, linear, logarithmic } from "./chart.js";
import { fill } from "./tables.js";
import { amount, byId, bytes, count, element, link, percent, plural, time, update } from "./text.js";

const KEPT_SECONDS = 300;
/** The hub takes a point each second, so a longer step is a time in which it did not run. */
const GAP_SECONDS = 3;
/** Clients report some drops only every 5 s, so the tile has the mean of two such times. */
const TILE_POINTS = 10;

/**
 * @typedef {{ uptime_seconds: number, received: number, sent: number, dropped: number, unwanted: number,
 *   bytes_received: number, bytes_sent: number, p50_us: number | null, p99_us: number | null }} Point
 * @typedef {{ cpu: number, connections: number, ring_depth: number }} Shard
 * @typedef {{ load: number, sent: number }} ShardRates
 * @typedef {{ reason: string, meaning: string, intended: boolean, total: number, rate: number }} Drop
 * @typedef {{ online: number, units: number, alarms: number, has_older_alarms: boolean }} R2rCounts
 * @typedef {{ node_id: number, state: string, robots: number, flows_in: number, flows_out: number }} Peer
 * @typedef {{ node_id: number, backbone: string, peers: Peer[], problems: string[] }} Fleet
 * @typedef {{ version: string, io: string, uptime_seconds: number, resident_bytes: number,
 *   connections: number, flows: number, subscriptions: number, queued: number, shards: Shard[],
 *   r2r: object | null, fleet: Fleet | null, storage_problem: string | null }} Stats
 * @typedef {{ healthy: boolean, age_seconds: number, stats: Stats, points: Point[], shard_rates: ShardRates[],
 *   drops: Drop[] }} Overview
 * @typedef {Partial<Record<string, number>>} RobotCounts By state.
 * @typedef {{ robots: RobotCounts | null, r2r: R2rCounts | null }} Counts
 */

const throughput = new Chart(byId("throughput"), "Messages a second", amount, linear);
const latency = new Chart(byId("latency"), "Time in the hub", (micros) => time(micros / 1e6), logarithmic);

/** @type {(Point & { at: number })[]} `at` is in seconds on this browser's clock, which a restart of the hub leaves alone. */
let points = [];

/**
 * @param {Overview} overview
 * @param {number} started When the hub started, in seconds on this browser's clock.
 * @param {Counts} counts
 */
export function showOverview(overview, started, counts) {
  const { stats } = overview;
  points.push(...overview.points.map((point) => ({ ...point, at: started + point.uptime_seconds })));
  const about = [`version ${stats.version}`, stats.io, `up ${time(stats.uptime_seconds)}`, bytes(stats.resident_bytes)];
  byId("about").textContent = about.join(" · ");
  update(byId("tiles"), tiles(stats, counts, points.filter(({ at }) => at > started).slice(-TILE_POINTS)));
  showDrops(overview.drops);
  showShards(overview);
  showFleet(stats.fleet);
}

/**
 * @param {string} title
 * @param {string} value
 * @param {string} note
 */
function tile(title, value, note, { valueColour = "", noteColour = "" } = {}) {
  const parts = [element("dt", "", title), element("dd", `value ${valueColour}`, value), element("dd", noteColour, note)];
  return element("div", "", ...parts);
}

/**
 * @param {Stats} stats
 * @param {RobotCounts | null} robots
 */
function robotsTile(stats, robots) {
  const troubled = ["held", "degraded", "recovering", "absent"].filter((state) => robots?.[state]);
  const note = troubled.map((state) => `${count(robots?.[state] ?? 0)} ${state}`).join(", ");
  const value = robots ? count(robots.connected ?? 0) : "–";
  return tile("Robots connected", value, note || `${plural(stats.connections, "client")} in all`, { noteColour: note && "warn" });
}

/**
 * @param {Stats} stats
 * @param {Counts} counts
 * @param {Point[]} latest
 */
function tiles(stats, { robots, r2r }, latest) {
  const now = latest.at(-1);
  /** @param {"dropped" | "unwanted"} field */
  const mean = (field) => latest.reduce((sum, point) => sum + point[field], 0) / Math.max(1, latest.length);
  const [lost, unwanted] = [mean("dropped"), mean("unwanted")];
  const dropNote = unwanted > 0 ? `${rate(unwanted)} of it unread, thinned or held` : `${count(stats.queued)} queued`;
  /** @param {number | undefined} value */
  const perSecond = (value) => `${amount(Math.round(value ?? 0))}/s`;
  /** @param {number | null | undefined} value */
  const micros = (value) => time((value ?? NaN) / 1e6);
  const all = [
    robotsTile(stats, robots),
    tile("Flows", count(stats.flows), plural(stats.subscriptions, "subscription")),
    tile("Messages in", perSecond(now?.received), `${bytes(now?.bytes_received ?? 0)}/s`),
    tile("Messages out", perSecond(now?.sent), `${bytes(now?.bytes_sent ?? 0)}/s`),
    tile("Dropped", rate(lost + unwanted), dropNote, { valueColour: lost > 0 ? "bad" : "" }),
    tile("Time in hub, p99", micros(now?.p99_us), `median ${micros(now?.p50_us)}`),
  ];
  if (stats.r2r) {
    const alarms = r2r?.has_older_alarms ? `${count(r2r.alarms)} alarms or more` : plural(r2r?.alarms ?? 0, "alarm");
    all.push(tile("R2R units online", r2r ? count(r2r.online) : "–", r2r ? `of ${count(r2r.units)}, ${alarms}` : ""));
  }
  if (stats.storage_problem) {
    all.push(tile("State directory", "not saving", stats.storage_problem, { valueColour: "bad" }));
  }
  if (stats.fleet) {
    const { node_id, backbone, peers, problems } = stats.fleet;
    const linked = peers.filter((peer) => peer.state === "linked").length;
    const health = problems.length > 0 ? "impaired" : "up";
    const note = `node ${node_id}, ${linked} of ${peers.length} linked`;
    const valueColour = problems.length > 0 ? "bad" : "";
    all.push(tile("Backbone", backbone === "connected" ? health : "down", note, { valueColour }));
  }
  return all;
}

/** @param {Fleet | null} fleet */
function showFleet(fleet) {
  byId("fleet").hidden = !fleet;
  /** @type {import("./tables.js").Column<Peer>[]} */
  const columns = [
    { title: "Node", cell: (peer) => String(peer.node_id) },
    { title: "State", cell: ({ state }) => element("span", state === "linked" ? "" : "bad", state) },
    { title: "Robots", style: "figure", cell: (peer) => count(peer.robots) },
    { title: "Flows from it", style: "figure", cell: (peer) => count(peer.flows_in) },
    { title: "Flows to it", style: "figure", cell: (peer) => count(peer.flows_out) },
  ];
  const problems = (fleet?.problems ?? []).map((problem) => element("p", "", problem));
  update(byId("fleet-problems"), problems);
  fill(byId("peers"), columns, fleet?.peers ?? [], "No other hub has been heard.");
}

/**
 * A rate that is not zero never reads as zero.
 * @param {number} value
 */
function rate(value) {
  return `${value > 0 && value < 1 ? "<1" : amount(Math.round(value))}/s`;
}

/** The time axis runs on while the hub is away, and the lines break where there was no reading. */
export function showCharts() {
  const now = Date.now() / 1e3;
  points = points.filter(({ at }) => at > now - KEPT_SECONDS);
  /** @type {[number, Point | null][]} */
  const timed = points.map((point, index) => [point.at, point.at - (points[index - 1]?.at ?? point.at) > GAP_SECONDS ? null : point]);
  if (now - (points.at(-1)?.at ?? now) > GAP_SECONDS) {
    timed.push([now, null]);
  }
  const times = timed.map(([at]) => at);
  /** @type {(name: string, colour: string, field: keyof Point) => import("./chart.js").Series} */
  const series = (name, colour, field) => ({ name, colour, values: timed.map(([, point]) => point?.[field] ?? null) });
  throughput.show(times, [series("in", "blue", "received"), series("out", "teal", "sent"), series("dropped", "bad", "dropped"), series("unread", "muted", "unwanted")]);
  latency.show(times, [series("p99", "violet", "p99_us"), series("median", "blue", "p50_us")]);
}

/** @param {Drop[]} drops */
function showDrops(drops) {
  /** @type {import("./tables.js").Column<Drop>[]} */
  const columns = [
    { title: "Reason", style: "code", cell: ({ reason }) => link(reason, "flows", { search: reason, sort: "drops" }) },
    { title: "Meaning", style: "prose muted", cell: (drop) => drop.meaning },
    {
      title: "Now",
      style: "figure",
      cell: (drop) => element("span", drop.rate > 0 && !drop.intended ? "bad" : "muted", rate(drop.rate)),
    },
    { title: "Total", style: "figure", cell: (drop) => count(drop.total) },
  ];
  const ordered = drops.toSorted((a, b) => Number(a.intended) - Number(b.intended) || b.total - a.total);
  fill(byId("drops"), columns, ordered, "Nothing has been dropped.");
}

/** @param {number} load */
function bar(load) {
  const filled = element("div", load > 0.9 ? "bad" : load > 0.7 ? "warn" : "blue");
  filled.style.width = `${Math.min(load, 1) * 100}%`;
  return element("div", "bar", filled);
}

/** @param {Overview} overview */
function showShards({ stats, shard_rates }) {
  const rows = stats.shards.map((shard, index) => ({ ...shard, load: 0, sent: 0, ...shard_rates[index], index }));
  /** @type {import("./tables.js").Column<(typeof rows)[number]>[]} */
  const columns = [
    { title: "Shard", cell: (row) => String(row.index) },
    { title: "CPU", cell: (row) => String(row.cpu) },
    { title: "Load", style: "gauge", cell: (row) => bar(row.load) },
    { title: "", style: "figure", cell: (row) => percent(Math.round(row.load * 100) / 100) },
    { title: "Connections", style: "figure", cell: (row) => count(row.connections) },
    { title: "Out", style: "figure", cell: (row) => `${amount(Math.round(row.sent))}/s` },
    { title: "Ring", style: "figure", cell: (row) => count(row.ring_depth) },
  ];
  fill(byId("shards"), columns, rows, "");
}
