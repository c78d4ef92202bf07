// The whole state is in the address: #3/17 is a feature, and #?q=the&sort=rate is a list.
const main = document.querySelector("main"), PAGE_ROWS = 100;
const form = element(main, "form", { class: "controls" }), view = element(main, "div", { id: "view" });

const layerOf = index => DATA.index.layers[Math.floor(index / DATA.index.features)];
const nameOf = index => `${layerOf(index)}/${index % DATA.index.features}`;
const rateOf = index => DATA.statistics.fired[index] / DATA.index.tokens;
const getFamilyNames = index => getFamilies(index).map(membership => membership.family);
const link = (index, text = nameOf(index)) => ({ anchor: nameOf(index), text });
const table = (head, rows) => ({ kind: "table", head, rows });
const heading = text => ({ kind: "heading", level: 3, text });

BLOCKS.links = (parent, block) => {
  const paragraph = element(parent, "p", { class: "links" }, block.text);
  for (const { anchor, text } of block.links) element(paragraph, "a", { href: `#${anchor}` }, text);
};

const SORTS = {
  "best match": null,
  "most frequent": index => -DATA.statistics.fired[index],
  "rarest": index => DATA.statistics.fired[index],
  "strongest": index => -DATA.statistics.peak[index],
  "best label": index => -(DATA.labels.scores[index] ?? 0),
};
const KINDS = {
  all: () => true,
  alive: index => DATA.statistics.fired[index] > 0,
  dead: index => !DATA.statistics.fired[index],
  labelled: index => getNames(index).length > 0,
};

function indexOf(name) {
  const [, layer, feature] = name.trim().match(/^(\d+)\/(\d+)$/) ?? [], group = DATA.index.layers.indexOf(+layer);
  return group >= 0 && +feature < DATA.index.features ? group * DATA.index.features + +feature : null;
}

function buildForm() {
  element(form, "input", { name: "q", type: "search", "aria-label": "Search", placeholder: 'Search: war, " the", \\n, or 3/17' });
  const families = [...new Set(Object.keys(DATA.index.families).flatMap(getFamilyNames))].sort();
  const menus = [["match", "Match", [...SEARCH_FIELDS, "any"]], ["sort", "Sort", Object.keys(SORTS)], ["block", "Block", ["all", ...DATA.index.layers]], ["kind", "Show", Object.keys(KINDS)]];
  if (families.length) menus.push(["family", "Family", ["all", ...families]]);
  for (const [name, label, options] of menus) {
    const select = element(element(form, "label", {}, `${label} `), "select", { name, "aria-label": label });
    for (const option of options) element(select, "option", { value: option }, option);
  }
  for (const [name, label] of [["least", "Least rate"], ["most", "Most rate"]]) {
    element(element(form, "label", {}, `${label} `), "input", { name, type: "number", step: "any", min: 0, max: 1 });
  }
  form.onsubmit = event => event.preventDefault();
  form.oninput = () => {
    const isList = !location.hash || location.hash.startsWith("#?");
    history[isList ? "replaceState" : "pushState"](null, "", "#?" + new URLSearchParams([...new FormData(form)].filter(([, value]) => value)));
    route();
  };
}

const linkState = (state, changes, text) => ({ anchor: `?${new URLSearchParams({ ...Object.fromEntries(state), ...changes })}`, text });

// Returns the matches of each candidate in the selected fields, and a link to each other field that has matches.
// If no feature fires on the query, the default field gives way to the labels.
async function searchFeatures(candidates, state) {
  let selected = form.elements.match.value || SEARCH_FIELDS[0];
  // Context has no index, so a large dictionary's is searched only on request, and a part at a time.
  const scanLimit = +(state.get("scan") ?? DATA.index.scanSize), isScanned = candidates.length <= scanLimit || ["context", "any"].includes(selected);
  const results = await searchFields(state.get("q"), candidates.slice(0, isScanned ? scanLimit : 0)), matches = new Map(), links = [];
  for (const field of SEARCH_FIELDS) {
    const features = candidates.filter(index => results[field].has(index));
    if ([field, "any"].includes(selected)) for (const index of features) matches.set(index, [...matches.get(index) ?? [], results[field].get(index)]);
    else if (features.length) links.push(linkState(state, { match: field }, `${field} (${shown(features.length)})`));
    if (selected === SEARCH_FIELDS[0] && !matches.size) selected = "label";
  }
  if (!isScanned) links.push(linkState(state, { match: "context" }, "context (not searched yet)"));
  else if (candidates.length > scanLimit) links.push(linkState(state, { scan: scanLimit + DATA.index.scanSize }, `context beyond the first ${shown(scanLimit)} features`));
  return { matches, links };
}

