// Treemap of the cluster hierarchy, with drill-down.

const MAX_TILES = depth ? 48 : 30; // smaller tiles cannot fit a label
const [MAP_WIDTH, TILE_HEADER_HEIGHT] = [1100, 66]; // approximate, in pixels
const HUES = [221, 162, 32, 275, 348, 192, 95, 12, 248, 318];

/** Squarified treemap layout of `areas`, in descending order. A box is [left, top, width, height]. */
function squarify(areas, [left, top, width, height]) {
  const boxes = [];
  let remainingArea = areas.reduce((total, addend) => total + addend, 0);
  while (boxes.length < areas.length) {
    const [first, side, scale] = [boxes.length, Math.min(width, height), (width * height) / remainingArea];
    const computeWorstAspectRatio = (sum, last) => Math.max((side ** 2 * areas[first]) / (sum ** 2 * scale), (sum ** 2 * scale) / (side ** 2 * areas[last]));
    let [end, sum] = [first + 1, areas[first]];
    while (end < areas.length && computeWorstAspectRatio(sum + areas[end], end) <= computeWorstAspectRatio(sum, end - 1)) sum += areas[end++];
    const [thickness, isVertical] = [(sum * scale) / side, width >= height];
    let offset = 0;
    for (const length of areas.slice(first, end).map((area) => (side * area) / sum)) {
      boxes.push(isVertical ? [left, top + offset, thickness, length] : [left + offset, top, length, thickness]);
      offset += length;
    }
    [left, top, width, height] = isVertical ? [left + thickness, top, width - thickness, height] : [left, top + thickness, width, height - thickness];
    remainingArea -= sum;
  }
  return boxes;
}

const getPath = (node) => (node.parent ? [...getPath(node.parent), node] : []);
const getSelectedGroup = () => (groupsByKey.get(getParameter("group"))?.parent ? groupsByKey.get(getParameter("group")) : root);
/** Descend through groups that have a single child. */
const skipSingletonGroups = (node) => (node.children?.length === 1 ? skipSingletonGroups(node.children[0]) : node);

function drawMap(section) {
  const [group, tiles] = [getSelectedGroup(), section.querySelector(".tiles")];
  const byValue = hasUtility && (getParameter("area") || (data.rankBy === "size" ? "size" : "value")) === "value";
  const area = (node) => (byValue ? node.utility : node.size);
  const members = (group === root ? root.children : (skipSingletonGroups(group).children ?? [skipSingletonGroups(group)])).map(skipSingletonGroups);
  const selectLargest = (nodes) => nodes.filter((node) => area(node) > 0).sort((a, b) => area(b) - area(a)).slice(0, MAX_TILES);
  const visibleNodes = selectLargest(members);
  const height = Math.min(640, 300 + 12 * visibleNodes.length);

  /** Render `nodes`, positioned in fractions of `boxWidth` and `boxHeight`. */
  function layOutNodes(nodes, boxWidth, boxHeight, renderNode) {
    const positionNode = (box, index) => setStyles(renderNode(nodes[index], box), { "--left": box[0] / boxWidth, "--top": box[1] / boxHeight, "--width": box[2] / boxWidth, "--height": box[3] / boxHeight });
    return squarify(nodes.map(area), [0, 0, boxWidth, boxHeight]).map(positionNode);
  }

  function renderChildren(node, boxWidth, boxHeight) {
    const renderBlock = (child) => assignProperties(createElement("span", createElement("bdi", getLabels(child)[0])), { title: formatName(child) });
    return assignProperties(createElement("span.inside", layOutNodes(selectLargest(node.children.map(skipSingletonGroups)), boxWidth, Math.max(20, boxHeight - TILE_HEADER_HEIGHT), renderBlock)), { ariaHidden: true });
  }

  function renderTile(node, [, , boxWidth, boxHeight]) {
    const amount = byValue ? formatMoney(node.utility) : formatPercent(node.size / data.transactions);
    const facts = `${amount} · ${node.children ? formatCount(node.count, "cluster") : `#${node.cluster}`}`;
    const element = createLink("a.tile", node.children ? { group: node.key, q: "" } : { cluster: node.cluster },
      createElement("span.label", renderName(node)), createElement("span.facts", facts, node.growth && node.growth !== 1 ? (node.growth > 1 ? " ▲" : " ▼") : null),
      node.children && renderChildren(node, boxWidth, boxHeight));
    return setStyles(assignProperties(element, { title: `${formatName(node)}\n${facts}` }), {
      "--share": area(node) / area(visibleNodes[0]), "--hue": HUES[(depth ? root.children.indexOf(getPath(node)[0]) : visibleNodes.indexOf(node) * (members.length <= HUES.length)) % HUES.length],
    });
  }

  const hadFocus = section.contains(document.activeElement) && !document.activeElement.closest(".switch");
  setStyles(tiles, { "--tall": `${height}px` }).replaceChildren(...layOutNodes(visibleNodes, MAP_WIDTH, height, renderTile));
  const steps = getPath(group).filter((node, index, all) => index === all.length - 1 || node.children.length > 1);
  const renderBreadcrumb = (node) => createElement("li", createLink("a", { group: node.key ?? "" }, createElement("bdi", node === root ? "Everything" : getLabels(node)[0])));
  section.querySelector(".trail").replaceChildren(...(group === root ? [] : [root, ...steps.slice(0, -1)].map(renderBreadcrumb)), ...(group === root ? [] : [createElement("li", renderGroup(group))]));
  const kind = members.some((node) => node.children) ? "group" : "cluster";
  const count = group === root && !depth ? data.clusterCount : members.length;
  section.querySelector(".note").textContent =
    `${visibleNodes.length < count ? `The ${formatInteger(visibleNodes.length)} ${byValue ? "most valuable" : "largest"} of ` : ""}${formatCount(count, kind)}, by ${byValue ? "value" : "size"}. ` +
    (kind === "group" ? "Open one to see what it holds." : "Open one for its details.") +
    (visibleNodes.some((node) => node.growth && node.growth !== 1) ? " ▲ is growing, and ▼ shrinking." : "");
  for (const button of section.querySelectorAll(".switch button")) button.ariaPressed = (button.textContent === "Value") === byValue;
  if (hadFocus || (tiles.dataset.drawn && document.activeElement.closest("dialog, body:focus"))) focusSection(section);
  tiles.dataset.drawn = true;
}

function renderGroup(group) {
  const facts = [formatCount(group.size, noun), hasUtility && `${formatMoney(group.utility)} in value`].filter(Boolean).join(" · ");
  return [createElement("span", renderName(group)), " ", createElement("span.note", facts), " ", renderGrowthBadge(group.growth)];
}

if (!data.numeric && clusters.length > 3) {
  const section = assignProperties(document.getElementById("map"), { hidden: false });
  const renderToggle = (title) => assignProperties(createElement("button", title), { onclick: () => navigate({ area: title.toLowerCase() }, true) });
  if (hasUtility) section.querySelector(".switch").append(renderToggle("Size"), renderToggle("Value"));
  watchParameters(["group", "area"], () => drawMap(section));
}
