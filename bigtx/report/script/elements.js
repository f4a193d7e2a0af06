// DOM and number formatting helpers. User text enters the DOM only as text nodes and attribute values.

/** Create an element from "tag.class". Null, undefined and false children are skipped. */
function createElement(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  element.append(...children.flat(3).filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

const assignProperties = Object.assign;

function setStyles(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

function formatFixed(value, decimals) {
  const options = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  const text = Math.abs(value).toLocaleString("en", options);
  return value < 0 && /[1-9]/.test(text) ? `−${text}` : text;
}

const formatInteger = (value) => formatFixed(value, 0);
const formatMoney = (value) => formatFixed(value, Math.abs(value) >= 1000 || Number.isInteger(value) ? 0 : 2);
const formatPercent = (share) => (share === null ? "" : share > 0 && share < 0.0005 ? "<0.1%" : `${formatFixed(100 * share, 1)}%`);
const formatRatio = (lift) => `${formatFixed(lift, lift < 100 ? 1 : 0)}×`;
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const renderNote = (...text) => createElement("p.note", ...text);
const renderBadge = (kind, text) => createElement(`span.badge.${kind}`, text);
const renderMeter = (share) => createElement("span.meter", setStyles(createElement("span"), { width: `${100 * Math.max(0, Math.min(1, share))}%` }));

function formatDate(day) {
  return new Date(day).toLocaleDateString("en-GB", { day: "numeric", month: "short", year: "numeric", timeZone: "UTC" });
}

/** Render one column per share. `getTitle(index)` returns its tooltip. */
function renderColumnChart(name, shares, getTitle = () => "") {
  const maxShare = Math.max(...shares) || 1;
  const column = (share, index) => assignProperties(createElement("span", setStyles(createElement("span"), { height: `${(100 * share) / maxShare}%` })), { title: getTitle(index) });
  return createElement(`span.columns.${name}`, shares.map(column));
}

/** Download `rows` as CSV. Formula-like text is prefixed with an apostrophe to prevent CSV injection. */
function downloadCsv(name, rows) {
  const quoteText = (text) => `"${text.replace(/^(?=\s*'*[=+\-@＝＋－＠]|[\t\r])/, "'").replaceAll('"', '""')}"`;
  const formatCell = (value) => (typeof value === "string" ? quoteText(value) : (value ?? ""));
  const text = rows.map((row) => `${row.map(formatCell).join(",")}\r\n`).join("");
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  assignProperties(createElement("a"), { href, download: `${name}.csv` }).click();
}
