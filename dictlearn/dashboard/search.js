// Matches a query against each field of every feature.
var SEARCH;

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

// For each token of the examples' text, the number of tokens before it that overlap a match.
function countMatchesBefore({ exact, text }) {
  const { pieces } = SEARCH, before = new Int32Array(pieces.length + 1);
  SEARCH.lower ??= pieces.map(piece => piece.toLowerCase());
  const whole = SEARCH.whole ??= SEARCH.lower.join("");
  for (let token = 0, start = 0, next = whole.indexOf(text); token < pieces.length; token++) {
    const stop = start + SEARCH.lower[token].length;
    while (next >= 0 && next + text.length <= start) next = whole.indexOf(text, next + 1);
    before[token + 1] = before[token] + (exact ? pieces[token] === text : next >= 0 && next < stop);
    start = stop;
  }
  return before;
}

const SEARCH_FIELDS = ["fires on", "label", "promotes", "context"];  // The first is the default.
const MIN_STRONG_SHARE = 0.5;  // Of a feature's examples. Weaker matches come last in every sort order.
const getNames = feature => [...INDEX.labels[feature] ?? [], ...(INDEX.families[feature] ?? []).map(family => family.name)];
const quoteTexts = texts => [...new Set(texts)].map(text => JSON.stringify(text)).join(" ");

// Returns a function for each of SEARCH_FIELDS, which maps a feature to { score, isWeak, reason }, or to a falsy value if it does not match.
function createMatchers(typed) {
  const query = parseQuery(typed), textScores = INDEX.texts.map(text => tokenScore(query, text)), before = countMatchesBefore(query);
  const { starts, pieces, window: [back, ahead] } = SEARCH;
  const sequenceOf = SEARCH.sequenceOf ??= starts.slice(1).flatMap((stop, i) => Array(stop - starts[i]).fill(i));
  // A label spells a newline as \n, and a family's name has spaces for its underscores.
  const normalizeLabel = text => text.toLowerCase().replaceAll("_", " ");
  const labelQueries = [query.text, JSON.stringify(query.text).slice(1, -1)].map(normalizeLabel);
  const getBestScore = ids => Math.max(0, ...ids.map(id => textScores[id]));
  const matchExamples = (feature, hasMatch) => {
    const examples = [...new Set(SEARCH.examples[feature])].filter(token => token >= 0), matching = examples.filter(hasMatch);
    return { matching, share: matching.length / examples.length, count: `${matching.length} of ${examples.length} examples` };
  };
  return {
    "fires on"(feature) {
      const { matching, share, count } = matchExamples(feature, token => before[token + 1] > before[token]);
      const score = 1000 * getBestScore(INDEX.firesOn[feature]) + 100 + 100 * share;
      return matching.length && { score, isWeak: share < MIN_STRONG_SHARE, reason: `fires on ${quoteTexts(matching.map(token => pieces[token]))} in ${count}` };
    },
    label(feature) {
      const name = getNames(feature).find(name => labelQueries.some(text => normalizeLabel(name).includes(text)));
      return name && { score: 50, reason: `label: ${name}` };
    },
    promotes(feature) {
      const ids = INDEX.promotes[feature].filter(id => textScores[id]);
      return ids.length && { score: 2 * getBestScore(ids), reason: `promotes ${quoteTexts(ids.map(id => INDEX.texts[id]))}` };
    },
    context(feature) {
      const { matching, share, count } = matchExamples(feature, token =>
        before[Math.min(token + ahead + 1, starts[sequenceOf[token] + 1])] > before[Math.max(token - back, starts[sequenceOf[token]])]);
      return matching.length && { score: share, isWeak: share < MIN_STRONG_SHARE, reason: `in the context of ${count}` };
    },
  };
}
