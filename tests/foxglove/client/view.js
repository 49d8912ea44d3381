// Reads topics from `flowhub foxglove` with the libraries that Lichtblick uses, and prints the
// first message of each, decoded, as one line of JSON.
//
//   node view.js URL TOPIC...

import protocol from "@foxglove/ws-protocol";
import definitions from "@lichtblick/rosmsg";
import serialization from "@lichtblick/rosmsg2-serialization";
import { WebSocket } from "ws";

const PATIENCE_MS = 60_000;

/**
 * @param {import("@foxglove/ws-protocol").Channel} channel
 * @returns {(data: ArrayBufferView) => unknown}
 */
function decoderFor({ encoding, schemaEncoding, schema }) {
  if (encoding === "json" && schemaEncoding === "jsonschema") {
    return (data) => JSON.parse(new TextDecoder().decode(/** @type {DataView} */ (data)));
  }
  if (encoding === "cdr" && schemaEncoding === "ros2msg") {
    const reader = new serialization.MessageReader(definitions.parse(schema, { ros2: true }));
    return (data) => reader.readMessage(data);
  }
  throw new Error(`a viewer cannot decode ${encoding} with ${schemaEncoding}`);
}

/**
 * @param {string} _key
 * @param {unknown} value
 * @returns {unknown}
 */
function plain(_key, value) {
  if (ArrayBuffer.isView(value)) return Array.from(/** @type {Uint8Array} */ (value));
  return typeof value === "bigint" ? value.toString() : value;
}

/**
 * @param {string} why
 * @returns {never}
 */
function fail(why) {
  console.error(why);
  process.exit(1);
}

const [url, ...topics] = process.argv.slice(2);
if (url === undefined || topics.length === 0) fail("usage: node view.js URL TOPIC...");
const waiting = new Set(topics);
const socket = new WebSocket(url, [protocol.FoxgloveClient.SUPPORTED_SUBPROTOCOL]);
const client = new protocol.FoxgloveClient({
  ws: /** @type {import("@foxglove/ws-protocol").IWebSocket} */ (/** @type {unknown} */ (socket)),
});
/** @type {Map<number, import("@foxglove/ws-protocol").Channel>} */
const subscriptions = new Map();

client.on("advertise", (channels) => {
  for (const channel of channels.filter(({ topic }) => waiting.has(topic))) {
    subscriptions.set(client.subscribe(channel.id), channel);
  }
});
client.on("message", ({ subscriptionId, data }) => {
  const channel = subscriptions.get(subscriptionId) ?? fail("a message for no subscription");
  if (!waiting.delete(channel.topic)) return;
  const message = decoderFor(channel)(data);
  console.log(JSON.stringify({ topic: channel.topic, schema: channel.schemaName, message }, plain));
  if (waiting.size === 0) client.close();
});
client.on("status", ({ message }) => console.error(message));
client.on("error", (error) => fail(error.message));
client.on("close", () => waiting.size > 0 && fail("the server closed the connection"));
setTimeout(() => fail(`nothing came on ${[...waiting].join(", ")}`), PATIENCE_MS).unref();
