// Showing how the worker stands: lag, replay and rejects.

import { byId, element, table } from "./elements.js";

/** @param {number} count */
const whole = (count) => Math.round(count).toLocaleString("en");

/** @param {import("./api.js").Status} status */
export function showStatus(status) {
  const { partitions, replay, rejects } = status;
  const troubles = [status.log_error, ...status.faults, ...status.gaps, ...partitions.map(({ stalled }) => stalled)];
  const faults = [...new Set(troubles)].filter((trouble) => trouble !== null);
  const lag = partitions.reduce((sum, partition) => sum + partition.lag_records, 0);
  byId("pipeline").textContent = status.pipeline;
  showHealth(faults.length ? "Needs attention" : lag ? `${whole(lag)} records behind` : "Up to date", faults.length > 0);

  const topics = [...Map.groupBy(partitions, ({ topic }) => topic)].map(([topic, own]) => [
    topic,
    whole(own.reduce((sum, partition) => sum + partition.lag_records, 0)),
    own.some(({ lag_seconds }) => lag_seconds === null) ? "unknown" : Math.max(...own.map(({ lag_seconds }) => lag_seconds ?? 0)).toFixed(1),
  ]);
  const heads = ["topic", "records", "seconds"].map((title, at) => ({ title, className: at ? "number" : "" }));
  byId("lag").replaceChildren(table(heads, topics), ...faults.map((fault) => element("p", "error", fault)));

  if (replay) {
    const bar = Object.assign(element("progress"), { max: replay.total_records || 1, value: replay.done_records });
    const left = replay.remaining_seconds === null ? "" : `, about ${whole(replay.remaining_seconds)} s left`;
    byId("replay").replaceChildren(bar, `${whole(replay.done_records)} of ${whole(replay.total_records)} records${left}`);
  } else {
    const idle = status.has_interrupted_replay ? "One was interrupted; the same command resumes it." : "None is running.";
    byId("replay").replaceChildren(element("p", "faint", idle));
  }

  const listed = rejects.map(({ topic, partition, offset, field, reason, excerpt }) =>
    element(
      "div",
      "reject",
      element("p", "", field === null ? reason : `${field}: ${reason}`),
      element("p", "faint", `${topic}, partition ${partition}, offset ${offset}`),
      element("code", "", excerpt),
    ),
  );
  const shown = element("div", "", ...(listed.length ? listed : [element("p", "faint", "None.")]));
  // Someone may be selecting its text.
  if (!shown.isEqualNode(byId("rejects").firstChild)) byId("rejects").replaceChildren(shown);
}

/**
 * @param {string} text
 * @param {boolean} isBad
 */
export function showHealth(text, isBad) {
  Object.assign(byId("health"), { textContent: text, className: isBad ? "error" : "faint" });
}
