// Tables, and the columns of each listing.

import { amount, bytes, clock, count, element, link, percent, safe, time, update } from "./text.js";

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
 * @property {boolean} [hasRobot] Whether it can be cut to one robot.
 */

/**
 * @typedef {{ name: string, role: string, state: string, held: boolean } & Partial<{ version: string,
 *   last_seen: string, node_id: number,
 *   address: string, connected_seconds: number, round_trip_ms: number | null, loss: number,
 *   expired_commands: number, dropped: number | null, queued_bytes: number }>} Client
 * @typedef {{ class: string, reliability: string, ttl_us?: number, max_rate_hz?: number,
 *   latched: boolean, keep_last?: number }} Grant
 * @typedef {{ name: string, publisher: string, state: string, grant: Grant, received: number,
 *   rate_hz: number | null, drops: Record<string, number>, subscriber_count: number,
 *   subscribers: { name: string }[] }} Flow
 * @typedef {{ time: string, kind: string, client: string, count: number } & Partial<{ by: string, name: string,
 *   reason: string, detail: string, received: number, drops: Record<string, number> }>} HubEvent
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
      if (text.length > 30 && !["prose", "list"].some((wrapping) => style.includes(wrapping))) {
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
  degraded: "warn", recovering: "warn", paused: "warn", held: "warn",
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

/**
 * A pattern, the hub and a key that it does not know have no view of their own.
 * @param {string} name
 */
function clientLink(name) {
  return /^[\w.-]+$/.test(name) && name !== "hub" ? link(name, "events", { robot: name }) : name;
}

/** @param {string} name */
function flowLink(name) {
  return link(name, "flows", { search: name });
}

/**
 * Pieces that may go on several lines, and are never cut.
 * @param {(Node | string)[]} parts
 */
function pieces(parts, separator = ", ") {
  return element("span", "", ...parts.flatMap((part, index) => [index > 0 ? separator : "", element("span", "piece", part)]));
}

/** @param {Client} client */
function describeState({ state, held, node_id }) {
  const own = badge(node_id === undefined ? state : `on hub ${node_id}`);
  return held ? pieces(state === "CONNECTED" ? [badge("held")] : [own, badge("held")], " ") : own;
}

/** @param {Client} client */
function describeStay({ state, last_seen, connected_seconds }) {
  if (state !== "ABSENT") {
    return figure(connected_seconds, time);
  }
  return element("span", last_seen ? "" : "muted", last_seen ? `last seen ${clock(last_seen)}` : "never seen here");
}

/** @param {Grant} grant */
function describeGrant(grant) {
  const terms = [
    grant.class === "command" ? "command" : grant.reliability.replace("_", "-"),
    grant.ttl_us && `TTL ${time(grant.ttl_us / 1e6)}`,
    grant.max_rate_hz && `≤ ${amount(grant.max_rate_hz)} Hz`,
    grant.latched && "latched",
    grant.keep_last && `last ${amount(grant.keep_last)}`,
  ];
  return terms.filter(Boolean).join(", ");
}

/** @param {Flow} flow */
function describeSubscribers({ subscribers, subscriber_count }) {
  const names = subscribers.slice(0, 2).map(({ name }) => clientLink(name));
  const more = subscriber_count - names.length;
  return names.length > 0 ? pieces(more > 0 ? [...names, `+${count(more)}`] : names) : element("span", "muted", "none");
}

/** @param {Flow | HubEvent} flow */
function describeDrops({ drops = {} }) {
  const each = Object.entries(drops).sort(([, first], [, second]) => second - first);
  return pieces(each.map(([reason, total]) => link(`${reason} ${count(total)}`, "flows", { search: reason, sort: "drops" })));
}

