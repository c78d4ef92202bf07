// Saves a chart as CSV, or as an image that carries its own title, context and complete legend.
const EXPORT_WIDTH = 680, EXPORT_HEIGHT = 380, PNG_SCALE = 3, TITLE_SIZE = 16, TITLE_MARGIN = 14;

// A spreadsheet would run a cell that begins like a formula.
const cell = value => typeof value === "string" ? `"${value.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"` : value ?? "";

function saveFile(name, text, type) {
  const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(new Blob([text], { type })) });
  link.click();
}

// Returns the page's title, then the headings and summaries that `plot` is under, without any text after a colon.
function getChartContext(plot) {
  const context = [];
  for (let node = plot; node; node = node.parentElement) {
    let heading = node.previousElementSibling;
    while (heading && !heading.matches("h2, summary, .card > h3")) heading = heading.previousElementSibling;
    if (heading) context.unshift(heading.textContent.split(": ")[0]);
  }
  return [document.title, ...context];
}

// Joins the context and the title. Charts that share both are numbered.
function getFileName(plot) {
  const toStem = chart => [...getChartContext(chart), chart.dataset.title]
    .map(text => text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 48).replace(/^-|-$/g, "")).join("_").slice(-160);
  const stem = toStem(plot), index = [...document.querySelectorAll(".plot[data-title]")].filter(other => toStem(other) === stem).indexOf(plot);
  return index > 0 ? `${stem}_${index + 1}` : stem;
}

// Splits `text` into escaped lines that are at most `width` pixels wide at the font size `size`.
function wrapTitle(text, size, width) {
  const lines = [];
  for (const word of text.split(" ")) {
    if (lines.length && measureText(`${lines.at(-1)} ${word}`, size) <= width) lines.push(`${lines.pop()} ${word}`);
    else lines.push(word);
  }
  return lines.map(plain);
}

// Returns the chart with its current zoom, camera and visible series, at a size that does not depend on the window.
function buildExportFigure(plot, block) {
  const isTree = block.kind === "tree", width = isTree ? plot.offsetWidth : EXPORT_WIDTH, textWidth = width - 2 * TITLE_MARGIN;
  const hasIntervals = plot.data.some(trace => trace.error_y || (trace.fill === "toself" && trace.opacity));
  const notes = [block.note, hasIntervals && `${block.dots ? "Bars" : "Bands"} are 95% intervals.`].filter(Boolean).join(" ");
  const title = wrapTitle(block.title, TITLE_SIZE, textWidth);
  const subtitle = [getChartContext(plot).join(" · "), notes].filter(Boolean).flatMap(text => wrapTitle(text, FONT.size, textWidth));
  const titleHeight = 1.3 * TITLE_SIZE * title.length, headerHeight = 14 + titleHeight + 1.3 * FONT.size * subtitle.length;
  const { legend, height: legendHeight } = layOutLegend(block, width), { margin } = plot.layout;
  const height = Math.ceil(headerHeight + (isTree ? plot.offsetHeight : EXPORT_HEIGHT + legendHeight));
  const layout = {
    ...plot.layout, width, height, autosize: false, margin: { ...margin, ...(!isTree && { l: 70, r: 20, b: 56 }), t: headerHeight + margin.t },
    title: {
      text: title.join("<br>"), font: { size: TITLE_SIZE }, subtitle: { text: subtitle.join("<br>"), font: { size: FONT.size, color: "#566170" } },
      xref: "container", x: TITLE_MARGIN / width, xanchor: "left", yref: "container", y: 1 - (8 + TITLE_SIZE) / height, yanchor: "bottom",
    },
    ...(block.kind === "lines" && { legend, showlegend: true }),
  };
  return { data: plot.data.filter(trace => trace.visible !== "legendonly"), layout };
}

async function saveImage(plot, block, format) {
  if (!plot.data) await plot.draw();
  const chart = buildExportFigure(plot, block), { width, height } = chart.layout;
  await Plotly.downloadImage(chart, { format, width, height, filename: getFileName(plot), scale: format === "png" ? PNG_SCALE : 1 });
}

function addSaveButtons(caption, plot, block) {
  plot.dataset.title = block.title;
  const addButton = (text, action) => { element(caption, "button", { type: "button" }, text).onclick = action; };
  for (const format of block.kind === "space" ? ["png"] : ["png", "svg"]) addButton(format.toUpperCase(), () => saveImage(plot, block, format));
  addButton("CSV", () => saveFile(`${getFileName(plot)}.csv`, FIGURES[block.kind](block).rows.map(row => row.map(cell).join(",")).join("\n"), "text/csv"));
}
