// Turns values into text, and text into elements. Nothing here makes markup out of a string.

/** Controls, and whatever could reorder the text around it. */
const UNSAFE = /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const rough = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

/** @param {string} text */
export function safe(text) {
  return text.replace(UNSAFE, (letter) => `\\u{${letter.charCodeAt(0).toString(16)}}`);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.map((child) => (typeof child === "string" ? safe(child) : child)));
  return made;
}

/**
 * A link to another view of this page.
 * @param {string} text
 * @param {string} path
 * @param {Record<string, string>} parameters
 */
export function link(text, path, parameters) {
  return Object.assign(element("a", "", text), { href: `#${path}?${new URLSearchParams(parameters)}` });
}

/**
 * A time of day, with its date unless that is today.
 * @param {string | number} moment
 */
export function clock(moment) {
  const date = new Date(moment);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Touches only what differs, so that a selection or a tooltip outlives a refresh.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function update(parent, children) {
  for (const [index, child] of children.entries()) {
    const old = parent.children[index];
    if (!old) {
      parent.append(child);
    } else if (old.matches("tbody, tr") && old.tagName === child.tagName) {
      update(old, [...child.children]);
    } else if (!old.isEqualNode(child)) {
      old.replaceWith(child);
    }
  }
  [...parent.children].slice(children.length).forEach((extra) => extra.remove());
}

/** @param {number} value */
export const count = (value) => whole.format(value);

/** @type {(value: number, noun: string) => string} */
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} value */
export const amount = (value) => compact.format(value);

/** @param {number} share */
export const percent = (share) => `${rough.format(Math.round(share * 1e4) / 100)}%`;

/**
 * @param {number} value
 * @param {[string, number][]} units Each with how many of it make the next.
 */
function scaled(value, units) {
  for (const [unit, next] of units) {
    if (Math.abs(value) < next - 0.5) {
      return `${rough.format(value)} ${unit}`;
    }
    value /= next;
  }
  return "–";
}

/** @param {number | null | undefined} seconds */
export function time(seconds) {
  const micros = (seconds ?? NaN) * 1e6;
  return scaled(micros, [["µs", 1e3], ["ms", 1e3], ["s", 60], ["min", 60], ["h", 24], ["d", Infinity]]);
}

/** @param {number} value */
export function bytes(value) {
  return scaled(value, [["B", 1e3], ["kB", 1e3], ["MB", 1e3], ["GB", Infinity]]);
}
