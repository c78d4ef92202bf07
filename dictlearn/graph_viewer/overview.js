// Every node of the pruned graph, over token positions and blocks.
const ROW_HEIGHT = 58, NODE_GAP = 13, TOP = 24, STACK_SIZE = 3, AXIS_HEIGHT = 100, MAX_LINKS = 600;
const OVERVIEW_KEY = "○ feature, sized by influence and coloured by group · ◇ error · □ token or output · a thick outline is pinned, a red one selected. "
  + "Edges run upwards: green is positive and purple negative, and wider ones have more influence.";

for (const node of nodes.values()) node.inputMagnitude = sumBy(node.inputs, link => Math.abs(link.weight));
const getInfluence = ({ weight, target }) => Math.abs(weight) / target.inputMagnitude * (isOutput(target) ? target.token_prob || 1 : target.share);
const strongestLinks = [...links].sort((a, b) => getInfluence(b) - getInfluence(a)).slice(0, MAX_LINKS);

function buildMark(svg, node) {
  const { x, y } = node, size = isOutput(node) ? 6 : Math.min(6, 3 + 18 * Math.sqrt(node.share));
  const square = { x: x - size, y: y - size, width: 2 * size, height: 2 * size };
  const [tag, shape] = isOutput(node) || node.layer === "E" ? ["rect", square]
    : node.name ? ["circle", { cx: x, cy: y, r: size }] : ["path", { d: `M${x - size},${y}L${x},${y - size}L${x + size},${y}L${x},${y + size}z` }];
  node.mark = element(svg, tag, { ...shape, "data-id": node.node_id, cursor: "pointer" });
  element(node.mark, "title", {}, formatNode(node));
  node.mark.onclick = event => event.shiftKey ? togglePin(node.node_id) : updateState({ clickedId: state.clickedId === node.node_id ? null : node.node_id });
}

// Every token has a column, as wide as its most crowded block needs.
function buildOverview(parent) {
  const layers = sortUnique([...nodes.values()].map(getLayer)).reverse(), axisY = TOP + ROW_HEIGHT * (layers.length - 1) + 22;
  const size = { height: axisY + AXIS_HEIGHT, "font-size": 11 }, labels = element(parent, "svg", { ...size, width: 58 });
  layers.forEach((layer, row) => element(labels, "text", { x: 0, y: TOP + ROW_HEIGHT * row + 4, fill: MUTED_COLOUR }, layer < 0 ? "token" : row ? `block ${layer}` : "output"));
  element(labels, "text", { x: 0, y: axisY, fill: MUTED_COLOUR }, "position");
  const scroller = element(parent, "div", { class: "scroll" }), svg = element(scroller, "svg", { id: "graph", ...size });
  const byPosition = Map.groupBy(nodes.values(), node => node.ctx_idx);
  let left = 0;
  tokens.forEach((token, position) => {
    const cells = layers.map(layer => (byPosition.get(position) ?? []).filter(node => getLayer(node) === layer).sort((a, b) => b.share - a.share));
    const width = Math.max(7 * String(position).length, ...cells.map(cell => NODE_GAP * Math.ceil(cell.length / STACK_SIZE))) + 4, x = left + width / 2;
    cells.forEach((cell, row) => cell.forEach((node, index) => {
      node.x = x + NODE_GAP * (Math.floor(index / STACK_SIZE) - (Math.ceil(cell.length / STACK_SIZE) - 1) / 2);
      node.y = TOP + ROW_HEIGHT * row + NODE_GAP * (index % STACK_SIZE);
    }));
    element(svg, "line", { x1: left, x2: left, y1: 0, y2: axisY, stroke: "#eef0f3" });
    element(svg, "text", { x, y: axisY, "text-anchor": "middle", "font-size": 9, fill: MUTED_COLOUR }, position);
    element(svg, "text", { class: "token", "text-anchor": "end", transform: `translate(${x + 4} ${axisY + 8}) rotate(-90)` }, escapeControls(token));
    left += width;
  });
  svg.setAttribute("width", left + 4);
  element(svg, "g", { id: "links", "pointer-events": "none" });
  for (const node of nodes.values()) buildMark(svg, node);
  svg.onclick = event => event.target === svg && state.clickedId && updateState({ clickedId: null });
  scroller.scrollLeft = left;
}

function drawOverview() {
  const selected = nodes.get(state.clickedId), shownLinks = selected ? [...selected.inputs, ...selected.outputs] : strongestLinks;
  const maxInfluence = Math.max(...shownLinks.map(getInfluence)), layer = document.getElementById("links");
  layer.replaceChildren();
  for (const link of shownLinks) {
    const strength = Math.sqrt(getInfluence(link) / maxInfluence), { source, target } = link;
    element(layer, "line", { x1: source.x, y1: source.y, x2: target.x, y2: target.y, stroke: getSignColour(link.weight), "stroke-width": 0.4 + 3 * strength, opacity: 0.12 + 0.6 * strength });
  }
  const colours = new Map(buildGroupUnits().flatMap(unit => unit.members.map(node => [node, unit.colour])));
  for (const node of nodes.values()) {
    node.mark.setAttribute("fill", colours.get(node) ?? "#fff");
    node.mark.setAttribute("stroke", node === selected ? "#d00" : TEXT_COLOUR);
    node.mark.setAttribute("stroke-width", node === selected || state.pinnedIds.includes(node.node_id) ? 2 : 0.6);
  }
  document.getElementById("overview-key").textContent = `${OVERVIEW_KEY} Showing ${selected ? "the selected node's " : ""}${shown(shownLinks.length)} of ${formatCount(links.length, "edge")}.`;
}
