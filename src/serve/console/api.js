// The worker's HTTP API.

/** @typedef {{name: string, type: string}} Column */
/** @typedef {{columns: Column[], rows: unknown[][], bounds: Record<string, unknown[][]>, notices: string[]}} Answer */
/** @typedef {{topic: string, partition: number, lag_records: number, lag_seconds: number | null, stalled: string | null}} Partition */
/** @typedef {{topic: string, partition: number, offset: number, field: string | null, reason: string, excerpt: string}} Reject */
/** @typedef {{done_records: number, total_records: number, remaining_seconds: number | null}} Replay */
/**
 * @typedef {{pipeline: string, partitions: Partition[], gaps: string[], faults: string[], log_error: string | null,
 *   replay: Replay | null, has_interrupted_replay: boolean, rejects: Reject[]}} Status
 */

export class NeedsToken extends Error {}

/** A number with its digits as they were sent, since a double would round a long one. */
export class Digits {
  /** @param {string} text */
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }
}

/** @param {string} token */
export function useToken(token) {
  sessionStorage.setItem("token", token.trim());
}

/**
 * @param {string} path
 * @param {unknown} body
 * @param {AbortSignal} signal
 */
async function post(path, body, signal) {
  const token = sessionStorage.getItem("token") ?? "";
  const headers = { "content-type": "application/json", authorization: `Bearer ${token}` };
  const reply = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const text = await reply.text();
  if (reply.status === 401) throw new NeedsToken(token ? "That is not the token." : "");
  if (reply.ok) return text;
  throw new Error(reply.headers.get("content-type") === "application/json" ? JSON.parse(text).error : text);
}

/**
 * @param {string} sql
 * @param {boolean} snap
 * @param {AbortSignal} signal
 * @returns {Promise<Answer>}
 */
export async function query(sql, snap, signal) {
  /** @type {(key: string, value: unknown, context?: {source: string}) => unknown} */
  const keepDigits = (_, value, context) => (typeof value === "number" ? new Digits(context?.source ?? `${value}`) : value);
  return JSON.parse(await post("v1/query", { sql, snap }, signal), keepDigits);
}

/** @returns {Promise<Status>} */
export async function status() {
  return JSON.parse(await post("v1/status", null, AbortSignal.timeout(20_000)));
}
