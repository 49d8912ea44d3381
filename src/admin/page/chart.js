// A line chart of the last few minutes, with a legend that follows the pointer.

import { element, time, update } from "./text.js";

const HEIGHT = 150;
const MARGIN = { left: 54, bottom: 20 };
/** The time axis is the shortest of these that holds every point. */
const SPANS_SECONDS = [30, 60, 120, 300];

/** @typedef {{ name: string, colour: string, values: (number | null)[] }} Series */
/** @typedef {{ ticks: number[], height: (value: number) => number }} Scale Heights are 0 to 1. */

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 */
function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, String(value)));
  made.textContent = text;
  return made;
}

/**
 * From zero, in four round steps.
 * @param {number[]} values
 * @returns {Scale}
 */
export function linear(values) {
  const least = Math.max(4, ...values) / 4;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 1.5, 2, 2.5, 3, 4, 5, 6, 8].find((round) => round * power >= least) ?? 10);
  return { ticks: [0, 1, 2, 3, 4].map((steps) => steps * step), height: (value) => value / (4 * step) };
}

/**
 * In powers of ten, so that one spike does not flatten the rest.
 * @param {number[]} values
 * @returns {Scale}
 */
export function logarithmic(values) {
  const low = Math.floor(Math.log10(Math.max(1, Math.min(100, ...values))));
  const decades = Math.ceil(Math.log10(Math.max(1000, ...values))) - low;
  return {
    ticks: Array.from({ length: decades + 1 }, (_, index) => 10 ** (low + index)),
    height: (value) => Math.max(0, Math.log10(value) - low) / decades,
  };
}

/**
 * A line and the area under it, for each stretch that has values.
 * @param {([number, number] | null)[]} points
 * @param {number} floor
 */
function paths(points, floor) {
  let [line, area] = ["", ""];
  for (const [index, point] of points.entries()) {
    if (point) {
      const [x, y] = point.map((place) => place.toFixed(1));
      const starts = !points[index - 1];
      line += starts ? `M${x} ${y}h0` : `L${x} ${y}`;
      area += `${starts ? `M${x} ${floor}` : ""}L${x} ${y}${points[index + 1] ? "" : `V${floor}Z`}`;
    }
  }
  return { line, area };
}

export class Chart {
  #legend = element("div", "legend");
  #plot;
  #format;
  #scale;
  /** @type {number[]} Seconds before the newest point. */
  #ages = [];
  /** @type {Series[]} */
  #series = [];
  /** @type {number | null} */
  #pointer = null;

  /**
   * @param {HTMLElement} holder
   * @param {string} label
   * @param {(value: number) => string} format
   * @param {(values: number[]) => Scale} scale
   */
  constructor(holder, label, format, scale) {
    this.#scale = scale;
    this.#format = format;
    this.#plot = shape("svg", { role: "img", "aria-label": label });
    holder.append(this.#legend, this.#plot);
    this.#plot.addEventListener("pointermove", (event) => {
      this.#point(event.clientX - this.#plot.getBoundingClientRect().left);
    });
    this.#plot.addEventListener("pointerleave", () => this.#point(null));
    new ResizeObserver(() => this.#draw()).observe(this.#plot);
  }

  /**
   * @param {number[]} times
   * @param {Series[]} series
   */
  show(times, series) {
    this.#ages = times.map((seconds) => (times.at(-1) ?? 0) - seconds);
    this.#series = series;
    this.#draw();
  }

  /** @param {number | null} x */
  #point(x) {
    this.#pointer = x;
    this.#draw();
  }

  #draw() {
    const [width, floor] = [this.#plot.clientWidth, HEIGHT - MARGIN.bottom];
    const oldest = this.#ages[0] ?? 0;
    const span = SPANS_SECONDS.find((seconds) => seconds >= oldest) ?? oldest;
    const scale = this.#scale(this.#series.flatMap(({ values }) => values.filter((value) => value !== null)));
    /** @param {number} age */
    const x = (age) => width - (age / span) * (width - MARGIN.left);
    /** @param {number} value */
    const y = (value) => floor * (1 - scale.height(value));

    const shapes = scale.ticks.flatMap((value) => {
      const height = y(value);
      return [
        shape("line", { x1: MARGIN.left, x2: width, y1: height, y2: height }),
        shape("text", { x: MARGIN.left - 8, y: height + 4, "text-anchor": "end" }, this.#format(value)),
      ];
    });
    for (const [index, anchor] of ["end", "middle", "start"].entries()) {
      const age = (span * index) / 2;
      const label = age === 0 ? "now" : `${time(age)} ago`;
      shapes.push(shape("text", { x: x(age), y: HEIGHT - 3, "text-anchor": anchor }, label));
    }
    for (const { colour, values } of this.#series) {
      const { line, area } = paths(
        values.map((value, index) => (value === null ? null : [x(this.#ages[index] ?? 0), y(value)])),
        floor,
      );
      shapes.push(shape("path", { class: `area ${colour}`, d: area }));
      shapes.push(shape("path", { class: `trace ${colour}`, d: line }));
    }

    const pointer = this.#pointer;
    const pointed = pointer === null ? -1 : this.#ages.findIndex((age) => x(age) >= pointer);
    const age = this.#ages[pointed];
    if (age !== undefined) {
      shapes.push(shape("line", { class: "cursor", x1: x(age), x2: x(age), y1: 0, y2: floor }));
    }
    update(this.#plot, shapes);
    const entries = this.#series.map(({ name, colour, values }) => {
      const value = values.at(pointed) ?? null;
      const shown = element("b", "", value === null ? "–" : this.#format(value));
      return element("span", "muted", element("i", colour), name, shown);
    });
    update(this.#legend, age ? [...entries, element("span", "muted", `${time(age)} ago`)] : entries);
  }
}
