// Data arrives through script elements, because a page opened from disk may not fetch files.
// The whole state is in the address: #3/17 is a feature, and #?q=the&sort=rate is a list.
var INDEX, SHARDS = {};
const main = document.querySelector("main"), PAGE_ROWS = 100;
const form = element(main, "form", { class: "controls" }), view = element(main, "div", { id: "view" });

const loading = {};
const loaded = name => loading[name] ??= new Promise((done, fail) => {
  const script = element(document.head, "script", { src: `data/${name}.js` });
  script.onload = done;
  script.onerror = () => { delete loading[name]; fail(new Error(`data/${name}.js could not be loaded. Keep the data directory beside this page.`)); };
});
const layerOf = index => INDEX.layers[Math.floor(index / INDEX.features)];
const nameOf = index => `${layerOf(index)}/${index % INDEX.features}`;
const rateOf = index => INDEX.fired[index] / INDEX.tokens;
const getFamilies = index => (INDEX.families[index] ?? []).map(membership => membership.family);
const link = (index, text = nameOf(index)) => ({ anchor: nameOf(index), text });
const quoted = ids => quoteTexts(ids.map(id => INDEX.texts[id]));
const table = (head, rows) => ({ kind: "table", head, rows });
const heading = text => ({ kind: "heading", level: 3, text });

BLOCKS.links = (parent, block) => {
  const paragraph = element(parent, "p", { class: "links" }, block.text);
  for (const { anchor, text } of block.links) element(paragraph, "a", { href: `#${anchor}` }, text);
};

const SORTS = {
  "best match": null,
  "most frequent": index => -INDEX.fired[index],
  "rarest": index => INDEX.fired[index],
  "strongest": index => -INDEX.peak[index],
  "best label": index => -(INDEX.scores[index] ?? 0),
};
const KINDS = {
  all: () => true,
  alive: index => INDEX.fired[index] > 0,
  dead: index => !INDEX.fired[index],
  labelled: index => getNames(index).length > 0,
};

function indexOf(name) {
  const [, layer, feature] = name.trim().match(/^(\d+)\/(\d+)$/) ?? [], group = INDEX.layers.indexOf(+layer);
  return group >= 0 && +feature < INDEX.features ? group * INDEX.features + +feature : null;
}

