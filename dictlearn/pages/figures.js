// Each kind of chart as Plotly traces and a layout, with the same numbers as rows for saving.
const COLOURS = ["#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#66a61e", "#b8860b", "#17becf", "#8c564b", "#666666"];
const FONT = { family: "Arial, Helvetica, sans-serif", size: 12, color: "#1d232b" };
const FIGURE_WIDTH = 530, MAX_SIDE_LEGEND_ENTRIES = 8, LEGEND_ROW_HEIGHT = 20, MAX_BANDS = 4;

// The colour depends only on `index`. After COLOURS, hues advance by the golden angle at three levels of lightness.
function getColour(index, isFaded = false) {
  if (index < COLOURS.length) return COLOURS[index] + (isFaded ? "30" : "");
  return `hsla(${(index * 137.508 % 360).toFixed(1)}, 80%, ${[24, 62, 42][index % 3]}%, ${isFaded ? 0.19 : 1})`;
}

const textContext = document.createElement("canvas").getContext("2d");
function measureText(text, size = FONT.size) {
  textContext.font = `${size}px ${FONT.family}`;
  return textContext.measureText(text).width;
}

// Plotly reads tags in its text, so everything that it is given is escaped.
const plain = value => escapeControls(value ?? "").replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
// WebGL text decodes no entities, so a zero-width space breaks its tags instead.
const escapeSceneText = text => escapeControls(text).replaceAll("<", "<\u200b");
const axis = (label, more = {}) => ({ title: { text: plain(label), standoff: 8 }, automargin: true, zeroline: false, showline: true, ticklabelstandoff: 3, ...more });
const escapeNames = values => values.map(value => typeof value === "string" ? plain(value) : value);
// Chart data has 4 significant digits, and a tooltip must not round it again.
const formatDatum = value => typeof value === "number" ? formatNumber(value, 4) : shown(value);

// A series with `edges` has one value a bin, and is drawn as steps.
function outline(series, values) {
  if (!series.edges) return { x: escapeNames(series.x), y: values };
  return { x: values.flatMap((_, i) => [series.edges[i] - 0.5, series.edges[i + 1] - 0.5]), y: values.flatMap(y => [y, y]) };
}

function band(series, fillcolor, group) {
  const known = series.y.map((y, i) => y !== null && series.error[i] !== null);
  const [low, high] = [-1, 1].map(sign => outline(series, series.y.map((y, i) => known[i] ? y + sign * series.error[i] : null)));
  // One closed shape for each run of known values.
  const x = [], y = [];
  for (let first = 0, stop = 0; first < low.y.length; first = ++stop) {
    while (stop < low.y.length && low.y[stop] !== null) stop++;
    x.push(...high.x.slice(first, stop), ...low.x.slice(first, stop).reverse(), null);
    y.push(...high.y.slice(first, stop), ...low.y.slice(first, stop).reverse(), null);
  }
  return { x, y, mode: "lines", fill: "toself", fillcolor, line: { width: 0 }, hoverinfo: "skip", showlegend: false, legendgroup: group };
}

// Many bands would hide the curves, so they appear only once the legend leaves few curves visible.
function updateBands(plot) {
  const bands = [...plot.data.keys()].filter(index => plot.data[index].fill === "toself");
  const opacity = +(bands.filter(index => plot.data[index].visible !== "legendonly").length <= MAX_BANDS);
  if (bands.some(index => plot.data[index].opacity !== opacity)) Plotly.restyle(plot, { opacity }, bands);
}

// Returns the legend of a line chart that is `width` pixels wide, and the height that it adds. A long legend goes below the chart.
function layOutLegend(block, width) {
  const widths = block.kind === "lines" ? block.series.filter(series => series.y.length).map(series => measureText(series.name)) : [];
  const entrywidth = Math.ceil(Math.max(0, ...widths)) + 6;
  if (widths.length <= MAX_SIDE_LEGEND_ENTRIES && entrywidth < width / 3) return { legend: { tracegroupgap: 0 }, height: 0 };
  const columnCount = Math.max(1, Math.floor((width - 90) / (entrywidth + 45)));
  const height = LEGEND_ROW_HEIGHT * Math.ceil(widths.length / columnCount) + 10;
  return { legend: { orientation: "h", traceorder: "normal", entrywidth, x: 0, xanchor: "left", yref: "container", y: 0, yanchor: "bottom", maxheight: height + 40 }, height };
}

// Returns a tree's geometry in pixels: each node's row, and each column's left and right edge, which enclose its labels.
function layOutTree({ columns, nodes }) {
  const rowCounts = columns.map(() => 0), rows = nodes.map(node => rowCounts[node.column]++), left = [], right = [];
  const labelWidths = nodes.map(node => measureText(node.text) + 16);
  columns.forEach((name, column) => {
    left.push(column ? right.at(-1) + 110 : 0);
    right.push(left[column] + Math.max(measureText(name), ...labelWidths.filter((_, i) => nodes[i].column === column)));
  });
  return { rows, left, right, labelWidths, rowCount: Math.max(...rowCounts), width: Math.max(EXPORT_WIDTH, Math.ceil(right.at(-1)) + 70) };
}

