// Data arrives through script elements, because a page opened from disk may not fetch files.
var DATA = {};
const pendingLoads = {};

// Resolves to the contents of data/STEM.js.
const loadData = stem => pendingLoads[stem] ??= new Promise((resolve, reject) => {
  const script = element(document.head, "script", { src: `data/${stem}.js` });
  script.onload = () => resolve(DATA[stem]);
  script.onerror = () => { delete pendingLoads[stem]; reject(new Error(`data/${stem}.js could not be loaded. Keep the data directory beside this page.`)); };
});

async function loadFromShard(prefix, feature) {
  const { shardSize } = DATA.index;
  return (await loadData(prefix + Math.floor(feature / shardSize)))[feature % shardSize];
}

const loadRows = features => Promise.all(features.map(feature => loadFromShard("rows-", feature)));
const loadPages = features => Promise.all(features.map(feature => loadFromShard("", feature)));
const countFeatures = () => DATA.index.layers.length * DATA.index.features;
const getFamilies = feature => DATA.index.families[feature] ?? [];
const getNames = (feature, labels = DATA.labels.texts[feature] ?? []) => [...labels, ...getFamilies(feature).map(family => family.name)];
const quoteTexts = texts => [...new Set(texts)].map(text => JSON.stringify(text)).join(" ");
