// The table of clusters with its search, the highlights, and what has changed.

const MAX_LISTED_MATCHES = 6; // per query

const getGroupClusters = (group) => clusters.filter((cluster) => group === root || cluster.groups.includes(group));
const renderSparkline = (node) => node.people && renderColumnChart("small", computeShares(node));

function renderChangeBadge(change) {
  return renderBadge({ new: "info", grown: "up", shrunk: "down", gone: "down" }[change.kind] ?? "warn", change.kind);
}

function renderChange(change) {
  const [cluster, other] = [clustersByNumber.get(change.cluster), clustersByNumber.get(change.other)];
  if (change.relation) return [`${change.relation} `, other ? createLink("a", { cluster: other.cluster }, `#${other.cluster} `, createElement("bdi", getLabels(other)[0])) : `#${change.other}`];
  if (change.kind === "shifted") return ["other items name it now", change.previous_name && ["; it was ", createElement("bdi", change.previous_name)]];
  if (change.kind === "new") return "";
  return change.previous_size ? `${cluster ? "from" : "it had"} ${formatCount(change.previous_size, noun)}` : "";
}

/** Return [hits, messages]. `hits` maps a cluster to its most frequent matching item and that item's count. */
function searchClusters(query) {
  const [matchingItems, exact] = /^#\d+$/.test(query) ? [[], []] : searchItems(query);
  const targetItems = new Set(exact.length ? exact : matchingItems);
  const hits = new Map();
  for (const item of targetItems) {
    for (const [cluster, count] of getClusterCounts(item)) if (count > (hits.get(cluster)?.count ?? 0)) hits.set(cluster, { item, count });
  }
  for (const cluster of clusters.filter((cluster) => !hits.has(cluster))) {
    const item = cluster.items.find((item) => targetItems.has(item));
    if (item) hits.set(cluster, { item, count: null });
  }
  const number = /^#?\d+$/.test(query) ? Number(query.replace("#", "")) : null;
  const numberMatch = clustersByNumber.get(number);
  if (numberMatch) hits.set(numberMatch, { count: null, ...hits.get(numberMatch), first: true });
  const listedItems = [...new Set([...exact, ...matchingItems])].filter((item) => item.transactions);
  const messages = [number !== null && !numberMatch && !matchingItems.length && renderNote(describeMissingCluster(number)), listedItems.length > 0 && renderMatches(listedItems, targetItems)];
  const [singleItem] = targetItems;
  if (targetItems.size === 1 && singleItem.clusters.length) {
    const coveredCount = getClusterCounts(singleItem).reduce((total, [, count]) => total + count, 0);
    messages.push(renderNote(`${formatInteger(coveredCount)} of its ${formatCount(singleItem.transactions, noun)} are in the clusters below.`, coveredCount < singleItem.transactions && " The rest are spread thinly, or have no cluster."));
  }
  if (!matchingItems.length && number === null) messages.push(renderNote(data.numeric ? "No cluster stands out in such a column." : describeMissingItem()));
  return [hits, messages];
}

function describeMissingItem() {
  return `No item on this page has all of these words. The page has ${formatCount(items.length, "item")}: the most frequent and the most telling, ` +
    `but none that fewer than ${MIN_PERSONS} people hold. The result's table of items has all that the model knows.`;
}

function renderMatches(listedItems, targetItems) {
  const renderRow = (item) => createElement(targetItems.has(item) ? "li.sought" : "li", renderItemLink(item), renderItemCode(item), " ", createElement("span.note", `in ${formatCount(item.transactions, noun)}`));
  const rest = listedItems.length > MAX_LISTED_MATCHES && createElement("li.note", `and ${formatCount(listedItems.length - MAX_LISTED_MATCHES, "more item")}`);
  return createElement("ul.matches", listedItems.slice(0, MAX_LISTED_MATCHES).map(renderRow), rest);
}

function buildClusterColumns(hits) {
  const hasMultipleItems = new Set([...(hits?.values() ?? [])].map((hit) => hit.item)).size > 1;
  const renderMatchedItem = (cluster) => hasMultipleItems && hits.get(cluster).item && createElement("span.note.below", "with ", createElement("bdi", hits.get(cluster).item.label));
  const largest = clusters[0].size;
  const renderStability = (value) => (value === null ? "" : createElement(value >= MIN_STABILITY ? "span.dot.on" : "span.dot", `${formatInteger(100 * value)}%`));
  return [
    { title: "#", kind: "number", value: (cluster) => cluster.cluster, cell: (cluster) => cluster.cluster },
    { title: data.numeric ? "What stands out" : "Most telling items", kind: "text", value: formatName, cell: (cluster) => [renderClusterLink(cluster), renderMatchedItem(cluster)] },
    [...(hits?.values() ?? [])].some((hit) => hit.count) &&
      createNumericColumn("Hold it", (cluster) => (hits.get(cluster).first ? Infinity : hits.get(cluster).count), (_, cluster) => createElement("b", hits.get(cluster).count ? formatInteger(hits.get(cluster).count) : ""), "The transactions that hold the item"),
    { ...createNumericColumn("Size", (cluster) => cluster.size, (size) => [renderMeter(size / largest), createElement("span.amount", formatInteger(size))], `Its number of ${noun}s`), kind: "figure.broad" },
    hasUtility ? createNumericColumn("Value", (cluster) => cluster.utility, formatMoney, "Net of returns") : createNumericColumn("Share", (cluster) => cluster.size / data.transactions, formatPercent, `Of all ${noun}s`),
    hasUtility && createNumericColumn("Of all value", (cluster) => cluster.utility_share, formatPercent),
    root.people && { ...createNumericColumn("Trend", (cluster) => cluster.growth, (growth, cluster) => [renderSparkline(cluster), createElement("span.amount", renderGrowthBadge(growth))], TREND_HELP), kind: "figure.broad" },
    clusters.some((cluster) => (cluster.stability ?? null) !== null) && createNumericColumn("Stability", (cluster) => cluster.stability, renderStability, "The overlap with the closest cluster of a second fit"),
  ].filter(Boolean);
}

