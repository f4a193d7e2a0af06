// Sortable, paginated table with CSV export.

const INITIAL_ROW_COUNT = 15;
const PAGE_ROW_COUNT = 100;

/**
 * Add a table to a section, and return a function that gives it columns and rows.
 * A column has a `title`, a `cell` for a row, a `value` to sort by, and a `kind`. `toRecord` converts a row for CSV export.
 */
function makeTable(section, name, toRecord) {
  const [head, body, count] = [createElement("tr"), createElement("tbody"), assignProperties(createElement("span.note"), { ariaLive: "polite" })];
  const [moreButton, saveButton] = [createElement("button.plain.more", "Show more"), createElement("button.plain.save", "Download CSV")];
  const table = createElement("table.rows", createElement("thead", head), body);
  section.append(table, createElement("div.bar.foot", count, createElement("div.controls", moreButton, saveButton)));
  const key = `${name}-order`;
  let view, rows;

  const getSortOrder = () => (view.columns.some((column) => column.title === getParameter(key).slice(1)) ? getParameter(key) : view.order);

  function addRows(number) {
    const renderCell = (column, row) => {
      const element = createElement(`td.${column.kind}`, column.cell(row));
      element.dataset.title = column.title;
      return element;
    };
    const addedRows = rows.slice(body.rows.length, body.rows.length + number).map((row) => createElement("tr", view.columns.map((column) => renderCell(column, row))));
    body.append(...addedRows);
    count.textContent = `${rows.length ? `${formatInteger(body.rows.length)} of ${formatInteger(rows.length)}.` : ""} ${view.remark ?? ""}`;
    [table.hidden, saveButton.hidden, moreButton.hidden] = [!rows.length, !rows.length, body.rows.length >= rows.length];
    return addedRows;
  }

  function sortRows() {
    const [sign, column] = [getSortOrder()[0] === "-" ? -1 : 1, view.columns.find((column) => column.title === getSortOrder().slice(1))];
    const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b) : (a ?? -1e300) - (b ?? -1e300));
    rows = column ? [...view.rows].sort((a, b) => sign * compare(column.value(a), column.value(b))) : view.rows;
    view.columns.forEach((candidate, index) => (head.cells[index].ariaSort = candidate === column ? (sign > 0 ? "ascending" : "descending") : null));
    body.replaceChildren();
    addRows(INITIAL_ROW_COUNT);
  }

  function renderHeader(column) {
    const first = column.kind.startsWith("figure") ? "-" : "_";
    const other = first === "-" ? "_" : "-";
    const onclick = () => navigate({ [key]: (getSortOrder() === first + column.title ? other : first) + column.title }, true);
    return assignProperties(createElement(`th.${column.kind}`, assignProperties(createElement("button", column.title), { onclick, title: column.help ?? "" })), { scope: "col" });
  }

  moreButton.onclick = () => {
    const [first] = addRows(PAGE_ROW_COUNT);
    (first.querySelector("a") ?? assignProperties(first, { tabIndex: -1 })).focus({ preventScroll: true });
  };
  saveButton.onclick = () => downloadCsv(name, [Object.keys(toRecord(rows[0])), ...rows.map((row) => Object.values(toRecord(row)))]);
  body.onclick = (event) => !event.target.closest("a") && !String(getSelection()) && event.target.closest("tr")?.querySelector("a")?.click();
  watchParameters([key], () => view && sortRows());
  return (newView) => {
    view = newView;
    head.replaceChildren(...view.columns.map(renderHeader));
    sortRows();
  };
}

const createNumericColumn = (title, value, formatValue, help) => ({ title, value, help, kind: "figure", cell: (row) => formatValue(value(row), row) });
