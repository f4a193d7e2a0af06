// The panel that opens on a cluster or on an item.

const panel = document.getElementById("panel");
const LIFT_HELP = "Lift is how many times as common it is there as in all of the data.";
const TREND_HELP = "A trend compares the share in the later half of all activity with that in the earlier half. Someone who is active on many days counts no more than anyone else.";

/** Render the labels of `node`, with the first emphasized. */
function renderName(node) {
  const [first, ...others] = getLabels(node);
  return [createElement("bdi.first", first), others.map((label) => [", ", createElement("bdi", label)])];
}

const renderClusterLink = (cluster) => createLink("a.name", { cluster: cluster.cluster, item: "" }, renderName(cluster));
const renderNumberedLink = (cluster) => createElement("span.numbered", createElement("span.number", `#${cluster.cluster}`), " ", renderClusterLink(cluster));
const renderItemLink = (item) => (item.clusters.length ? createLink("a", { item: item.item }, createElement("bdi", item.label)) : createElement("bdi", item.label));
const renderItemCode = (item) => item.label !== item.item && [" ", createElement("bdi.code", item.item)];

function renderGrowthBadge(growth) {
  if (growth === null) return null;
  if (growth === 1) return createElement("span.steady", "steady");
  return growth >= 2 ? renderBadge("up", `▲ ${formatFixed(growth, growth < 10 ? 1 : 0)}×`) : renderBadge(growth > 1 ? "up" : "down", `${growth > 1 ? "▲" : "▼"} ${formatInteger(100 * Math.abs(growth - 1))}%`);
}

const renderFigure = (value, caption) => createElement("div", createElement("strong", value), createElement("span", caption));
const renderSection = (title, ...children) => createElement("section", createElement("h3", title), children);

function renderSmallTable(titles, rows) {
  const renderRow = (tag, cells) => createElement("tr", cells.map((cell, index) => createElement(index ? `${tag}.figure` : tag, cell)));
  return createElement("table.small", createElement("thead", renderRow("th", titles)), createElement("tbody", rows.map((cells) => renderRow("td", cells))));
}

function renderTrend(cluster) {
  const shares = computeShares(cluster);
  const step = (new Date(data.days[1]) - new Date(data.days[0])) / 864e5;
  const period = { 1: "day", 7: "week" }[step] ?? `${step / 7} weeks`;
  const peak = shares.indexOf(Math.max(...shares));
  return renderSection(
    "Trend",
    renderNote(`Its share of each ${period}, which was highest from ${formatDate(data.days[peak])}, at ${formatPercent(shares[peak])}.`),
    renderColumnChart("large", shares, (index) => `${formatDate(data.days[index])}: ${formatPercent(shares[index])}`),
    createElement("div.bar.note", createElement("span", formatDate(data.days[0])), createElement("span", formatDate(data.days.at(-1)))),
    renderNote(TREND_HELP),
  );
}

function renderProfile(cluster, column) {
  const rows = cluster.values.filter((row) => row.column === column);
  if (!rows.length) return renderSection(createElement("bdi", column), renderNote("Its values could point at single people, so they are only in profiles.parquet."));
  const renderRow = (row) => [createElement("bdi", row.value), formatInteger(row.transactions), [renderMeter(row.share), formatPercent(row.share)], formatRatio(row.lift)];
  return renderSection(createElement("bdi", column), renderSmallTable(["", "Transactions", "Share", "Lift"], rows.map(renderRow)));
}

function renderItems(cluster) {
  if (!cluster.items.length) return renderSection("Most telling items", renderNote(`Fewer than ${MIN_PERSONS} people share any of its items, so this page names none.`));
  if (!cluster.shares) return renderSection("What stands out", createElement("ul.list", cluster.items.map((item) => createElement("li", renderItemLink(item)))));
  const renderRow = (item, index) => [[renderItemLink(item), renderItemCode(item)], [renderMeter(cluster.shares[index]), formatPercent(cluster.shares[index])], formatRatio(cluster.lifts[index])];
  const helpText = data.itemNote || `Share is the part of the cluster's transactions that hold the item. ${LIFT_HELP}`;
  return renderSection("Most telling items", renderNote(helpText), renderSmallTable(["", "Share", "Lift"], cluster.items.map(renderRow)));
}

function renderExamples(cluster) {
  const renderRow = (example) => createElement("li", example.items.map((item) => createElement("bdi.chip", item.label)));
  const explanation = renderNote(`Parts of some of its transactions. At least ${MIN_PERSONS} people have all the items of each.`);
  return cluster.examples.length > 0 && renderSection("Examples", explanation, createElement("ul.list.examples", cluster.examples.map(renderRow)));
}

