// The view of one robot: its link now and lately. Its flows and events are in the listing below.

import { Chart, linear } from "./chart.js";
import { clients, fill } from "./tables.js";
import { byId, percent, safe, time } from "./text.js";

/**
 * @typedef {{ age_seconds: number, round_trip_ms: number, loss: number }} LinkPoint
 * @typedef {{ connections: import("./tables.js").Client[], points: LinkPoint[] }} Robot
 */

const roundTrip = new Chart(byId("round-trip"), "Round trip", (micros) => time(micros / 1e6), linear);
const loss = new Chart(byId("loss"), "Datagrams lost", (hundredths) => percent(hundredths / 100), linear);
const columns = clients.columns.map((column) => ({ ...column, sort: undefined }));

/**
 * @param {string} name
 * @param {Robot | null} robot Null until it has been read.
 */
export function showRobot(name, robot) {
  const points = robot?.points ?? [];
  byId("robot-name").textContent = safe(name);
  fill(byId("connections"), columns, robot?.connections ?? [], robot ? "It is not connected, and is no enrolled robot." : "Reading…");
  const times = points.map((point) => -point.age_seconds);
  roundTrip.show(times, [{ name: "round trip", colour: "blue", values: points.map((point) => point.round_trip_ms * 1e3) }]);
  loss.show(times, [{ name: "lost", colour: "bad", values: points.map((point) => point.loss * 100) }]);
}
