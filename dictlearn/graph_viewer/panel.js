// The selected node's panel, the search results, and the list of pins and groups.
const MAX_ROWS = 15;
const buildNodeLink = node => ({ anchor: encodeState({ clickedId: node.node_id }), text: formatNode(node) });
const addButton = (parent, text, onclick) => Object.assign(element(parent, "button", { type: "button" }, text), { onclick });

function formatLoadings({ loadings, weight }) {
  const remainder = weight - sumBy(loadings, part => part[1]), isNegligible = Math.abs(remainder) < 1e-3 * Math.abs(weight);
  return [...loadings, ...isNegligible ? [] : [["others", remainder]]].map(([name, part]) => `${name} ${shown(part)}`).join("\n");
}

// The table's rows sum to its last. `end` is "source" or "target", and `otherTerms` are [name, weight] pairs.
function drawEdgeTable(parent, edges, end, otherTerms, rowCount = MAX_ROWS) {
  const sorted = sortByMagnitude(edges), hidden = sorted.slice(rowCount);
  const terms = [...hidden.length ? [[formatCount(hidden.length, "more edge"), sumWeights(hidden)]] : [], ...otherTerms];
  const rows = [
    ...sorted.slice(0, rowCount).map(link => [buildNodeLink(link[end]), link.weight, formatLoadings(link)]),
    ...[...terms, ["total", sumWeights(edges) + sumBy(otherTerms, term => term[1])]].map(term => [...term, ""]),
  ];
  parent.replaceChildren();
  render(parent, [
    { kind: "heading", level: 3, text: `${end === "source" ? "Inputs" : "Outputs"} (${edges.length})` },
    { kind: "table", head: ["node", "edge", "by head or path"], rows },
  ]);
  if (hidden.length) addButton(parent, `Show all ${edges.length}`, () => drawEdgeTable(parent, edges, end, otherTerms, Infinity));
}

function drawRecord(panel, node) {
  const record = DETAILS.records[node.name], scale = Math.max(0, ...record.examples.flatMap(([, values]) => values));
  render(panel, [
    { kind: "text", text: [...record.labels, `Activation ${shown(node.activation)}, influence ${shown(node.share)}; fires on ${shown(100 * record.rate)}% of tokens`].join(". ") + "." },
    ...record.examples.map(([pieces, values]) => ({ kind: "tokens", pieces, values, scale, inline: true })),
    { kind: "text", text: "Promotes " + record.promotes.map(token => JSON.stringify(token)).join(" ") },
  ]);
  const paragraph = element(panel, "p");
  element(paragraph, "a", { href: `../dashboard/index.html#${node.name}`, target: "_blank" }, `Open ${node.name} in the dashboard`);
  element(paragraph, "small", {}, " (needs this dictionary's dashboard in ../dashboard)");
}

function drawPanel(panel) {
  const node = nodes.get(state.clickedId) ?? outputNodes[0], isNewNode = panel.dataset.nodeId !== node.node_id;
  panel.dataset.nodeId = node.node_id;
  panel.replaceChildren();
  element(panel, "h3", {}, formatNode(node));
  const controls = element(panel, "div", { class: "controls" });
  addButton(controls, state.pinnedIds.includes(node.node_id) ? "Unpin" : "Pin", () => togglePin(node.node_id));
  if (state.clickedId) addButton(controls, "Deselect", () => updateState({ clickedId: null }));
  if (node.name && !isOutput(node)) drawRecord(panel, node);
  if (node.terms) {
    const { edges, unexpanded, bias } = node.terms;
    const otherTerms = [["pruned edges", edges - sumWeights(node.inputs)], ["features not expanded", unexpanded], ["bias", bias]];
    drawEdgeTable(element(panel, "div", { id: "inputs" }), node.inputs, "source", otherTerms);
    if (DETAILS.readsDecoder && !isOutput(node)) element(panel, "small", {}, "The inputs total the residual stream's dot product with this feature's decoder, which differs from its activation.");
  }
  if (node.outputs.length) drawEdgeTable(element(panel, "div", { id: "outputs" }), node.outputs, "target", []);
  if (isNewNode) panel.scrollTop = 0;
}