async function list(state) {
  for (const field of form.elements) {
    const value = state.get(field.name) ?? field.options?.[0].value ?? "";
    if (field.value !== value) field.value = value;
  }
  const query = state.get("q") ?? "", named = indexOf(query), block = state.get("block") ?? "all", rows = +(state.get("rows") ?? PAGE_ROWS);
  const [least, most] = [+(state.get("least") ?? 0), +(state.get("most") ?? 1)], isShown = KINDS[state.get("kind")] ?? KINDS.all;
  let order = SORTS[state.get("sort")], matches, links = [];
  const filtersRates = least > 0 || most < 1;
  if (order || filtersRates || isShown !== KINDS.all) await Promise.all(["statistics", "labels"].map(loadData));
  let found = [...Array(countFeatures()).keys()].filter(i => isShown(i) && (block === "all" || layerOf(i) === +block));
  if (filtersRates) found = found.filter(i => least <= rateOf(i) && rateOf(i) <= most);
  if ((state.get("family") ?? "all") !== "all") found = found.filter(i => getFamilyNames(i).includes(state.get("family")));
  if (named !== null) found = [named];
  else if (query) {
    ({ matches, links } = await searchFeatures(found, state));
    found = found.filter(i => matches.has(i));
    order ??= i => -matches.get(i).reduce((sum, match) => sum + match.score, 0);
  }
  const isWeak = i => +(!!SORTS[state.get("sort")] && !!matches?.get(i).every(match => match.isWeak));
  if (order) found.sort((a, b) => isWeak(a) - isWeak(b) || order(a) - order(b));
  const getReasons = i => matches ? [matches.get(i).map(match => match.reason).join("\n")] : [];
  const tableRows = (await loadRows(found.slice(0, rows))).map(({ fired, peak, firesOn, promotes, labels }, row) => {
    const i = found[row];
    return [link(i), ...getReasons(i), getNames(i, labels).join("\n"), fired / DATA.index.tokens, peak, quoteTexts(firesOn), ...promotes.map(quoteTexts)];
  });
  return [
    { kind: "links", text: `${shown(found.length)} feature${found.length === 1 ? "" : "s"}.${links.length ? " Other matches:" : ""}`, links },
    table(["feature", ...matches ? ["why it matched"] : [], "labels and families", "firing rate", "peak", "fires on", ...DATA.index.promotesTitles], tableRows),
    ...(found.length > rows ? [table([], [[linkState(state, { rows: rows + 5 * PAGE_ROWS }, "Show more")]])] : []),
  ];
}

async function feature(name) {
  const index = indexOf(name);
  if (index === null) throw new Error(`There is no feature ${name}: the blocks are ${DATA.index.layers.join(", ")}, each with ${shown(DATA.index.features)}.`);
  const [found] = await loadPages([index]), [neighbours, cosines] = found.neighbours;
  const [{ fired, labels }, ...neighbourRows] = await loadRows([index, ...neighbours]);
  const [lowest, perOctave] = DATA.index.octaves, [first, counts] = found.histogram;
  const scale = Math.max(0, ...found.top.flatMap(([, values]) => values));
  const examples = (text, entries) => entries.length
    ? [heading(text), ...entries.map(([pieces, values]) => ({ kind: "tokens", pieces, values, scale, inline: true }))] : [];
  const chart = (title, x_label, y_label, x, y) => ({ kind: "lines", title, x_label, y_label, from_zero: "y", series: [{ name, x, y }] });
  const beside = [[index - 1, "Previous"], [index + 1, "Next"]].filter(([other]) => other >= 0 && other < countFeatures()).map(([other, text]) => link(other, text));
  const families = getFamilies(index);
  const familyRows = families.map(({ name, tokens, exampleCount }) => [name, `${tokens.length} of ${exampleCount}`, quoteTexts(tokens)]);
  return [
    heading(`Feature ${nameOf(index)}`),
    { kind: "text", text: [...labels, `Fired on ${shown(fired)} of ${shown(DATA.index.tokens)} tokens.`].join(". ") },
    ...(families.length ? [
      table(["family", "examples on such tokens", "their tokens"], familyRows),
      { kind: "text", text: "The count tests only the kind of token and text, not whether an example is within the range." },
    ] : []),
    ...examples("Top examples", found.top),
    ...examples("Sampled examples", found.sampled),
    { kind: "row", blocks: [
      ...found.logits.map(([title, tokens, values]) => table([title, "direct logit effect"], tokens.map((token, j) => [quoteTexts([token]), values[j]]))),
      table([DATA.index.hasExactNeighbours ? "neighbour" : "neighbour (approximate search)", "decoder cosine", "fires on"],
        neighbours.map((other, i) => [link(other), cosines[i], quoteTexts(neighbourRows[i].firesOn)])),
    ] },
    { kind: "row", blocks: [
      chart(`Activations of ${name}`, "activation", "tokens in a quarter-octave", counts.map((_, i) => 2 ** (lowest + (first + i + 0.5) / perOctave)), counts),
      chart(`Layer profile of ${name}`, "site written", "decoder norm", DATA.index.sites, found.norms),
    ] },
    table([], [beside]),
  ];
}

// Only the latest address is drawn, however slowly the files of an earlier one arrive.
let latest = 0, listAddress = "";
async function route() {
  const turn = ++latest, address = location.hash.slice(1), isList = !address || address.startsWith("?");
  if (isList) listAddress = address;
  const leadsBack = !isList && listAddress;
  Object.assign(listLink, { href: leadsBack ? `#${listAddress}` : "#", textContent: leadsBack ? "Back to the results" : "All features" });
  if (!isList) view.replaceChildren("Loading…");
  view.setAttribute("aria-busy", true);
  try {
    await loadData("index");
    if (!form.elements.length) buildForm();
    const blocks = await (isList ? list(new URLSearchParams(address)) : feature(address));
    if (turn !== latest) return;
    for (const plot of view.querySelectorAll(".plot")) { inView.unobserve(plot); if (plot.data) Plotly.purge(plot); }
    view.replaceChildren();
    render(view, blocks);
    if (history.state || !isList) scrollTo(0, history.state?.scrollY ?? 0);
  } catch (error) {
    if (turn !== latest) return;
    view.replaceChildren();
    element(view, "p", { role: "alert" }, error.message);
  }
  view.removeAttribute("aria-busy");
}

const listLink = element(document.querySelector("nav"), "a");
// The browser would restore the scroll offset before the view is rendered, so each history entry stores its own.
history.scrollRestoration = "manual";
addEventListener("click", event => event.target.closest("a") && history.replaceState({ scrollY }, ""));
addEventListener("hashchange", route);
route();
