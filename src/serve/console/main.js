// The console: what its forms do, and keeping it fresh.

import { showAnswer } from "./answer.js";
import { NeedsToken, query, status, useToken } from "./api.js";
import { byId, element } from "./elements.js";
import { showHealth, showStatus } from "./status.js";

const REFRESH_MS = 1000;

let running = new AbortController();

async function run() {
  running.abort();
  running = new AbortController();
  const [{ signal }, began] = [running, performance.now()];
  byId("stop").hidden = false;
  byId("timing").textContent = "Running…";
  sessionStorage.setItem("sql", byId("sql").value);
  let [shown, timing] = [/** @type {HTMLElement[]} */ ([]), ""];
  try {
    const answer = await query(byId("sql").value, byId("snap").checked, signal);
    timing = `${answer.rows.length} ${answer.rows.length === 1 ? "row" : "rows"} in ${Math.round(performance.now() - began)} ms`;
    shown = showAnswer(answer);
  } catch (error) {
    shown = [element("p", "error", signal.aborted ? "Stopped." : /** @type {Error} */ (error).message)];
  }
  if (signal !== running.signal) return;
  byId("stop").hidden = true;
  byId("timing").textContent = timing;
  byId("answer").replaceChildren(...shown);
}

/** Lists the tables, and asks a first question of the first summary. */
async function introduce() {
  const { rows } = await query("SELECT * FROM system.columns", false, AbortSignal.timeout(20_000));
  const tables = [...Map.groupBy(rows, ([table]) => `${table}`)].map(([table, columns]) => {
    const listed = columns.map(([, , name, type]) => element("p", "", `${name} `, element("span", "faint", `${type}`)));
    return element("details", "", element("summary", "", `${table} `, element("span", "faint", `${columns[0][1]}`)), ...listed);
  });
  byId("tables").replaceChildren(...tables);
  const name = `${(rows.find(([, kind]) => kind === "summary") ?? ["system.partitions"])[0]}`;
  const table = /^[a-z_][a-z0-9_.]*$/.test(name) ? name : `"${name.replaceAll('"', '""')}"`;
  byId("sql").value ||= sessionStorage.getItem("sql") ?? `SELECT * FROM ${table} LIMIT 100`;
}

async function refresh() {
  try {
    showStatus(await status());
    byId("login").hidden = true;
    byId("console").hidden = false;
    if (!byId("tables").hasChildNodes()) await introduce();
  } catch (error) {
    if (error instanceof NeedsToken) {
      byId("login").hidden = false;
      byId("console").hidden = true;
      byId("login-error").textContent = error.message;
    } else {
      showHealth(`The worker does not answer: ${/** @type {Error} */ (error).message}`, true);
    }
  }
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  void run();
});
byId("sql").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) void run();
});
byId("stop").addEventListener("click", () => running.abort());
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken(byId("token").value);
  void refresh();
});

for (;;) {
  if (!document.hidden && byId("login").hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
