// The selected node, the pins and the groups. They are stored in the URL fragment, so Back, reloading and sharing keep them.
const state = {};

// Validate `groups`, {supernodes, pinnedIds}, and drop the ids that this graph lacks. Every group member is pinned,
// and rows of the same name are merged.
function parseGroups(groups) {
  const { supernodes, pinnedIds = [] } = groups ?? {}, isStringList = list => Array.isArray(list) && list.every(item => typeof item === "string");
  if (!Array.isArray(supernodes) || !supernodes.every(isStringList)) throw new Error('expected "supernodes" to be a list of [name, node id, ...]');
  if (!isStringList(pinnedIds)) throw new Error('expected "pinnedIds" to be a list of node ids');
  const members = supernodes.flatMap(group => [...new Set(group.slice(1))]), repeated = members.find((id, index) => members.indexOf(id) < index);
  if (repeated) throw new Error(`node ${repeated} is in more than one group`);
  const ids = [...new Set([...pinnedIds, ...members])], isKnown = id => nodes.has(id);
  return {
    supernodes: [...Map.groupBy(supernodes, ([name]) => name)]
      .map(([name, rows]) => [name, ...new Set(rows.flatMap(row => row.slice(1)).filter(isKnown))]).filter(group => group.length > 1),
    pinnedIds: ids.filter(isKnown),
    missingIds: ids.filter(id => !isKnown(id)),
  };
}

function readFragment() {
  return location.hash.length > 1 ? JSON.parse(decodeURIComponent(location.hash.slice(1))) : {};
}

// Set `state` from the URL. Return a message for the reader, which is empty if all of the URL was used.
function loadState() {
  const defaults = { supernodes: [], ...GRAPH.qParams, clickedId: null };
  try {
    const stored = { ...defaults, ...readFragment() }, { missingIds, ...groups } = parseGroups(stored);
    Object.assign(state, groups, { clickedId: nodes.has(stored.clickedId) ? stored.clickedId : null });
    if (stored.clickedId && !state.clickedId && !missingIds.includes(stored.clickedId)) missingIds.push(stored.clickedId);
    return missingIds.length ? `Left out ${formatCount(missingIds.length, "node")} that this graph does not have: ${missingIds.slice(0, 5).join(", ")}${missingIds.length > 5 ? ", …" : "."}` : "";
  } catch {
    const { missingIds, ...groups } = parseGroups(defaults);
    Object.assign(state, groups, { clickedId: null });
    return "This link is incomplete or damaged, so the page shows the groups that were saved with the graph.";
  }
}

const encodeState = changes => encodeURIComponent(JSON.stringify({ ...state, ...changes }));

function updateState(changes) {
  history.pushState(null, "", "#" + encodeState(changes));
  drawPage();
}

function removeFromGroups(ids) {
  return state.supernodes.map(([name, ...members]) => [name, ...members.filter(id => !ids.includes(id))]).filter(group => group.length > 1);
}

function togglePin(id) {
  if (!state.pinnedIds.includes(id)) return updateState({ pinnedIds: [...state.pinnedIds, id] });
  updateState({ pinnedIds: state.pinnedIds.filter(other => other !== id), supernodes: removeFromGroups([id]) });
}

function pinMostInfluential(count) {
  const candidates = [...nodes.values()].filter(node => node.name && !isOutput(node) && !state.pinnedIds.includes(node.node_id));
  updateState({ pinnedIds: [...state.pinnedIds, ...candidates.sort((a, b) => b.share - a.share).slice(0, count).map(node => node.node_id)] });
}

// Move `ids` to the group called `name`, which is created if it does not exist.
function groupNodes(name, ids) {
  const supernodes = removeFromGroups(ids), existing = supernodes.find(group => group[0] === name);
  if (existing) existing.push(...ids);
  else supernodes.push([name, ...ids]);
  updateState({ supernodes });
}

function renameGroup(index, name) {
  if (state.supernodes.some((group, other) => other !== index && group[0] === name)) return showMessage(`There is already a group “${name}”; choose another name.`);
  updateState({ supernodes: state.supernodes.with(index, state.supernodes[index].with(0, name)) });
}

function saveGroups() {
  const groups = { supernodes: state.supernodes, pinnedIds: state.pinnedIds, dictionary_fingerprint: GRAPH.metadata.dictionary_fingerprint };
  saveFile(`${GRAPH.metadata.slug}-groups.json`, JSON.stringify(groups, null, 1), "application/json");
}

// `file` is a groups file or a graph.json. FileReader detects UTF-8 and UTF-16 byte order marks.
function loadGroups(file) {
  const reader = new FileReader();
  reader.onloadend = () => {
    try {
      if (reader.error) throw reader.error;
      const parsed = JSON.parse(reader.result), groups = parsed?.qParams ?? parsed, { pinnedIds, missingIds } = parseGroups(groups);
      const fingerprint = (parsed.metadata ?? parsed).dictionary_fingerprint, expected = GRAPH.metadata.dictionary_fingerprint;
      if (fingerprint && fingerprint !== expected && fingerprint !== GRAPH.metadata.legacy_fingerprint) {
        throw new Error(`it has the groups of another dictionary: its fingerprint is ${fingerprint}, expected ${expected}`);
      }
      if (missingIds.length && !pinnedIds.length) throw new Error("none of its nodes is in this graph");
      updateState({ supernodes: groups.supernodes, pinnedIds: groups.pinnedIds ?? [] });
    } catch (error) {
      showMessage(`Could not load ${file.name}: ${error.message}.`);
    }
  };
  reader.readAsText(file);
}
