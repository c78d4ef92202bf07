// The circuit as a figure: a title, the prompt, units with their summed edges, and a key.
// It uses SVG attributes and no CSS, so the saved file looks as it does on the page.
const SANS_FONT = "Helvetica, Arial, sans-serif", MONO_FONT = "Menlo, Consolas, 'DejaVu Sans Mono', monospace";
const MARGIN = 16, MIN_WIDTH = 720, LINE_HEIGHT = 17, MIN_EDGE_SHARE = 0.02, DEFAULT_OUTPUT_COUNT = 3, PROMPT_TAIL_LINES = 8;
const MAX_LISTED = 3, PNG_SCALE = 3, MAX_PNG_SIDE = 16000;
const textContext = document.createElement("canvas").getContext("2d");

function measureText(text, font) {
  textContext.font = font;
  return textContext.measureText(text).width;
}

// Split `text` into lines of at most `width` pixels, at spaces where possible, except a quoted token's leading ones.
function wrapText(text, width, font) {
  const lines = [""], fits = part => measureText(part.trimEnd(), font) <= width;
  for (const piece of escapeControls(text).split(/(?<= )(?<! " +)/).flatMap(word => fits(word) ? [word] : [...word])) {
    if (fits(lines.at(-1) + piece)) lines[lines.length - 1] += piece;
    else lines.push(piece);
  }
  return lines.map(line => line.trimEnd());
}

// Draw `lines` below `top`, and return the y coordinate of their bottom. SVG would collapse a run of ordinary spaces.
function drawLines(parent, lines, x, top, attributes) {
  lines.forEach((line, index) => element(parent, "text", { x, y: top + LINE_HEIGHT * index + 13, ...attributes }, line.replace(/ {2,}/g, spaces => "\u00a0".repeat(spaces.length))));
  return top + LINE_HEIGHT * lines.length;
}

// Each line starts with its first token's position. A long prompt keeps its last lines, and those where a unit is.
function drawPrompt(parent, units, width, top) {
  const lines = [[]], left = 40;
  let x = left;
  tokens.forEach((token, position) => {
    const text = escapeControls(token).replaceAll(" ", "\u00a0"), textWidth = measureText(text, `13px ${MONO_FONT}`);
    if (position && (tokens[position - 1].includes("\n") || x + textWidth > width)) { lines.push([]); x = left; }
    const present = units.filter(unit => unit.members.some(node => node.ctx_idx === position && !isOutput(node)));
    const owners = present.some(unit => unit.isGroup) ? present.filter(unit => unit.isGroup) : present.slice(0, 1);
    lines.at(-1).push({ position, text, x, textWidth, owners });
    x += textWidth;
  });
  const isShown = lines.map((line, index) => index >= lines.length - PROMPT_TAIL_LINES || line.some(token => token.owners.length));
  const group = element(parent, "g", { class: "prompt", "font-family": MONO_FONT, "font-size": 13 });
  lines.forEach((line, index) => {
    if (!isShown[index] && isShown[index - 1] === false) return;
    element(group, "text", { x: left - 10, y: top + 13, "text-anchor": "end", "font-size": 10, fill: MUTED_COLOUR }, isShown[index] ? line[0].position : "…");
    for (const { position, text, x, textWidth, owners } of isShown[index] ? line : []) {
      const height = LINE_HEIGHT / owners.length;
      owners.forEach((unit, row) => element(group, "rect", { x, y: top + row * height, width: textWidth, height, fill: unit.colour, "fill-opacity": 0.35 }));
      element(group, "text", { x, y: top + 13, textLength: textWidth.toFixed(1), "data-position": position }, text);
    }
    top += LINE_HEIGHT + 1;
  });
  return top;
}

function formatMembers({ members, title }) {
  if (!members.every(node => node.name && !isOutput(node))) return [formatCount(members.length, "node")];
  const byFeature = Map.groupBy(members, node => node.name);
  if (byFeature.size > MAX_LISTED) return [formatCount(byFeature.size, "feature")];
  // A family member's name starts with the group's, and the rest is its field.
  const getSuffix = ({ clerp, field }) => `${clerp} `.startsWith(`${title} `) ? field ?? clerp.slice(title.length + 1) : clerp;
  return [...byFeature].map(([name, [node]]) => [name, getSuffix(node)].filter(Boolean).join(": "));
}

function formatDetails(unit) {
  const [first] = unit.members, positions = sortUnique(unit.members.map(node => node.ctx_idx));
  if (!unit.isGroup && isOutput(first)) return first.probability ? [`probability ${shown(first.probability)}`] : [];
  const where = positions.length > MAX_LISTED ? `${positions.length} tokens, ${positions[0]} to ${positions.at(-1)}` : positions.map(formatToken).join(", ");
  return [...unit.isGroup ? formatMembers(unit) : [], `at ${where}`];
}

function drawBox(parent, unit) {
  const group = element(parent, "g", { class: "unit", "text-anchor": "middle" }), top = unit.y - unit.height / 2;
  const fill = { fill: unit.colour, "fill-opacity": unit.isGroup ? 0.14 : 0.04 };
  element(group, "rect", { x: unit.x - BOX_WIDTH / 2, y: top, width: BOX_WIDTH, height: unit.height, rx: 7, stroke: unit.colour, "stroke-width": 1.5, ...fill });
  drawLines(group, unit.detailLines, unit.x, drawLines(group, unit.titleLines, unit.x, top + 9, { "font-size": 15, "font-weight": "bold" }) + 2, {});
  group.onclick = () => updateState({ clickedId: unit.members.reduce((a, b) => b.share > a.share ? b : a).node_id });
}

// Edges meet a box at separate heights, in the order of their waypoints.
function findPort(unit, waypoint) {
  const side = unit.neighbours.filter(other => other.column === waypoint.column).sort((a, b) => a.y - b.y);
  return { x: unit.x + Math.sign(waypoint.x - unit.x) * BOX_WIDTH / 2, y: unit.y + unit.height * ((side.indexOf(waypoint) + 1) / (side.length + 1) - 0.5) };
}

function drawEdge(lineLayer, labelLayer, edge) {
  const waypoints = edge.path.slice(1, -1), colour = getSignColour(edge.weight), strokeWidth = 1 + 8 * edge.share, headLength = 7 + strokeWidth;
  if (edge.path[0] !== edge.source) waypoints.reverse();
  const start = findPort(edge.source, waypoints[0]), tip = findPort(edge.target, waypoints.at(-1)), direction = Math.sign(tip.x - start.x);
  const end = { x: tip.x - direction * headLength, y: tip.y };
  const passWaypoint = ({ x, y, column }) => [-1, 1].map(side => ({ x: x + side * direction * (column % 2 ? 40 : BOX_WIDTH / 2), y }));
  const points = [start, ...waypoints.flatMap(passWaypoint), end];
  const curves = points.slice(1).map(({ x, y }, index) => `C${(points[index].x + x) / 2},${points[index].y} ${(points[index].x + x) / 2},${y} ${x},${y}`);
  element(lineLayer, "path", { d: `M${start.x},${start.y}${curves.join("")}`, fill: "none", stroke: colour, "stroke-width": strokeWidth, ...edge.weight < 0 && { "stroke-dasharray": "6 3" } });
  element(lineLayer, "path", { d: `M${tip.x},${tip.y}L${end.x},${end.y - headLength / 2}v${headLength}z`, fill: colour });

  const { x, y } = waypoints.at(-1), branch = findMainBranch(edge);
  const label = element(labelLayer, "g", { class: "edge", "text-anchor": "middle", "data-source": edge.source.title, "data-target": edge.target.title });
  const lines = [formatSigned(edge.weight), `${Math.round(100 * edge.share)}% of input`, ...branch ? [`via ${branch}`] : []];
  const height = 13 * lines.length + 6, top = y - height / 2, emphasis = { fill: colour, "font-size": 13, "font-weight": "bold" };
  const width = Math.max(measureText(lines[0], `bold 13px ${SANS_FONT}`), ...lines.map(line => measureText(line, `11px ${SANS_FONT}`))) + 10;
  element(label, "rect", { x: x - width / 2, y: top, width, height, rx: 4, fill: "#fff", stroke: colour, "stroke-width": 0.6 });
  lines.forEach((line, index) => element(label, "text", { x, y: top + 13 * index + 14, "font-size": 11, ...!index && emphasis }, line));
}

function formatKey(omittedEdgeCount, omittedOutputCount) {
  return [
    "An arrow is the sum of the direct edges between two boxes, in its target's units: green is positive, dashed purple negative.",
    "Its width and percentage are its share of the target's absolute input in the pruned graph. “Via” names the head (L, layer; H, head) or path that carries most of it.",
    "A feature is block/index, then the range or label on which it fires most. Token positions are in brackets and at each line's start; the boxes' tokens are shaded.",
    omittedEdgeCount ? `Not drawn: ${formatCount(omittedEdgeCount, "arrow")} within a box or under ${100 * MIN_EDGE_SHARE}% of the target's input.` : "",
    omittedOutputCount ? `The graph has ${formatCount(omittedOutputCount, "more output")}.` : "",
  ].filter(Boolean).join(" ");
}

function buildCircuit() {
  const units = buildUnits([...state.pinnedIds.map(id => nodes.get(id)), ...outputNodes.slice(0, DEFAULT_OUTPUT_COUNT)]);
  return { units, edges: sumEdges(units) };
}

function drawDiagram(parent, { units, edges }) {
  const drawnEdges = edges.filter(edge => edge.source !== edge.target && edge.share >= MIN_EDGE_SHARE);
  for (const unit of units) {
    unit.titleLines = wrapText(unit.title, BOX_WIDTH - 16, `bold 15px ${SANS_FONT}`);
    unit.detailLines = formatDetails(unit).flatMap(text => wrapText(text, BOX_WIDTH - 16, `12px ${SANS_FONT}`));
    unit.height = LINE_HEIGHT * (unit.titleLines.length + unit.detailLines.length) + 20;
  }
  const size = computeLayout(units, drawnEdges), width = Math.max(MIN_WIDTH, size.width);
  parent.replaceChildren();
  const svg = element(parent, "svg", { id: "diagram", role: "img", "font-family": SANS_FONT, "font-size": 12, fill: TEXT_COLOUR });
  element(svg, "title", {}, escapeControls(formatAnswer()));
  element(svg, "rect", { width: "100%", height: "100%", fill: "#fff" });
  const content = element(svg, "g", { transform: `translate(${MARGIN} ${MARGIN})` });
  const title = wrapText(`Circuit for ${formatName(outputNodes[0])}${outputNodes.length > 1 ? " and its alternatives" : ""} in ${GRAPH.metadata.scan}`, width, `bold 16px ${SANS_FONT}`);
  const top = drawPrompt(content, units, width, drawLines(content, title, 0, 0, { "font-size": 16, "font-weight": "bold" }) + 12) + 14;
  const body = element(content, "g", { transform: `translate(${(width - size.width) / 2} ${top})` }), lineLayer = element(body, "g");
  for (const unit of units) drawBox(body, unit);
  for (const edge of drawnEdges) drawEdge(lineLayer, body, edge);
  const key = formatKey(edges.length - drawnEdges.length, outputNodes.filter(node => !units.some(unit => unit.members.includes(node))).length);
  const bottom = drawLines(element(content, "g", { class: "key", fill: MUTED_COLOUR }), wrapText(key, width, `12px ${SANS_FONT}`), 0, top + size.height + 12, {});
  const frame = { width: width + 2 * MARGIN, height: bottom + 2 * MARGIN };
  for (const [name, value] of Object.entries({ ...frame, viewBox: `0 0 ${frame.width} ${frame.height}` })) svg.setAttribute(name, value);
}

async function saveDiagram(format) {
  const svg = document.getElementById("diagram"), source = new XMLSerializer().serializeToString(svg), name = `${GRAPH.metadata.slug}-circuit.${format}`;
  if (format === "svg") return saveFile(name, source + "\n", "image/svg+xml");
  const image = Object.assign(new Image(), { src: "data:image/svg+xml," + encodeURIComponent(source) });
  await image.decode();
  const scale = Math.min(PNG_SCALE, MAX_PNG_SIDE / Math.max(image.width, image.height));
  const canvas = Object.assign(document.createElement("canvas"), { width: scale * image.width, height: scale * image.height });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  canvas.toBlob(blob => saveFile(name, blob, "image/png"));
}
