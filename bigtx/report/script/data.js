// Decodes the JSON from content.py, builds the cluster hierarchy, and provides queries on it.

const data = JSON.parse(document.getElementById("data").textContent);
const noun = data.numeric ? "row" : "transaction";
const MIN_STABILITY = 0.6;
const MIN_Z_SCORE = 3.3; // two-sided p = 0.001
const MIN_GROWTH_RATIO = 1.2; // late share / early share
const MIN_SIMILARITY = 0.3; // fraction of a cluster's summed item shares that a neighbor must overlap

function decodeRows(table = {}) {
  const columns = Object.entries(table).map(([name, column]) => {
    let end = 0;
    return [name, column.lengths?.map((length) => column.values.slice(end, (end += length))) ?? column];
  });
  return (columns[0]?.[1] ?? []).map((_, index) => Object.fromEntries(columns.map(([name, column]) => [name, column[index]])));
}

const items = decodeRows(data.items).map((item) => assignProperties(item, { label: item.name ?? item.item }));
const resolveItems = (row) => assignProperties(row, { items: row.items.map((index) => items[index]) });
const clusters = decodeRows(data.clusters).map((row) => assignProperties(resolveItems(row), { examples: [], values: [] }));
const groups = decodeRows(data.groups).map((row) => assignProperties(resolveItems(row), { key: `${row.level}.${row.group}`, children: [] }));
const clustersByNumber = new Map(clusters.map((cluster) => [cluster.cluster, cluster]));
const groupsByKey = new Map(groups.map((group) => [group.key, group]));
const depth = Math.max(0, ...groups.map((group) => group.level));
const hasUtility = clusters[0]?.utility !== undefined;
const root = { children: [] };

for (const row of decodeRows(data.examples)) clustersByNumber.get(row.cluster).examples.push(resolveItems(row));
for (const row of decodeRows(data.values)) clustersByNumber.get(row.cluster).values.push(row);
for (const row of decodeRows(data.lopsided)) clustersByNumber.get(row.cluster).lopsided = true;
for (const row of decodeRows(data.trends)) (clustersByNumber.get(row.cluster) ?? root).people = row.people;
for (const cluster of clusters) {
  cluster.groups = Array.from({ length: depth }, (_, index) => groupsByKey.get(`${index + 1}.${cluster[`level_${index + 1}`]}`)).filter(Boolean);
  [...cluster.groups, cluster].forEach((node, index) => {
    if (!node.parent) (node.parent = cluster.groups[index - 1] ?? root).children.push(node);
    node.count = (node.count ?? 0) + 1;
    if (node !== cluster && cluster.people) node.people = cluster.people.map((personCount, period) => personCount + (node.people?.[period] ?? 0));
  });
}
for (const node of [...clusters, ...groups]) node.growth = node.people ? computeGrowth(node.people) : null;

const getLabels = (node) => (node.items.length ? node.items.slice(0, 3).map((item) => item.label) : [node.withheld ? "Too few people to describe" : "Only rare items"]);
const formatName = (node) => getLabels(node).join(", ");
const computeShares = (node) => node.people.map((personCount, index) => (root.people[index] >= MIN_PERSONS ? personCount / root.people[index] : 0));

/** Return the ratio of the late-half share to the early-half share, or 1 if it is not significant. */
function computeGrowth(people) {
  const computeSum = (values) => values.reduce((total, addend) => total + addend, 0);
  const totalCount = computeSum(root.people);
  let [splitIndex, earlyTotal] = [1, root.people[0]];
  while (splitIndex < people.length - 1 && earlyTotal + root.people[splitIndex] / 2 < totalCount / 2) earlyTotal += root.people[splitIndex++];
  const [early, late, expected] = [computeSum(people.slice(0, splitIndex)), computeSum(people.slice(splitIndex)), 1 - earlyTotal / totalCount];
  const zScore = (late - (early + late) * expected) / Math.sqrt((early + late) * expected * (1 - expected));
  const growth = late / expected / (Math.max(early, 1) / (1 - expected));
  return Math.abs(zScore) > MIN_Z_SCORE && (growth > MIN_GROWTH_RATIO || growth < 1 / MIN_GROWTH_RATIO) ? growth : 1;
}

/** Return the nearest clusters, by histogram intersection of item shares unless `near` is precomputed. */
function findNeighbors(cluster) {
  if (cluster.near) return cluster.near.map((number) => clustersByNumber.get(number));
  const similarities = new Map();
  let total = 0;
  for (const item of cluster.items) {
    const shares = new Map(getClusterCounts(item).map(([other, count]) => [other, count / other.size]));
    const ownShare = shares.get(cluster) ?? 0;
    total += ownShare;
    for (const [other, share] of shares) similarities.set(other, (similarities.get(other) ?? 0) + Math.min(ownShare, share));
  }
  const candidates = [...similarities].filter(([other, score]) => other !== cluster && score > MIN_SIMILARITY * total);
  return candidates.sort((a, b) => b[1] - a[1]).slice(0, 3).map(([other]) => other);
}

function getClusterCounts(item) {
  return item.clusters.map((number, index) => [clustersByNumber.get(number), item.counts[index]]).filter(([cluster]) => cluster);
}

/** Normalize case, diacritics and whitespace. */
const normalizeText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/\s+/g, " ").trim();

/** Return a predicate: whether a normalized text contains every word of `query`. */
function createMatcher(query) {
  const words = normalizeText(query).split(" ");
  return (text) => words.every((word) => text.includes(word));
}

/** Return [matches, exact matches], in descending frequency. */
function searchItems(query) {
  const matches = createMatcher(query);
  const matchingItems = items.filter((item) => matches((item.text ??= normalizeText(`${item.name ?? ""} ${item.item}`))));
  return [matchingItems, matchingItems.filter((item) => [item.label, item.item].some((text) => normalizeText(text) === normalizeText(query)))];
}