function buildClusterRecord(cluster) {
  const record = { cluster: cluster.cluster, name: formatName(cluster), size: cluster.size };
  if (hasUtility) assignProperties(record, { value: cluster.utility, value_share: cluster.utility_share });
  if (root.people) record.trend = cluster.growth && Number(cluster.growth.toFixed(2));
  if ("stability" in cluster) record.stability = cluster.stability;
  for (let level = 1; level <= depth; level++) {
    const group = cluster.groups.find((group) => group.level === level);
    assignProperties(record, { [`level_${level}`]: cluster[`level_${level}`], [`level_${level}_name`]: group && formatName(group) });
  }
  return assignProperties(record, { items: cluster.items.map((item) => item.label).join(" | ") });
}

function showClusters() {
  const updateTable = makeTable(document.getElementById("clusters"), "clusters", buildClusterRecord);
  const remark = clusters.length < data.clusterCount ? `This page has the ${formatInteger(clusters.length)} largest of ${formatInteger(data.clusterCount)} clusters, and clusters.parquet has them all.` : "";
  bindInput(document.getElementById("search"), "q");
  watchParameters(["q", "group"], () => {
    const [query, group] = [getParameter("q").trim(), getSelectedGroup()];
    const scope = group !== root && renderNote("Only the clusters in ", createElement("bdi", formatName(group)), ". ", createLink("a", { group: "" }, "Show all"));
    const [hits, messages] = query ? searchClusters(query) : [null, [scope]];
    const rows = hits ? [...hits.keys()] : getGroupClusters(group);
    const columns = buildClusterColumns(hits);
    const order = columns.some((column) => column.title === "Hold it") ? "-Hold it" : data.rankBy === "size" ? "-Size" : "-Value";
    document.getElementById("found").replaceChildren(...messages.filter(Boolean));
    updateTable({ columns, rows, order, remark });
  });
}

/** Highlight clusters of the selected group. Values dominated by one transaction are skipped; trends rank by size change. */
function drawHighlights() {
  const members = getGroupClusters(getSelectedGroup());
  const findMaximum = (score) => members.reduce((maximum, cluster) => (score(cluster) > (maximum ? score(maximum) : 0) ? cluster : maximum), null);
  const computeSizeChange = (cluster) => (cluster.growth === null ? 0 : (cluster.size * (cluster.growth - 1)) / (cluster.growth + 1));
  const cards = [
    ["Largest", members[0], (cluster) => formatCount(cluster.size, noun)],
    ["Most valuable", hasUtility && findMaximum((cluster) => (cluster.lopsided ? 0 : cluster.utility)), (cluster) => `${formatMoney(cluster.utility)} in value`],
    ["Growing most", findMaximum(computeSizeChange), (cluster) => [renderGrowthBadge(cluster.growth), renderSparkline(cluster)]],
    ["Shrinking most", findMaximum((cluster) => -computeSizeChange(cluster)), (cluster) => [renderGrowthBadge(cluster.growth), renderSparkline(cluster)]],
  ].filter(([, cluster]) => cluster);
  const renderCard = ([title, cluster, figure]) => createLink("a.card", { cluster: cluster.cluster }, createElement("span.kind", title), createElement("span.name", renderName(cluster)), createElement("span.facts", figure(cluster)));
  assignProperties(document.getElementById("highlights"), { hidden: cards.length < 2 || members.length < 4 }).replaceChildren(...cards.map(renderCard));
}

function showChanges() {
  const getCurrentCluster = (change) => (change.kind === "gone" ? null : clustersByNumber.get(change.cluster));
  const name = (change) => (getCurrentCluster(change) ? formatName(getCurrentCluster(change)) : change.previous_name);
  const record = (change) => ({ cluster: change.cluster, name: name(change), change: change.kind, how: change.relation, other: change.other, size_before: change.previous_size, size: getCurrentCluster(change)?.size });
  const columns = [
    { title: "#", kind: "number", value: (cluster) => cluster.cluster, cell: (cluster) => cluster.cluster },
    { title: "Cluster", kind: "text", value: name, cell: (change) => (getCurrentCluster(change) ? renderClusterLink(getCurrentCluster(change)) : createElement("bdi.gone", name(change))) },
    { title: "Change", kind: "text.second", value: (change) => change.kind, cell: (change) => [renderChangeBadge(change), " ", renderChange(change)] },
    createNumericColumn("Size", (change) => getCurrentCluster(change)?.size ?? null, (size) => (size === null ? "" : formatInteger(size))),
  ];
  const isNewOrGone = (change) => ["new", "gone"].includes(change.kind);
  const size = (change) => Math.abs((getCurrentCluster(change)?.size ?? 0) - (change.previous_size ?? 0));
  makeTable(document.getElementById("changes"), "changes", record)({ columns, rows: [...data.changes].sort((a, b) => isNewOrGone(b) - isNewOrGone(a) || size(b) - size(a)), order: "" });
}

if (clusters.length) {
  showClusters();
  watchParameters(["group"], drawHighlights);
}
if (data.changes.length) showChanges();
