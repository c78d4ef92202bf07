// Matches a query against the fields of the features.

// A query in quotes is one whole token, as written. Otherwise case and outer spaces do not count. \n and \t may be typed.
function parseQuery(typed) {
  const quoted = typed.trim().match(/^(["'“])(.+)["'”]$/s), text = (quoted ? quoted[2] : typed.trim() || typed);
  const unescaped = text.replace(/\\([nt"\\])|⏎/g, (_, letter) => ({ n: "\n", t: "\t" })[letter ?? "n"] ?? letter);
  return { exact: !!quoted, text: quoted ? unescaped : unescaped.toLowerCase() };
}

function tokenScore({ exact, text }, token) {
  if (exact) return token === text ? 10 : 0;
  const lower = token.toLowerCase();
  return lower === text || lower.trim() === text ? 10 : +lower.includes(text);
}

const SEARCH_FIELDS = ["fires on", "label", "promotes", "context"];  // The first is the default.
const MIN_STRONG_SHARE = 0.5;  // Of a feature's examples. Weaker matches come last in every sort order.

function matchExamples(count, total, baseScore, description) {
  const share = count / total;
  return { score: baseScore + share, isWeak: share < MIN_STRONG_SHARE, reason: `${description} ${count} of ${total} examples` };
}

// Looks up the tokens that contain the query in the inverted index, whose format is in token_index.py.
async function searchTokens(query, results) {
  const hits = { fires: new Map(), promotes: new Map() }, files = await loadData("tokens");
  const allPostings = await Promise.all(files.map((tokens, file) => tokens.some(token => tokenScore(query, token)) && loadData(`postings-${file}`)));
  files.forEach((tokens, file) => tokens.forEach((token, row) => {
    const score = tokenScore(query, token), postings = score ? allPostings[file][row] : [];
    for (let start = 0; start < postings.length; start += 4) {
      const [feature, count, total, isTop] = postings.slice(start, start + 4), byFeature = count ? hits.fires : hits.promotes;
      const hit = byFeature.get(feature) ?? { tokens: [], count: 0, score: 0 };
      byFeature.set(feature, { tokens: [...hit.tokens, token], count: hit.count + count, total, score: Math.max(hit.score, isTop || !count ? score : 0) });
    }
  }));
  for (const [feature, { tokens, count, total, score }] of hits.fires) {
    results["fires on"].set(feature, matchExamples(count, total, 1000 * score + 100, `fires on ${quoteTexts(tokens)} in`));
  }
  for (const [feature, { tokens, score }] of hits.promotes) results.promotes.set(feature, { score: 2 * score, reason: `promotes ${quoteTexts(tokens)}` });
}

async function searchLabels(query, results) {
  // A label spells a newline as \n, and a family's name has spaces for its underscores.
  const normalizeLabel = text => text.toLowerCase().replaceAll("_", " ");
  const texts = [query.text, JSON.stringify(query.text).slice(1, -1)].map(normalizeLabel);
  for (const feature of Object.keys((await loadData("labels")).texts)) {
    const name = getNames(feature).find(name => texts.some(text => normalizeLabel(name).includes(text)));
    if (name) results.label.set(+feature, { score: 50, reason: `label: ${name}` });
  }
}

// Reads the examples of `features`. It also finds a query of several tokens that includes the activating one.
async function searchExamples({ exact, text }, results, features) {
  const joinLower = pieces => pieces.join("").toLowerCase();
  const spansToken = ([pieces, , focus]) => {
    const start = joinLower(pieces).indexOf(text, joinLower(pieces.slice(0, focus)).length - text.length + 1);
    return start >= 0 && start < joinLower(pieces.slice(0, focus + 1)).length;
  };
  (await loadPages(features)).forEach(({ top, sampled }, row) => {
    const examples = [...top, ...sampled], feature = features[row];
    const matching = examples.filter(([pieces]) => exact ? pieces.includes(text) : joinLower(pieces).includes(text));
    if (matching.length) results.context.set(feature, matchExamples(matching.length, examples.length, 0, "in the context of"));
    const tokens = exact || results["fires on"].has(feature) ? [] : matching.filter(spansToken).map(([pieces, , focus]) => pieces[focus]);
    if (tokens.length) results["fires on"].set(feature, matchExamples(tokens.length, examples.length, 100, `fires on ${quoteTexts(tokens)} in`));
  });
}

// Returns a Map from features to { score, isWeak, reason } for each of SEARCH_FIELDS. Context is searched only in `scannedFeatures`.
async function searchFields(typed, scannedFeatures) {
  const query = parseQuery(typed), results = Object.fromEntries(SEARCH_FIELDS.map(field => [field, new Map()]));
  await Promise.all([searchTokens(query, results), searchLabels(query, results)]);
  await searchExamples(query, results, scannedFeatures);
  return results;
}
