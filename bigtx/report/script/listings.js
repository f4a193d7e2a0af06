// Itemsets and rules.

const FORMATTERS = { count: formatInteger, value: formatMoney, share: formatPercent, times: formatRatio };

function renderListingRow(row) {
  const omittedCount = row.length - row.items.length - (row.then ? 1 : 0);
  return [
    row.items.map((label) => createElement("bdi.chip", label)),
    omittedCount > 0 && createElement("span.note", `and ${formatInteger(omittedCount)} more `),
    row.then && createElement("bdi.chip.then", row.then),
  ];
}

function showListing(listing, section, name) {
  const titles = Object.keys(listing.columns);
  const joinItems = (row) => row.items.join(" | ");
  const toRecord = (row) => ({ [row.then ? "if" : "named items"]: joinItems(row), ...(row.then && { then: row.then.slice(2) }), ...Object.fromEntries(titles.map((title, index) => [title, row.figures[index]])) });
  const columns = [
    { title: listing.rows[0]?.then ? "Rule" : "What it holds", kind: "text", value: joinItems, cell: renderListingRow },
    ...titles.map((title, index) => createNumericColumn(title[0].toUpperCase() + title.slice(1), (row) => row.figures[index], FORMATTERS[listing.columns[title]])),
  ];
  const lengths = [...new Set(listing.rows.map((row) => row.length))].sort((a, b) => a - b);
  const menu = assignProperties(section.querySelector("select"), { hidden: lengths.length < 2 || "items" in listing.columns });
  menu.append(new Option("Any length", ""), ...lengths.map((length) => new Option(formatCount(length, "item"), length)));
  const [updateTable, keys] = [makeTable(section, name, toRecord), [`${name}-q`, `${name}-length`]];
  const listedCount = listing.rows.length + listing.withheld;
  const partial = [
    listedCount < listing.total && `This page covers the best ${formatInteger(listedCount)} of ${formatInteger(listing.total)}.`,
    listing.withheld > 0 && `It leaves out ${formatInteger(listing.withheld)} that fewer than ${MIN_PERSONS} people share.`,
    listing.rows.length < listing.total && "The result's table has them all.",
  ].filter(Boolean).join(" ");
  bindInput(section.querySelector("input"), keys[0]);
  bindInput(menu, keys[1]);
  watchParameters(keys, () => {
    const [matches, length] = [createMatcher(getParameter(keys[0])), Number(getParameter(keys[1]))];
    const rows = listing.rows.filter((row) => (!length || row.length === length) && matches((row.text ??= normalizeText([...row.items, row.then, ...row.codes].join(" ")))));
    updateTable({ columns, rows, order: "", remark: `${rows.length || !listing.rows.length ? "" : "Nothing matches. "}${partial}` });
  });
}

data.listings.forEach((listing, index) => showListing(listing, document.getElementById(`listing-${index + 1}`), listing.table || `list-${index + 1}`));