// A node matches by its name, feature id, token, labels or group.
function drawSearchResults(parent, query) {
  const getText = node => [formatNode(node), ...DETAILS.records[node.name]?.labels ?? [], state.supernodes.find(group => group.includes(node.node_id, 1))?.[0] ?? ""].join(" ");
  const needle = query.trim().toLowerCase(), matches = new Set([...nodes.values()].filter(node => getText(node).toLowerCase().includes(needle)));
  for (const node of nodes.values()) node.mark.setAttribute("opacity", matches.has(node) ? 1 : 0.15);
  parent.replaceChildren();
  if (!needle) return;
  const rows = [...matches].sort((a, b) => b.share - a.share).map(node => [buildNodeLink(node), isOutput(node) ? null : node.share]);
  render(parent, [{ kind: "text", text: `${formatCount(matches.size, "node")} found.` }, ...rows.length ? [{ kind: "table", head: ["node", "influence"], rows }] : []]);
}

function drawMember(parent, node) {
  const row = element(parent, "div", { class: "member" }), { anchor, text } = buildNodeLink(node);
  element(row, "input", { type: "checkbox", value: node.node_id, "aria-label": `Select ${text}` });
  element(row, "a", { href: "#" + anchor }, text);
  addButton(row, "Unpin", () => togglePin(node.node_id));
}

// The ticks and the typed name are not part of the state, so they are carried over from the previous drawing.
function drawGroups(parent, { units, edges }) {
  const getCheckedIds = () => [...parent.querySelectorAll(":checked")].map(checkbox => checkbox.value);
  const checkedIds = getCheckedIds(), typedName = parent.querySelector("form input")?.value ?? "";
  parent.replaceChildren();
  const controls = element(parent, "form", { class: "controls" });
  const nameInput = element(controls, "input", { "aria-label": "Group name", placeholder: "Tick pinned nodes, then name their group", required: "", pattern: ".*\\S.*" });
  const groupButton = element(controls, "button", { disabled: "" }, "Group");
  nameInput.value = typedName;
  parent.onchange = () => { groupButton.disabled = !getCheckedIds().length; };
  controls.onsubmit = event => {
    event.preventDefault();
    const name = nameInput.value.trim(), ids = getCheckedIds();
    parent.replaceChildren();
    groupNodes(name, ids);
  };

  units.filter(unit => unit.isGroup).forEach((unit, index) => {
    const section = element(parent, "section", { class: "group", style: `border-color: ${unit.colour}` }), header = element(section, "div", { class: "controls" });
    const renameInput = element(header, "input", { value: unit.title, "aria-label": `Rename ${unit.title}` });
    renameInput.onchange = () => renameGroup(index, renameInput.value.trim() || unit.title);
    addButton(header, "Ungroup", () => updateState({ supernodes: state.supernodes.toSpliced(index, 1) }));
    for (const node of unit.members) drawMember(section, node);
  });
  const ungrouped = units.filter(unit => !unit.isGroup && state.pinnedIds.includes(unit.members[0].node_id));
  if (ungrouped.length) element(parent, "p", {}, "Pinned, in no group:");
  for (const unit of ungrouped) drawMember(parent, unit.members[0]);
  for (const checkbox of parent.querySelectorAll("[type=checkbox]")) checkbox.checked = checkedIds.includes(checkbox.value);
  parent.onchange();
  const rows = sortByMagnitude(edges).map(edge => [edge.source.text, edge.target.text, edge.weight, edge.links.length]);
  if (rows.length) render(element(parent, "div", { id: "summed-edges" }), [{ kind: "table", head: ["from", "to", "sum", "edges"], rows }]);
}
