// The graph's nodes and links, and the circuit: pinned nodes merged into units, with the edges between them summed.
const tokens = GRAPH.metadata.prompt_tokens;
const nodes = new Map(GRAPH.nodes.map((node, i) => [node.node_id, { ...node, ...DETAILS.nodes[i], inputs: [], outputs: [] }]));
const links = GRAPH.links.map((link, i) => ({ source: nodes.get(link.source), target: nodes.get(link.target), weight: link.weight, loadings: DETAILS.loadings[i] }));
for (const link of links) { link.target.inputs.push(link); link.source.outputs.push(link); }

const GROUP_COLOURS = ["#0072b2", "#d55e00", "#00897b", "#b8860b", "#6a51a3", "#c2185b", "#56a0d3", "#8c564b"], TEXT_COLOUR = "#1d232b", MUTED_COLOUR = "#566170";
const getSignColour = weight => weight > 0 ? "#1b7837" : "#9e2a8d";
const isOutput = node => node.feature_type === "logit";
const outputNodes = [...nodes.values()].filter(isOutput);
const getLayer = node => node.layer === "E" ? -1 : +node.layer;
const sumBy = (items, getValue) => items.reduce((sum, item) => sum + getValue(item), 0);
const sumWeights = edges => sumBy(edges, edge => edge.weight);
const sortByMagnitude = edges => [...edges].sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight));
const sortUnique = values => [...new Set(values)].sort((a, b) => a - b);
const formatSigned = value => (value < 0 ? "−" : "+") + shown(Math.abs(value));
const formatCount = (count, noun) => `${shown(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatToken = position => `${JSON.stringify(tokens[position])} (${position})`;

function formatName(node) {
  if (isOutput(node)) return `output ${JSON.stringify(node.name)}`;
  if (node.feature_type === "embedding") return "token";
  if (!node.name) return `error of block ${node.layer}`;
  return node.clerp ? `${node.clerp} (${node.name})` : `feature ${node.name}`;
}

function formatNode(node) {
  if (isOutput(node)) return formatName(node) + (node.probability ? ` (p = ${shown(node.probability)})` : "");
  return `${formatName(node)} ${node.feature_type === "embedding" ? "" : "at "}${formatToken(node.ctx_idx)}`;
}

// A unit is a group, or one node that is in no group.
const buildNodeUnit = node => ({ title: formatName(node), text: formatNode(node), members: [node], colour: MUTED_COLOUR });
const buildGroupUnits = () => state.supernodes.map(([name, ...ids], index) => (
  { title: name, text: name, members: ids.map(id => nodes.get(id)), colour: GROUP_COLOURS[index % GROUP_COLOURS.length], isGroup: true }
));

function buildUnits(candidates) {
  const groups = buildGroupUnits(), grouped = new Set(groups.flatMap(group => group.members));
  return [...groups, ...[...new Set(candidates)].filter(node => !grouped.has(node)).map(buildNodeUnit)];
}

// Return one edge for each ordered pair of units that has links, with `share` of the target's absolute input.
function sumEdges(units) {
  const unitOf = new Map(units.flatMap(unit => unit.members.map(node => [node, unit])));
  return units.flatMap(target => {
    const inputs = target.members.flatMap(node => node.inputs), magnitude = sumBy(inputs, link => Math.abs(link.weight));
    return [...Map.groupBy(inputs, link => unitOf.get(link.source))].filter(([source]) => source).map(([source, parts]) => (
      { source, target, links: parts, weight: sumWeights(parts), share: Math.abs(sumWeights(parts)) / magnitude }
    ));
  });
}

// Return the head, MLP or skip whose listed loadings make up more than half of `edge`, if there is one.
function findMainBranch(edge) {
  const byName = Map.groupBy(edge.links.flatMap(link => link.loadings), ([name]) => name);
  const [largest] = [...byName].map(([name, parts]) => ({ name, share: sumBy(parts, part => part[1]) / edge.weight })).sort((a, b) => b.share - a.share);
  return largest?.share > 0.5 ? largest.name : undefined;
}

// Name the first output's largest positive input, and that unit's strongest input of either sign. Unpinned nodes compete too.
function formatAnswer() {
  const units = buildUnits(nodes.values()), edges = sumEdges(units).filter(edge => edge.source !== edge.target);
  const findInputs = unit => sortByMagnitude(edges.filter(edge => edge.target === unit));
  const formatEdge = ({ source, weight }) => `${source.isGroup ? `the group “${source.text}”` : source.text}, ${formatSigned(weight)}`;
  const output = units.find(unit => unit.members.includes(outputNodes[0])), first = findInputs(output).find(edge => edge.weight > 0);
  if (!first) return `No positive edge into ${output.text} is left after pruning.`;
  const answer = `The largest positive input of ${output.text} is ${formatEdge(first)}.`, inputs = findInputs(first.source);
  if (!inputs.length) return answer;
  const fromGroup = inputs[0].source.isGroup ? undefined : inputs.find(edge => edge.source.isGroup);
  return `${answer} Its own strongest input is ${formatEdge(inputs[0])}${fromGroup ? `; among groups, “${fromGroup.source.text}”, ${formatSigned(fromGroup.weight)}` : ""}.`;
}