const FIGURES = {
  lines(block) {
    const hasNames = block.series.some(series => typeof series.x?.[0] === "string");
    const bandOpacity = +(block.series.filter(series => series.error).length <= MAX_BANDS);
    const traces = block.series.flatMap((series, number) => {
      const colour = getColour(series.colour ?? number), legendgroup = String(number), name = plain(series.name);
      const line = { color: colour, width: series.bold ? 3.5 : 1.6, dash: series.dashed ? "dash" : "solid", simplify: false };
      const text = series.y.map((y, i) => [
        series.name,
        `${block.x_label}: ${series.edges ? binName(series.edges, i) : formatDatum(series.x[i])}`,
        `${block.y_label}: ${formatDatum(y)}` + (series.error?.[i] != null ? ` ± ${formatDatum(series.error[i])}` : ""),
        ...(series.notes ? [series.notes[i]] : []),
      ].map(plain).join("<br>"));
      const points = { x: escapeNames(series.x), y: series.y, text, hoverinfo: "text", name, legendgroup, line, marker: { color: colour, size: 5 } };
      const drawn = series.edges
        ? [{ ...outline(series, series.y), mode: "lines", line, name, legendgroup, hoverinfo: "skip" }, { ...points, mode: "markers", opacity: 0, showlegend: false }]
        : [{ ...points, mode: block.dots ? "markers" : series.x.length > 60 || series.guide ? "lines" : "lines+markers" }];
      if (series.labels) return { ...drawn[0], mode: "markers+text", hovertext: text, text: series.labels.map(plain), textposition: "top center", cliponaxis: false };
      if (block.dots && series.error) return { ...drawn[0], error_y: { array: series.error, thickness: 1 } };
      return series.error ? [{ ...band(series, getColour(series.colour ?? number, true), legendgroup), opacity: bandOpacity }, ...drawn] : drawn;
    });
    // Over a short range of integers, such as layers, Plotly would put ticks between them.
    const xs = [...new Set(block.series.flatMap(series => series.x))];
    const hasFewIntegers = xs.every(x => Number.isInteger(x) && Math.abs(x - xs[0]) < 8);
    const from = name => ({ ...(block.from_zero?.includes(name) && { rangemode: "tozero" }), ...(block.log?.includes(name) && { type: "log" }) });
    return {
      traces,
      layout: { xaxis: axis(block.x_label, hasNames ? { type: "category" } : { ...from("x"), ...(hasFewIntegers && !block.from_zero?.includes("x") && { dtick: 1 }) }), yaxis: axis(block.y_label, from("y")), showlegend: block.series.length > 1 },
      rows: [
        ["series", block.x_label, block.y_label, "half of the 95% interval", "note"],
        ...block.series.flatMap(series => series.y.map((y, i) => [series.name, series.x[i], y, series.error?.[i], series.notes?.[i]])),
      ],
    };
  },

  heat(block) {
    const values = block.values.flat().filter(value => value !== null), least = values.reduce((a, b) => Math.min(a, b), 0);
    const scale = least < 0 ? { colorscale: "RdBu", zmid: 0 } : { colorscale: [[0, "#f7fbff"], [1, "#08306b"]], zmin: 0 };
    const hovertemplate = "%{x}, %{y}: %{z}<extra></extra>", labelled = { type: "category", nticks: 16 };
    return {
      traces: [{ type: "heatmap", x: block.x.map(plain), y: block.y.map(plain), z: block.values, hoverongaps: false, hovertemplate, colorbar: { thickness: 10 }, ...scale }],
      layout: { xaxis: axis(block.x_label, labelled), yaxis: axis(block.y_label, labelled) },
      rows: [[`${block.y_label} \\ ${block.x_label}`, ...block.x], ...block.values.map((row, i) => [block.y[i], ...row])],
    };
  },

  space(block) {
    const along = (series, part) => series.points.map(point => point[part] ?? 0);
    const traces = block.series.map((series, number) => ({
      type: "scatter3d", name: plain(series.name), x: along(series, 0), y: along(series, 1), z: along(series, 2),
      text: series.notes.map(escapeSceneText), hovertext: series.notes.map(note => plain(`${series.name}: ${note}`)), hoverinfo: "text",
      mode: (series.style === "cross" || series.unordered ? "markers" : "lines+markers") + (series.named ? "+text" : ""),
      line: { color: getColour(number), width: 3, dash: series.style === "dashed" ? "dash" : "solid" },
      marker: { size: series.style === "cross" ? 4 : 3, symbol: series.style === "cross" ? "x" : "circle", color: series.values, coloraxis: "coloraxis" },
    }));
    const [xaxis, yaxis, zaxis] = [0, 1, 2].map(part => ({ title: { text: `component ${block.first + part}`, font: { size: 10 } }, tickfont: { size: 10 }, nticks: 4 }));
    return {
      traces,
      layout: {
        scene: { xaxis, yaxis, zaxis, aspectmode: "data", camera: { eye: { x: 2, y: 2, z: 1.4 } } },
        coloraxis: { colorscale: "Viridis", colorbar: { title: { text: plain(block.key), side: "right" }, thickness: 10 } },
        legend: { orientation: "h" }, showlegend: true, margin: { t: 0, l: 0, r: 0, b: 0 },
      },
      rows: [["series", "point", "x", "y", "z"], ...block.series.flatMap(series => series.points.map((point, i) => [series.name, series.notes[i], ...point]))],
    };
  },

  tree(block) {
    const { rows, left, right, labelWidths, rowCount, width } = layOutTree(block), x = block.nodes.map(node => left[node.column]);
    // An edge runs along its parent's row to the column's right edge, so that it crosses no label.
    const points = block.edges.flatMap(([from, to]) =>
      [[x[from] + labelWidths[from], rows[from]], [right[block.nodes[from].column], rows[from]], [x[to], rows[to]], [null, null]]);
    return {
      traces: [
        { x: points.map(point => point[0]), y: points.map(point => point[1]), mode: "lines", line: { color: "#98a2ad", width: 1.5 }, hoverinfo: "skip" },
        { x, y: rows, mode: "markers+text", textposition: "middle right", text: block.nodes.map(node => plain(node.text)),
          hovertext: block.nodes.map(node => plain(node.note)), hoverinfo: "text", marker: { color: COLOURS[0] } },
      ],
      layout: {
        xaxis: { tickvals: left.map((edge, column) => edge + measureText(block.columns[column]) / 2), ticktext: block.columns.map(plain),
          range: [-20, width - 40], side: "top", zeroline: false, showgrid: false, fixedrange: true },
        yaxis: { visible: false, range: [rowCount - 0.5, -0.7], fixedrange: true }, showlegend: false, margin: { t: 30, l: 10, r: 10, b: 10 },
      },
      rows: [["column", "node", "parent", "co-activation"], ...block.nodes.map((node, index) => {
        const [parent, , strength] = block.edges.find(edge => edge[1] === index) ?? [];
        return [block.columns[node.column], node.text, block.nodes[parent]?.text, strength];
      })],
    };
  },
};

