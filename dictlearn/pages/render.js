// XML forbids most control characters and HTML hides them, so they become Unicode's pictures of them.
const showControls = text => String(text).toWellFormed().replace(/[\ufffe\uffff]/g, "\ufffd")
  .replace(/[\0-\x08\x0b-\x1f]/g, character => String.fromCharCode(0x2400 + character.charCodeAt(0)));
const escapeControls = text => showControls(text).replaceAll("\n", "⏎").replaceAll("\t", "␉");

function element(parent, tag, attributes = {}, text) {
  const made = parent instanceof SVGElement || tag === "svg" ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, made instanceof SVGElement ? showControls(value) : value);
  if (text !== undefined) made.textContent = tag === "script" ? text : showControls(text ?? "");
  return parent.appendChild(made);
}

function shown(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return value ?? "–";
  return formatNumber(value, 3);
}

// Rounds to `digits` significant digits, but keeps every integer digit. Adding 0 converts -0 to 0.
function formatNumber(value, digits) {
  if (Number.isInteger(value) || Math.abs(value) >= 10 ** (digits - 1)) return (value + 0).toLocaleString("en", { maximumFractionDigits: 0 });
  return String(+value.toPrecision(digits));
}

const BLOCKS = {
  lines: figure, heat: figure, space: figure, tree: figure,
  card: (parent, block) => render(element(parent, "section", { class: "card" }), block.blocks),
  terms(parent, block) {
    const list = element(parent, "dl");
    for (const [term, meaning] of Object.entries(block.terms)) { element(list, "dt", {}, term); element(list, "dd", {}, meaning); }
  },
  text: (parent, block) => element(parent, "p", {}, block.text),
  row: (parent, block) => render(element(parent, "div", { class: "row" }), block.blocks),
  heading(parent, block) {
    const nav = document.querySelector("nav"), heading = element(parent, "h" + block.level, {}, block.text);
    if (block.level !== 2) return;
    heading.id = "section-" + nav.children.length;
    element(nav, "a", { href: "#" + heading.id }, block.text);
  },
  bullets(parent, block) {
    const list = element(parent, "ul");
    for (const item of block.items) element(list, "li", {}, item);
  },
  table(parent, block) {
    const table = element(element(parent, "div", { class: "scroll" }), "table"), head = element(table, "tr");
    for (const name of block.head) element(head, "th", {}, name);
    for (const row of block.rows) {
      const line = element(table, "tr");
      for (const cell of row) {
        if (!(cell instanceof Object)) element(line, "td", {}, shown(cell));
        else element(element(line, "td"), "a", { href: "#" + cell.anchor }, cell.text);
      }
    }
  },
  tokens(parent, block) {
    const box = element(parent, "div", { class: "tokens" });
    block.pieces.forEach((piece, i) => {
      const span = element(box, "span", {}, piece.replaceAll("\n", block.inline ? "⏎" : "⏎\n")), value = block.values[i];
      if (!value) return;
      span.style.background = `rgb(255 140 0 / ${Math.min(1, 0.1 + 0.8 * value / block.scale)})`;
      span.title = "activation " + shown(value);
    });
  },
  folded(parent, block) {
    const details = element(parent, "details");
    element(details, "summary", {}, block.summary);
    const body = element(details, "div"), fill = () => body.children.length || render(body, block.blocks);
    details.addEventListener("toggle", fill);
    if ((details.open = block.shown)) fill();
  },
};

function render(parent, blocks) {
  for (const block of blocks) BLOCKS[block.kind](parent, block);
}

render(document.querySelector("main"), JSON.parse(document.getElementById("blocks").textContent));