function buildForm() {
  element(form, "input", { name: "q", type: "search", "aria-label": "Search", placeholder: 'Search: war, " the", \\n, or 3/17' });
  const families = [...new Set(Object.keys(INDEX.families).flatMap(getFamilies))].sort();
  const menus = [["match", "Match", [...SEARCH_FIELDS, "any"]], ["sort", "Sort", Object.keys(SORTS)], ["block", "Block", ["all", ...INDEX.layers]], ["kind", "Show", Object.keys(KINDS)]];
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
function searchFeatures(candidates, state) {
  const matchers = createMatchers(state.get("q")), matches = new Map(), links = [];
  let selected = form.elements.match.value || SEARCH_FIELDS[0];
  for (const field of SEARCH_FIELDS) {
    const results = candidates.map(index => [index, matchers[field](index)]).filter(([, match]) => match);
    if ([field, "any"].includes(selected)) for (const [index, match] of results) matches.set(index, [...matches.get(index) ?? [], match]);
    else if (results.length) links.push(linkState(state, { match: field }, `${field} (${shown(results.length)})`));
    if (selected === SEARCH_FIELDS[0] && !matches.size) selected = "label";
  }
  return { matches, links };
}

async function list(state) {
  for (const field of form.elements) {
    const value = state.get(field.name) ?? field.options?.[0].value ?? "";
    if (field.value !== value) field.value = value;
  }
  const query = state.get("q") ?? "", named = indexOf(query), block = state.get("block") ?? "all", rows = +(state.get("rows") ?? PAGE_ROWS);
  const [least, most] = [+(state.get("least") ?? 0), +(state.get("most") ?? 1)], isShown = KINDS[state.get("kind")] ?? KINDS.all;
  let found = [...INDEX.fired.keys()].filter(i => isShown(i) && (block === "all" || layerOf(i) === +block) && least <= rateOf(i) && rateOf(i) <= most);
  if ((state.get("family") ?? "all") !== "all") found = found.filter(i => getFamilies(i).includes(state.get("family")));
  let order = SORTS[state.get("sort")], matches, links = [];
  if (named !== null) found = [named];
  else if (query) {
    await loaded("search");
    ({ matches, links } = searchFeatures(found, state));
    found = found.filter(i => matches.has(i));
    order ??= i => -matches.get(i).reduce((sum, match) => sum + match.score, 0);
  }
  const isWeak = i => +(!!SORTS[state.get("sort")] && !!matches?.get(i).every(match => match.isWeak));
  if (order) found.sort((a, b) => isWeak(a) - isWeak(b) || order(a) - order(b));
  const getReasons = i => matches ? [matches.get(i).map(match => match.reason).join("\n")] : [];
  return [
    { kind: "links", text: `${shown(found.length)} feature${found.length === 1 ? "" : "s"}.${links.length ? " Other matches:" : ""}`, links },
    table(["feature", ...matches ? ["why it matched"] : [], "labels and families", "firing rate", "peak", "fires on", "promotes"], found.slice(0, rows).map(i =>
      [link(i), ...getReasons(i), getNames(i).join("\n"), rateOf(i), INDEX.peak[i], quoted(INDEX.firesOn[i]), quoted(INDEX.promotes[i].slice(0, 3))])),
    ...(found.length > rows ? [table([], [[linkState(state, { rows: rows + 5 * PAGE_ROWS }, "Show more")]])] : []),
  ];
}

async function feature(name) {
  const index = indexOf(name), shard = Math.floor(index / INDEX.shard);
  if (index === null) throw new Error(`There is no feature ${name}: the blocks are ${INDEX.layers.join(", ")}, each with ${shown(INDEX.features)}.`);
  await loaded(shard);
  const found = SHARDS[shard][index % INDEX.shard], [lowest, perOctave] = INDEX.octaves, [first, counts] = found.histogram;
  const scale = Math.max(0, ...found.top[1].flat());
  const examples = (text, [ids, values]) => ids.length
    ? [heading(text), ...ids.map((own, i) => ({ kind: "tokens", pieces: own.map(id => INDEX.texts[id]), values: values[i], scale, inline: true }))] : [];
  const chart = (title, x_label, y_label, x, y) => ({ kind: "lines", title, x_label, y_label, from_zero: "y", series: [{ name, x, y }] });
  const beside = [[index - 1, "Previous"], [index + 1, "Next"]].filter(([other]) => other in INDEX.fired).map(([other, text]) => link(other, text));
  const families = INDEX.families[index] ?? [], labels = INDEX.labels[index] ?? [];
  const familyRows = families.map(({ name, tokens, exampleCount }) => [name, `${tokens.length} of ${exampleCount}`, quoted(tokens)]);
  return [
    heading(`Feature ${nameOf(index)}`),
    { kind: "text", text: [...labels, `Fired on ${shown(INDEX.fired[index])} of ${shown(INDEX.tokens)} tokens.`].join(". ") },
    ...(families.length ? [
      table(["family", "examples on such tokens", "their tokens"], familyRows),
      { kind: "text", text: "The count tests only the kind of token and text, not whether an example is within the range." },
    ] : []),
    ...examples("Top examples", found.top),
    ...examples("Sampled examples", found.sampled),
    { kind: "row", blocks: [
      ...found.logits.map(([ids, values], i) => table([i ? "suppresses" : "promotes", "direct logit effect"], ids.map((id, j) => [quoted([id]), values[j]]))),
      table(["neighbour", "decoder cosine", "fires on"], found.neighbours[0].map((other, i) => [link(other), found.neighbours[1][i], quoted(INDEX.firesOn[other])])),
    ] },
    { kind: "row", blocks: [
      chart(`Activations of ${name}`, "activation", "tokens in a quarter-octave", counts.map((_, i) => 2 ** (lowest + (first + i + 0.5) / perOctave)), counts),
      chart(`Layer profile of ${name}`, "site written", "decoder norm", INDEX.sites, found.norms),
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
  try {
    await loaded("index");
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
}

const listLink = element(document.querySelector("nav"), "a");
// The browser would restore the scroll offset before the view is rendered, so each history entry stores its own.
history.scrollRestoration = "manual";
addEventListener("click", event => event.target.closest("a") && history.replaceState({ scrollY }, ""));
addEventListener("hashchange", route);
route();