const binName = (edges, i) => edges[i + 1] - edges[i] > 1 ? `${edges[i]} to ${edges[i + 1] - 1}` : String(edges[i]);

// Plotly takes a second to start, so it waits for the first chart, and the text is there before it.
function plotly() {
  if (!window.Plotly) element(document.head, "script", {}, document.getElementById("plotly").textContent);
  return Plotly;
}

// Charts are drawn as they come into view. A browser allows few 3D views at once, so those are dropped as they leave it.
const inView = new IntersectionObserver(entries => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting && !target.data) target.draw();
    else if (!isIntersecting && target.data?.[0]?.type === "scatter3d") Plotly.purge(target);
  }
}, { rootMargin: "150px" });

// A printed page includes the charts that were never scrolled to.
addEventListener("beforeprint", () => {
  for (const plot of document.querySelectorAll(".plot")) if (!plot.data && plot.checkVisibility()) plot.draw();
});

function figure(parent, block) {
  const frame = element(parent, "figure", { class: block.kind === "tree" ? "wide" : "" });
  const caption = element(frame, "figcaption", {}, block.title), plot = element(frame, "div", { class: "plot" });
  const { legend, height: legendHeight } = layOutLegend(block, Math.min(FIGURE_WIDTH, innerWidth - 40));
  plot.style.setProperty("--legend-height", `${legendHeight}px`);
  if (block.kind === "tree") {
    const { width, rowCount } = layOutTree(block);
    Object.assign(plot.style, { width: `${width}px`, height: `${50 + 24 * rowCount}px` });
  }
  if (block.kind === "space") plot.style.height = "380px";
  // A 3D view cancels every wheel event that reaches it, even with scrollZoom off, which stops the page from scrolling.
  plot.addEventListener("wheel", event => event.stopPropagation(), { capture: true, passive: true });
  addSaveButtons(caption, plot, block);
  plot.draw = () => {
    const { traces, layout } = FIGURES[block.kind](block);
    const usual = { margin: { t: 24, l: 50, r: 10, b: 40 }, font: FONT, hovermode: "closest", legend };
    const modeBarButtons = [block.kind === "space" ? ["zoom3d", "orbitRotation", "resetCameraDefault3d"] : ["zoom2d", "pan2d", "resetScale2d"]];
    const drawing = plotly().newPlot(plot, traces, { ...usual, ...layout }, { displaylogo: false, responsive: true, modeBarButtons });
    plot.on("plotly_restyle", () => updateBands(plot));
    return drawing;
  };
  inView.observe(plot);
}
