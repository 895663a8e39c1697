// Making elements. Text only ever goes in as text.

/**
 * @param {string} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function element(tag, className = "", ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 */
export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, `${value}`);
  made.append(...children);
  return made;
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLInputElement} */ (document.getElementById(id));
}

/**
 * @param {{title: string, className: string}[]} heads
 * @param {(Node | string)[][]} rows
 */
export function table(heads, rows) {
  const head = element("tr", "", ...heads.map(({ title, className }) => element("th", className, title)));
  const body = rows.map((row) => element("tr", "", ...row.map((cell, at) => element("td", heads[at].className, cell))));
  return element("div", "rows", element("table", "", element("thead", "", head), element("tbody", "", ...body)));
}
