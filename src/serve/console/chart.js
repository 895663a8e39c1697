// Lines over time, with bands for their bounds.

import { element, shape } from "./elements.js";

/** @typedef {{label: string, time: number, value: number, lower: number, upper: number}} Point */

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [900, 230, 52, 12, 10, 24];
const COLOURS = ["#3b78dd", "#e0812b", "#2e9e6b", "#d1495b", "#8b66c9", "#1fa2b8", "#a6803b", "#d667b0", "#7f8a99", "#93a82e"];
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

/**
 * Round numbers from at most `low` to at least `high`.
 * @param {number} low
 * @param {number} high
 */
function ticks(low, high) {
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(Math.ceil(high / step) - first, 1) + 1 }, (_, at) => (first + at) * step);
}

/**
 * A line is not drawn across missing buckets.
 * @param {Point[]} points in order of time
 * @param {number} step
 */
function runs(points, step) {
  /** @type {Point[][]} */
  const found = [];
  points.forEach((point, at) => {
    if (at === 0 || point.time - points[at - 1].time > 1.5 * step) found.push([]);
    found[found.length - 1].push(point);
  });
  return found;
}

/**
 * @param {string} title
 * @param {[string, Point[]][]} series
 * @param {boolean} hasBands
 */
export function chart(title, series, hasBands) {
  const all = series.flatMap(([, points]) => points).sort((a, b) => a.time - b.time);
  const values = all.flatMap(({ value, lower, upper }) => [value, lower, upper]).filter(Number.isFinite);
  const levels = ticks(values.reduce((a, b) => Math.min(a, b), 0), values.reduce((a, b) => Math.max(a, b), 0));
  const [low, high, first, last] = [levels[0], levels[levels.length - 1], all[0].time, all[all.length - 1].time];
  /** @param {number} time */
  const x = (time) => LEFT + (WIDTH - LEFT - RIGHT) * (last > first ? (time - first) / (last - first) : 0.5);
  /** @param {number} value */
  const y = (value) => TOP + (HEIGHT - TOP - BOTTOM) * Math.min(1, Math.max(0, (high - value) / (high - low)));

  const moments = all.filter((point, at) => at === 0 || point.time > all[at - 1].time);
  const steps = moments.slice(1).map((point, at) => point.time - moments[at].time).sort((a, b) => a - b);
  const areDays = moments.every(({ label }) => !/T(?!00:00:00)/.test(label));
  const drawing = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  for (const level of levels) {
    drawing.append(shape("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y(level), y2: y(level) }));
    drawing.append(shape("text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, SHORT.format(level)));
  }
  let free = 0;
  for (const { time, label } of moments) {
    if (x(time) < free || x(time) > WIDTH - 100) continue;
    free = x(time) + 150;
    drawing.append(shape("line", { class: "grid", x1: x(time), x2: x(time), y1: TOP, y2: HEIGHT - BOTTOM + 4 }));
    drawing.append(shape("text", { x: x(time), y: HEIGHT - 6 }, label.slice(0, areDays ? 10 : 16).replace("T", " ")));
  }

  const keys = series.map(([name, points], at) => {
    const [group, key] = [shape("g", {}), element("span", "key", name || "(empty)")];
    for (const styled of [group, key]) styled.style.setProperty("--series", COLOURS[at]);
    /** @type {(run: Point[], side: "value" | "lower" | "upper") => string[]} */
    const path = (run, side) => run.map((point) => `${x(point.time)},${y(point[side])}`);
    for (const run of runs(points.sort((a, b) => a.time - b.time), steps[steps.length >> 1])) {
      const band = [...path(run, "upper"), ...path(run, "lower").reverse()].join(" ");
      if (hasBands) group.append(shape("polygon", { class: "band", points: band }));
      group.append(shape("polyline", { class: "series", points: path(run, "value").join(" ") }));
      for (const { label, time, value } of run.length === 1 || moments.length <= 60 ? run : []) {
        const tip = shape("title", {}, `${name} ${label}: ${value}`);
        group.append(shape("circle", { class: "point", cx: x(time), cy: y(value), r: 2.2 }, tip));
      }
    }
    drawing.append(group);
    return name || series.length > 1 ? key : "";
  });
  return element("figure", "", element("figcaption", "", element("strong", "", title), ...keys), drawing);
}
