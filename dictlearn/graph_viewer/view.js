// Assemble the page, and redraw it when the state changes. The elements that page.py wrote move to the end.
element(document.head, "style", {}, STYLE);
const main = document.querySelector("main"), root = element(main, "div");
main.querySelector("h1").after(root);
const answer = element(root, "p", { id: "answer" }), message = element(root, "p", { role: "alert" });
const columns = element(root, "div", { id: "columns" }), content = element(columns, "div"), panel = element(columns, "aside", { id: "panel" });
const showMessage = text => { message.textContent = text; };

const diagramView = element(element(content, "div", { class: "scroll" }), "div"), toolbar = element(content, "div", { class: "controls" });
const fileInput = element(toolbar, "input", { type: "file", accept: ".json,application/json", hidden: "" });
fileInput.onchange = () => { loadGroups(fileInput.files[0]); fileInput.value = ""; };
addButton(toolbar, "Actual size", ({ target }) => { target.textContent = diagramView.classList.toggle("actual-size") ? "Fit to the window" : "Actual size"; });
addButton(toolbar, "Save SVG", () => saveDiagram("svg"));
addButton(toolbar, "Save PNG", () => saveDiagram("png"));
addButton(toolbar, "Save groups", saveGroups);
addButton(toolbar, "Load groups", () => fileInput.click());
addButton(toolbar, "Pin the next 3 by influence", () => pinMostInfluential(3));
addButton(toolbar, "Clear pins", () => updateState({ supernodes: [], pinnedIds: [] }));
addButton(toolbar, "Reset", () => updateState({ supernodes: undefined, pinnedIds: undefined }));

element(content, "h2", {}, "All nodes");
element(content, "p", {}, "Click a node to inspect it. Shift-click to pin it, which adds it to the diagram.");
const searchInput = element(content, "input", { type: "search", "aria-label": "Search nodes", placeholder: "Search by name, block/index or token" });
const searchResults = element(content, "div", { id: "matches" });
searchInput.oninput = () => drawSearchResults(searchResults, searchInput.value);
buildOverview(element(content, "div", { id: "overview" }));
element(content, "p", { id: "overview-key" });
element(content, "h2", {}, "Pinned nodes and groups");
const groupsView = element(content, "div", { id: "pinned" });

function drawPage() {
  showMessage(loadState());
  const circuit = buildCircuit();
  answer.textContent = formatAnswer();
  drawDiagram(diagramView, circuit);
  drawOverview();
  drawSearchResults(searchResults, searchInput.value);
  drawPanel(panel);
  drawGroups(groupsView, circuit);
}

addEventListener("hashchange", drawPage);
addEventListener("keydown", event => { if (event.key === "Escape" && state.clickedId) updateState({ clickedId: null }); });
drawPage();
