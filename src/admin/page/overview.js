// The upper half of the page: tiles, charts, drops and shards.

import { Chart, linear, logarithmic } from "./chart.js";
import { fill } from "./tables.js";
import { amount, byId, bytes, count, element, percent, plural, time, update } from "./text.js";

const KEPT_POINTS = 300;

/**
 * @typedef {{ uptime_seconds: number, received: number, sent: number, dropped: number,
 *   bytes_received: number, bytes_sent: number, p50_us: number | null, p99_us: number | null }} Point
 * @typedef {{ cpu: number, connections: number, ring_depth: number }} Shard
 * @typedef {{ load: number, sent: number }} ShardRates
 * @typedef {{ reason: string, meaning: string, intended: boolean, total: number, rate: number }} Drop
 * @typedef {{ node_id: number, online: number, registered: number, alarms: number }} R2r
 * @typedef {{ node_id: number, state: string, robots: number, flows_in: number, flows_out: number }} Peer
 * @typedef {{ node_id: number, backbone: string, peers: Peer[], problems: string[] }} Fleet
 * @typedef {{ version: string, io: string, uptime_seconds: number, resident_bytes: number,
 *   connections: number, flows: number, subscriptions: number, queued: number, shards: Shard[],
 *   r2r: R2r | null, fleet: Fleet | null, storage_problem: string | null }} Stats
 * @typedef {{ healthy: boolean, stats: Stats, points: Point[], shard_rates: ShardRates[],
 *   drops: Drop[] }} Overview
 * @typedef {Partial<Record<string, number>>} RobotCounts By state.
 */

const throughput = new Chart(byId("throughput"), "Messages a second", amount, linear);
const latency = new Chart(byId("latency"), "Time in the hub", (micros) => time(micros / 1e6), logarithmic);

/** @type {Point[]} */
let points = [];

/** The uptime up to which the charts are complete. */
export function chartedUntil() {
  return points.at(-1)?.uptime_seconds ?? 0;
}

export function clearCharts() {
  points = [];
}

/**
 * @param {Overview} overview
 * @param {RobotCounts | null} robots
 */
export function showOverview(overview, robots) {
  const { stats } = overview;
  points = [...points, ...overview.points].slice(-KEPT_POINTS);
  const about = [`version ${stats.version}`, stats.io, `up ${time(stats.uptime_seconds)}`, bytes(stats.resident_bytes)];
  byId("about").textContent = about.join(" · ");
  update(byId("tiles"), tiles(stats, robots, points.at(-1)));
  showCharts();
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
  const troubled = ["degraded", "recovering", "absent"].filter((state) => robots?.[state]);
  const note = troubled.map((state) => `${count(robots?.[state] ?? 0)} ${state}`).join(", ");
  const value = robots ? count(robots.connected ?? 0) : "–";
  return tile("Robots connected", value, note || `${plural(stats.connections, "client")} in all`, { noteColour: note && "warn" });
}

/**
 * @param {Stats} stats
 * @param {RobotCounts | null} robots
 * @param {Point | undefined} now
 */
function tiles(stats, robots, now) {
  /** @param {number | undefined} value */
  const perSecond = (value) => `${amount(Math.round(value ?? 0))}/s`;
  /** @param {number | null | undefined} value */
  const micros = (value) => time((value ?? NaN) / 1e6);
  const all = [
    robotsTile(stats, robots),
    tile("Flows", count(stats.flows), plural(stats.subscriptions, "subscription")),
    tile("Messages in", perSecond(now?.received), `${bytes(now?.bytes_received ?? 0)}/s`),
    tile("Messages out", perSecond(now?.sent), `${bytes(now?.bytes_sent ?? 0)}/s`),
    tile("Dropped", perSecond(now?.dropped), `${count(stats.queued)} queued`, { valueColour: now?.dropped ? "bad" : "" }),
    tile("Time in hub, p99", micros(now?.p99_us), `median ${micros(now?.p50_us)}`),
  ];
  if (stats.r2r) {
    const { online, registered, alarms } = stats.r2r;
    all.push(tile("R2R units online", count(online), `of ${count(registered)}, ${plural(alarms, "alarm")}`));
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

function showCharts() {
  const times = points.map((point) => point.uptime_seconds);
  /** @type {(name: string, colour: string, field: keyof Point) => import("./chart.js").Series} */
  const series = (name, colour, field) => ({ name, colour, values: points.map((point) => point[field]) });
  throughput.show(times, [series("in", "blue", "received"), series("out", "teal", "sent"), series("dropped", "bad", "dropped")]);
  latency.show(times, [series("p99", "violet", "p99_us"), series("median", "blue", "p50_us")]);
}

/** @param {Drop[]} drops */
function showDrops(drops) {
  /** @type {import("./tables.js").Column<Drop>[]} */
  const columns = [
    { title: "Reason", style: "code", cell: (drop) => drop.reason },
    { title: "Meaning", style: "prose muted", cell: (drop) => drop.meaning },
    {
      title: "Now",
      style: "figure",
      cell: ({ rate, intended }) => element("span", rate > 0 && !intended ? "bad" : "muted", `${amount(Math.round(rate))}/s`),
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
