// Tables, and the columns of each listing.

import { amount, bytes, count, element, percent, safe, time, update } from "./text.js";

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => Node | string} cell
 * @property {string} [style]
 * @property {string} [sort] The hub's name for this order.
 */

/**
 * @template Row
 * @typedef {object} Listing
 * @property {string} title
 * @property {string} hint What a search looks at.
 * @property {Column<Row>[]} columns
 * @property {string} [sort] The order that it starts in.
 * @property {boolean} [needsR2r]
 */

/**
 * @typedef {{ name: string, role: string, state: string } & Partial<{ version: string,
 *   address: string, connected_seconds: number, round_trip_ms: number | null, loss: number,
 *   expired_commands: number, dropped: number | null, queued_bytes: number }>} Client
 * @typedef {{ class: string, reliability: string, ttl_us?: number, max_rate_hz?: number,
 *   latched: boolean }} Grant
 * @typedef {{ name: string, publisher: string, state: string, grant: Grant, received: number,
 *   rate_hz: number | null, drops: Record<string, number>, subscriber_count: number,
 *   subscribers: { name: string }[] }} Flow
 * @typedef {{ serial: string, id: number | null, online: boolean, revoked: boolean, name: string,
 *   maker: string, model: string, software_version: string, functions: string[],
 *   address: string | null, transport: string | null }} Unit
 * @typedef {{ serial: string, id: number, unix_micros: number, text: string }} Alarm
 */

/**
 * @template Row
 * @param {HTMLElement} table
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 * @param {string} whenEmpty
 * @param {string} [sort]
 */
export function fill(table, columns, rows, whenEmpty, sort) {
  const headings = columns.map((column) => {
    const heading = element("th", column.style === "figure" ? "figure" : "");
    if (column.sort) {
      const button = heading.appendChild(element("button", "", column.title));
      button.value = column.sort;
      heading.ariaSort = column.sort !== sort ? null : sort === "name" ? "ascending" : "descending";
    } else {
      heading.append(column.title);
    }
    return heading;
  });
  const lines = rows.map((row) => {
    const cells = columns.map(({ cell, style = "" }) => {
      const made = element("td", style, cell(row));
      const text = made.textContent ?? "";
      if (text.length > 30 && !style.includes("prose")) {
        made.title = safe(text);
      }
      return made;
    });
    return element("tr", "", ...cells);
  });
  const none = element("td", "empty", whenEmpty);
  none.colSpan = columns.length;
  update(table, [
    element("thead", "", element("tr", "", ...headings)),
    element("tbody", "", ...(lines.length > 0 ? lines : [element("tr", "", none)])),
  ]);
}

/** @type {Record<string, string>} */
const STATE_COLOURS = {
  connected: "good", active: "good", online: "good",
  degraded: "warn", recovering: "warn", paused: "warn",
  absent: "bad", offline: "bad",
};

/** @param {string} state */
function badge(state) {
  const name = state.toLowerCase();
  return element("span", `badge ${STATE_COLOURS[name] ?? "muted"}`, name);
}

/**
 * @param {number | null | undefined} value
 * @param {(value: number) => string} format
 */
function figure(value, format, worryingFrom = Infinity) {
  if (value === null || value === undefined) {
    return element("span", "muted", "–");
  }
  return element("span", value >= worryingFrom ? "warn" : value === 0 ? "muted" : "", format(value));
}

/** @param {Grant} grant */
function describeGrant(grant) {
  const terms = [
    grant.class === "command" ? "command" : grant.reliability.replace("_", "-"),
    grant.ttl_us && `TTL ${time(grant.ttl_us / 1e6)}`,
    grant.max_rate_hz && `≤ ${amount(grant.max_rate_hz)} Hz`,
    grant.latched && "latched",
  ];
  return terms.filter(Boolean).join(", ");
}