/** @param {HubEvent} event */
function describeEvent(event) {
  const { by, reason, received, detail } = event;
  const parts = [
    reason,
    by && element("span", "", "by ", clientLink(by)),
    event.count > 1 && `${count(event.count)} times`,
    received !== undefined && `${count(received)} received`,
    event.drops && describeDrops(event),
  ].filter((part) => part !== undefined && part !== false);
  return element("span", "", pieces(parts), element("span", "muted", detail ? ` ${detail}` : ""));
}

/** @type {Listing<Client>} */
export const clients = {
  title: "Robots and clients",
  hint: "name, role, address, version or state",
  sort: "state",
  columns: [
    { title: "Name", sort: "name", style: "code", cell: (row) => clientLink(row.name) },
    { title: "State", sort: "state", cell: describeState },
    { title: "Role", cell: (row) => row.role },
    { title: "Version", cell: (row) => row.version ?? "" },
    { title: "Address", style: "code", cell: (row) => row.address ?? "" },
    { title: "Connected for", style: "figure", cell: describeStay },
    { title: "Round trip", sort: "round_trip", style: "figure", cell: (row) => figure(row.round_trip_ms, (ms) => time(ms / 1e3), 100) },
    { title: "Loss now", sort: "loss", style: "figure", cell: (row) => figure(row.loss, percent, 0.01) },
    { title: "Expired commands", sort: "expired", style: "figure", cell: (row) => figure(row.expired_commands, count, 1) },
    { title: "Dropped", sort: "dropped", style: "figure", cell: (row) => figure(row.dropped, count, 1) },
    { title: "Queued", sort: "queued", style: "figure", cell: (row) => figure(row.queued_bytes, bytes, 1e6) },
  ],
};

/**
 * A flow that has closed lately comes as the event of its closing.
 * @type {Listing<Flow | HubEvent>}
 */
const flows = {
  title: "Flows",
  hint: "name, client, state or drop reason",
  sort: "name",
  hasRobot: true,
  columns: [
    { title: "Flow", sort: "name", style: "code", cell: (row) => row.name ?? "(several)" },
    { title: "State", cell: (row) => ("kind" in row ? badge(`closed ${clock(row.time)}`) : badge(row.state)) },
    { title: "Publisher", cell: (row) => clientLink("kind" in row ? (row.by ?? row.client) : row.publisher) },
    { title: "Subscribers", sort: "subscribers", style: "list", cell: (row) => ("kind" in row ? "" : describeSubscribers(row)) },
    { title: "Grant", cell: (row) => ("kind" in row ? "" : describeGrant(row.grant)) },
    { title: "Rate", sort: "rate", style: "figure", cell: (row) => figure("kind" in row ? null : row.rate_hz, (hz) => `${amount(hz)} Hz`) },
    { title: "Received", style: "figure", cell: (row) => figure(row.received, count) },
    { title: "Drops", sort: "drops", style: "list", cell: describeDrops },
  ],
};

/** @type {Listing<HubEvent>} */
const events = {
  title: "Events",
  hint: "client, kind, flow or reason",
  hasRobot: true,
  columns: [
    { title: "Client", style: "code", cell: (row) => clientLink(row.client) },
    { title: "Time", cell: (row) => clock(row.time) },
    { title: "Event", cell: (row) => badge(row.kind) },
    { title: "Flow or Operation", style: "code", cell: ({ kind, name = "" }) => (name && kind !== "call" ? flowLink(name) : name) },
    { title: "What happened", style: "prose", cell: describeEvent },
  ],
};

/** @type {Listing<Unit>} */
const units = {
  title: "R2R units",
  hint: "serial, ID, name, function or state",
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
    { title: "Serial", style: "code", cell: (row) => row.serial },
    { title: "Raised", cell: (row) => clock(row.unix_micros / 1e3) },
    { title: "ID", style: "figure", cell: (row) => String(row.id) },
    { title: "Alarm", style: "prose", cell: (row) => row.text },
  ],
};

/** By their paths under api/. @type {Record<string, Listing<any>>} */
export const LISTINGS = { clients, flows, events, units, alarms };
