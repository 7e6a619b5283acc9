// The URL's fragment holds the whole view, so that reloading, going back and sharing give the same one.

const finalStage = (candidate) => data.stages.findIndex((stage) => stage.isFinal && stage.candidate === candidate);
const firstStage = [finalStage(data.findings[0]?.target), data.stages.findIndex((stage) => stage.isFinal), 0];
// `at` is the part of the page that a link led to.
const DEFAULTS = {
  stage: String(firstStage.find((index) => index >= 0)),
  node: "",
  search: "",
  show: "everything",
  sort: "order",
  order: "ascending",
  rows: "",
  at: "",
};
const TABLE_KEYS = ["stage", "search", "show", "sort", "order", "rows"];
let view = {};

// What a fragment sets. `on` names a stage by its candidate, and a bare word is an element's id.
function settingsOf(hash) {
  if (!hash.includes("=")) return { at: hash.slice(1) };
  const { on, ...settings } = Object.fromEntries(new URLSearchParams(hash.slice(1)));
  if (finalStage(on) >= 0) settings.stage ??= String(finalStage(on));
  return settings;
}

function address() {
  const set = Object.keys(DEFAULTS).filter((key) => view[key] !== DEFAULTS[key]);
  return "#" + new URLSearchParams(set.map((key) => [key, view[key]]));
}

function firstNode(stage) {
  const found = data.findings.find((own) => own.target === stage.candidate && stage.byName.has(own.nodes[0]));
  return found?.nodes[0] ?? stage.rows.reduce((worst, row) => (rank(worst.local) <= rank(row.local) ? worst : row), stage.rows[0])?.node;
}

function show(next) {
  const before = view;
  view = { ...next, stage: /^\d+$/.test(next.stage) && data.stages[next.stage] ? next.stage : DEFAULTS.stage };
  if (!data.stages[view.stage]) return;
  const [stage, isChanged] = [loaded(data.stages[view.stage]), (key) => view[key] !== before[key]];
  if (isChanged("stage")) {
    $("#stage").value = view.stage;
    showTree(stage);
    showUnaligned(stage);
  }
  if (TABLE_KEYS.some(isChanged)) showTable(stage, view);
  const name = view.node || firstNode(stage);
  if (name !== undefined && (isChanged("stage") || isChanged("node"))) {
    showNode(stage, name);
    markInTree(stage.byName.get(name));
  }
}

// Scrolls to where the view points, and takes the keyboard there.
function reveal() {
  const place = view.at ? document.getElementById(view.at) : (view.node || view.stage !== DEFAULTS.stage) && $("#node");
  if (!place) return;
  if (place.matches("details")) place.open = true;
  if (!place.hasAttribute("tabindex")) place.tabIndex = -1;
  place.scrollIntoView();
  place.focus({ preventScroll: true });
}

// A control changes the view in place.
function adjust(settings) {
  show({ ...view, ...settings });
  history.replaceState({}, "", address());
}

// A link makes a step that Back undoes.
function go(settings) {
  const before = address();
  show({ ...view, at: "node" in settings ? "" : "node", ...settings });
  if (address() !== before) history.pushState({}, "", address());
  reveal();
}

// The tensor whose point is nearest to a click. Where lines lie on each other, the chosen stage's is meant.
function pick(chart, event) {
  const click = new DOMPoint(event.clientX, event.clientY).matrixTransform(event.currentTarget.getScreenCTM().inverse());
  const distance = ([[x, y], [stage]]) => Math.hypot(x - click.x, y - click.y) - (String(stage) === view.stage ? 0.01 : 0);
  const [, [stage, row]] = JSON.parse(chart.dataset.tensors).reduce((a, b) => (distance(a) < distance(b) ? a : b));
  go({ stage: String(stage), node: loaded(data.stages[stage]).rows[row].node });
}

for (const chart of document.querySelectorAll("[data-tensors]")) chart.querySelector("svg").onclick = (event) => pick(chart, event);

for (const box of document.querySelectorAll(".copyable")) {
  const button = element("button", {}, "Copy");
  button.onclick = () => {
    getSelection().selectAllChildren(box.firstChild);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  box.append(button);
}

$("#stage").append(...data.stages.map((stage, value) => element("option", { value }, stage.name)));
$("#stage").onchange = (event) => adjust({ stage: event.target.value });
addEventListener("click", (event) => {
  const hash = event.target.closest("a")?.getAttribute("href");
  if (!hash?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(settingsOf(hash));
});
// The browser restores the scrolling of an entry that it has seen. One with no state was typed.
addEventListener("popstate", (event) => {
  show({ ...DEFAULTS, ...settingsOf(location.hash) });
  if (!event.state) reveal();
});
addEventListener("beforeprint", () => document.querySelectorAll(".finding").forEach((finding) => (finding.open = true)));
show({ ...DEFAULTS, ...settingsOf(location.hash) });
if (!history.state) reveal();
history.replaceState({}, "");