/** @param {Flow} flow */
function describeSubscribers({ subscribers, subscriber_count }) {
  const names = subscribers.slice(0, 2).map(({ name }) => name);
  const more = subscriber_count - names.length;
  return names.join(", ") + (more > 0 ? ` +${count(more)}` : "") || element("span", "muted", "none");
}

/** @param {Flow} flow */
function describeDrops({ drops }) {
  const each = Object.entries(drops).sort(([, first], [, second]) => second - first);
  return each.map(([reason, total]) => `${reason} ${count(total)}`).join(", ");
}

/** @type {Listing<Client>} */
const clients = {
  title: "Robots and clients",
  hint: "name, address, version or state",
  sort: "state",
  columns: [
    { title: "Name", sort: "name", style: "code", cell: (row) => row.name },
    { title: "State", sort: "state", cell: (row) => badge(row.state) },
    { title: "Role", cell: (row) => row.role },
    { title: "Version", cell: (row) => row.version ?? "" },
    { title: "Address", style: "code", cell: (row) => row.address ?? "" },
    { title: "Connected for", style: "figure", cell: (row) => figure(row.connected_seconds, time) },
    { title: "Round trip", sort: "round_trip", style: "figure", cell: (row) => figure(row.round_trip_ms, (ms) => time(ms / 1e3), 100) },
    { title: "Loss", sort: "loss", style: "figure", cell: (row) => figure(row.loss, percent, 0.01) },
    { title: "Expired commands", sort: "expired", style: "figure", cell: (row) => figure(row.expired_commands, count, 1) },
    { title: "Dropped", sort: "dropped", style: "figure", cell: (row) => figure(row.dropped, count, 1) },
    { title: "Queued", sort: "queued", style: "figure", cell: (row) => figure(row.queued_bytes, bytes, 1e6) },
  ],
};

/** @type {Listing<Flow>} */
const flows = {
  title: "Flows",
  hint: "name, publisher or drop reason",
  sort: "name",
  columns: [
    { title: "Flow", sort: "name", style: "code", cell: (row) => row.name },
    { title: "State", cell: (row) => badge(row.state) },
    { title: "Publisher", cell: (row) => row.publisher },
    { title: "Subscribers", sort: "subscribers", cell: describeSubscribers },
    { title: "Grant", cell: (row) => describeGrant(row.grant) },
    { title: "Rate", sort: "rate", style: "figure", cell: (row) => figure(row.rate_hz, (hz) => `${amount(hz)} Hz`) },
    { title: "Received", style: "figure", cell: (row) => figure(row.received, count) },
    { title: "Drops", sort: "drops", cell: describeDrops },
  ],
};

/** @type {Listing<Unit>} */
const units = {
  title: "R2R units",
  hint: "serial, ID, name or function",
  sort: "name",
  needsR2r: true,
  columns: [
    { title: "Serial", sort: "name", style: "code", cell: (row) => row.serial },
    { title: "State", sort: "state", cell: (row) => badge(row.revoked ? "revoked" : row.online ? "online" : "offline") },
    { title: "ID", style: "figure", cell: (row) => figure(row.id, String) },
    { title: "Name", cell: (row) => row.name },
    { title: "Model", cell: (row) => `${row.maker} ${row.model}` },
    { title: "Software", cell: (row) => row.software_version },
    { title: "Functions", cell: (row) => row.functions.join(", ") },
    { title: "Address", style: "code", cell: (row) => (row.address ? `${row.address} ${row.transport}` : "") },
  ],
};

/** @type {Listing<Alarm>} */
const alarms = {
  title: "R2R alarms",
  hint: "text, serial or ID",
  needsR2r: true,
  columns: [
    { title: "Raised", cell: (row) => new Date(row.unix_micros / 1e3).toLocaleString() },
    { title: "Serial", style: "code", cell: (row) => row.serial },
    { title: "ID", style: "figure", cell: (row) => String(row.id) },
    { title: "Alarm", style: "prose", cell: (row) => row.text },
  ],
};

/** By their paths under api/. @type {Record<string, Listing<any>>} */
export const LISTINGS = { clients, flows, units, alarms };