function renderCluster(cluster) {
  const [neighbours, change] = [findNeighbors(cluster), data.changes.find((change) => change.cluster === cluster.cluster)];
  const stability = cluster.stability ?? null;
  const group = (group) => createElement("li", createLink("a", { group: group.key, cluster: "", q: "" }, createElement("bdi", formatName(group))));
  return [
    [`Cluster ${cluster.cluster}`, renderName(cluster)],
    createElement("div.figures",
      renderFigure(formatInteger(cluster.size), `${noun}${cluster.size === 1 ? "" : "s"}, ${formatPercent(cluster.size / data.transactions)}`),
      hasUtility && renderFigure(formatMoney(cluster.utility), cluster.utility_share === null ? "in value" : `in value, ${formatPercent(cluster.utility_share)}`),
      cluster.people && renderFigure(renderGrowthBadge(cluster.growth), "trend"),
      stability !== null && renderFigure(`${formatInteger(100 * stability)}%`, stability >= MIN_STABILITY ? "stability: stable" : "stability: soft")),
    change && createElement("p.remark", "Since the previous result: ", renderChangeBadge(change), " ", renderChange(change)),
    cluster.lopsided && cluster.size > 2 && createElement("p.remark", "A single transaction accounts for most of this value."),
    stability !== null && renderNote(`Stability is the overlap with the closest cluster of a second fit. From ${100 * MIN_STABILITY}% on, it counts as stable.`),
    renderItems(cluster),
    cluster.people && renderTrend(cluster),
    data.profiled.map((column) => renderProfile(cluster, column)),
    renderExamples(cluster),
    cluster.groups.length > 0 && renderSection("Part of", createElement("ul.list", [...cluster.groups].reverse().map(group))),
    renderSection("Similar clusters", neighbours.length ? createElement("ul.list", neighbours.map((neighbor) => createElement("li", renderNumberedLink(neighbor)))) : renderNote("None. No other cluster holds these items nearly as often.")),
  ];
}

function renderItem(item) {
  const clusterCounts = getClusterCounts(item);
  const coveredCount = clusterCounts.reduce((total, [, count]) => total + count, 0);
  const overall = item.transactions / data.transactions;
  const renderRow = ([cluster, count]) => [renderNumberedLink(cluster), formatInteger(count), formatPercent(count / cluster.size), formatRatio(count / cluster.size / overall)];
  return [
    ["Item", [createElement("bdi.first", item.label), renderItemCode(item)]],
    createElement("div.figures", renderFigure(formatInteger(item.transactions), `transactions, ${formatPercent(overall)}`), renderFigure(formatInteger(coveredCount), `of them in ${formatCount(clusterCounts.length, "cluster")} below`)),
    renderSection("Where it is", renderNote(`Share is the part of a cluster's transactions that hold the item. ${LIFT_HELP}`), renderSmallTable(["", "Transactions", "Share", "Lift"], clusterCounts.map(renderRow))),
  ];
}

function describeMissingCluster(number) {
  const change = data.changes.find((change) => change.cluster === number && change.kind === "gone");
  if (change) return `Cluster ${number} has gone since the previous result.`;
  if (clusters.length === data.clusterCount) return `There is no cluster ${number}.`;
  return `Cluster ${number} is not among the ${formatInteger(clusters.length)} largest, which are all that this page has room for. clusters.parquet has all ${formatInteger(data.clusterCount)}.`;
}

watchParameters(["cluster", "item"], () => {
  const item = getParameter("item") && items.find((item) => item.item === getParameter("item"));
  if (!item && !/^\d+$/.test(getParameter("cluster"))) return panel.close();
  const [number, cluster] = [Number(getParameter("cluster")), clustersByNumber.get(Number(getParameter("cluster")))];
  const [[kind, title], ...parts] = item ? renderItem(item) : cluster ? renderCluster(cluster) : [["Cluster", "Not found"], renderNote(describeMissingCluster(number))];
  const close = assignProperties(createElement("button.plain", "Close"), { onclick: closePanel });
  panel.replaceChildren(createElement("div", createElement("header", createElement("div.bar", createElement("span.kind", kind), close), assignProperties(createElement("h2", title), { id: "panel-title" })), parts));
  if (!panel.open) panel.showModal();
  close.focus();
  panel.scrollTop = 0;
});

function closePanel() {
  navigate({ cluster: "", item: "" });
}

panel.oncancel = closePanel;
panel.onclick = (event) => event.target === panel && closePanel();
