// Showing an answer: its notices, a chart for each measure over time, and its rows.

import { Digits } from "./api.js";
import { chart } from "./chart.js";
import { element, table } from "./elements.js";

/** @typedef {import("./api.js").Answer} Answer */

const MAX_ROWS = 1000;
const MAX_CHARTS = 4;
const MAX_SERIES = 10;
const MAX_CHARTED_ROWS = 20_000;

/** @param {import("./api.js").Column} column */
const isNumber = ({ type }) => /^(INT|BIGINT|DOUBLE|DECIMAL.*)$/.test(type);

/**
 * @param {unknown} value
 * @returns {string}
 */
function text(value) {
  if (value === null) return "NULL";
  if (Array.isArray(value)) return `[${value.map(text).join(", ")}]`;
  if (typeof value !== "object" || value instanceof Digits) return `${value}`;
  const fields = Object.entries(value).map(([name, field]) => `${name}: ${text(field)}`);
  return `{${fields.join(", ")}}`;
}

/**
 * @param {Answer} answer
 * @param {string} name
 */
const boundsOf = (answer, name) => (Object.hasOwn(answer.bounds, name) ? answer.bounds[name] : undefined);

/** @param {Answer} answer */
function rowsTable(answer) {
  const heads = answer.columns.flatMap((column) => [
    { title: column.name, className: isNumber(column) ? "number" : "" },
    ...(boundsOf(answer, column.name) ? [{ title: "95% bounds", className: "faint" }] : []),
  ]);
  const rows = answer.rows.slice(0, MAX_ROWS).map((row, number) =>
    answer.columns.flatMap(({ name }, at) => {
      const [cell, bounds] = [element("span", row[at] === null ? "faint" : "", text(row[at])), boundsOf(answer, name)];
      return bounds ? [cell, bounds[number].map(text).join(" to ")] : [cell];
    }),
  );
  return table(heads, rows);
}

/** @param {Answer} answer */
function charts(answer) {
  const { columns, rows } = answer;
  const time = columns.findIndex(({ type }) => type === "TIMESTAMP" || type === "DATE");
  if (time < 0 || rows.length < 2 || rows.length > MAX_CHARTED_ROWS) return [];
  const labels = columns.flatMap(({ type }, at) => (type === "TEXT" || type === "BOOLEAN" ? [at] : []));
  const measures = columns.flatMap((column, at) => (isNumber(column) ? [at] : [])).slice(0, MAX_CHARTS);
  /** @param {unknown} value */
  const number = (value) => Number(text(value));
  return measures.flatMap((measure) => {
    const bounds = boundsOf(answer, columns[measure].name);
    const points = rows.map((row, at) => ({
      series: labels.map((label) => text(row[label])).join(", "),
      label: text(row[time]),
      time: Date.parse(text(row[time])),
      value: number(row[measure]),
      lower: number(bounds?.[at][0] ?? row[measure]),
      upper: number(bounds?.[at][1] ?? row[measure]),
    }));
    const drawable = points.filter((point) => Number.isFinite(point.time) && Number.isFinite(point.value));
    const series = [...Map.groupBy(drawable, (point) => point.series)];
    const rest = series.length > MAX_SERIES ? `, the first ${MAX_SERIES} of ${series.length} series` : "";
    const title = `${columns[measure].name}${bounds ? " with 95% bounds" : ""}${rest}`;
    return series.length ? [chart(title, series.slice(0, MAX_SERIES), Boolean(bounds))] : [];
  });
}

/** @param {Answer} answer */
export function showAnswer(answer) {
  const cut = answer.rows.length > MAX_ROWS ? [`The table shows the first ${MAX_ROWS} rows.`] : [];
  return [...[...answer.notices, ...cut].map((notice) => element("p", "notice", notice)), ...charts(answer), rowsTable(answer)];
}
