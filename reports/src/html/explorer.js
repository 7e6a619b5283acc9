// The tree of modules, and the URL fragment that ties all the views together.

const worse = (a, b) => (Number.isNaN(b) ? -Infinity : Math.min(a, b));
const pathOf = (row) => (row.module ? row.module.split(".") : []);

function moduleTree(rows) {
  const branch = () => ({ worst: Infinity, modules: new Map(), rows: [] });
  const root = branch();
  for (const row of rows) {
    let at = root;
    for (const part of pathOf(row)) {
      at = at.modules.get(part) ?? at.modules.set(part, branch()).get(part);
      at.worst = worse(at.worst, row.local);
    }
    at.rows.push(row);
  }
  return root;
}

// A module's entries are made when it is first opened.
function branches(parent, holder) {
  const entry = ([name, module]) => {
    const details = element("details", {}, element("summary", {}, chip(module.worst), " ", name));
    module.open = () => {
      if (details.children.length === 1) branches(module, details);
      details.open = true;
    };
    details.ontoggle = () => details.open && module.open();
    return details;
  };
  const leaf = (row) => (row.leaf = element("div", {}, chip(row.local), " ", nodeLink(row.node)));
  filled(holder, {}, [[...parent.modules].map(entry), parent.rows.map(leaf)]);
}

let tree;
let chosen;

function choose(name) {
  chosen = name;
  showNode(view.stage, name);
  $("#tree .chosen")?.classList.remove("chosen");
  const row = view.stage.byName.get(name);
  if (!row) return;
  pathOf(row).reduce((parent, part) => (parent.modules.get(part).open(), parent.modules.get(part)), tree);
  row.leaf.classList.add("chosen");
  $("#tree").scrollTop = row.leaf.offsetTop - 200;
}

function showStage(index) {
  const stage = data.stages[index];
  if (!stage || stage === view.stage) return;
  $("#stage").value = index;
  showTable({ stage: loaded(stage) });
  showUnaligned(stage);
  $("#tree").replaceChildren();
  branches((tree = moduleTree(stage.rows)), $("#tree"));
  const worst = stage.rows.reduce((worst, row) => (worst.local <= row.local ? worst : row), stage.rows[0]);
  const name = [chosen, data.findings[0]?.nodes[0], worst?.node].find((name) => stage.byName.has(name));
  if (name !== undefined) choose(name);
}

const finalStage = (candidate) => data.stages.findIndex((stage) => stage.isFinal && stage.candidate === candidate);

function follow(hash) {
  const wanted = new URLSearchParams(hash.slice(1));
  showStage(wanted.has("stage") ? Number(wanted.get("stage")) : finalStage(wanted.get("on")));
  if (wanted.has("node") && view.stage) choose(wanted.get("node"));
  if (wanted.has("node") || wanted.has("stage")) {
    $("#model").scrollIntoView();
    $("#node").focus({ preventScroll: true });
  }
  if (/^#finding-\d+$/.test(hash)) $(hash)?.setAttribute("open", "");
}

for (const plot of document.querySelectorAll(".depth figure")) {
  const [left, right, width] = plot.dataset.plot.split(" ").map(Number);
  plot.querySelector("svg").onclick = (event) => {
    const frame = event.currentTarget.getBoundingClientRect();
    const rows = view.stage.rows.filter((row) => !row.stored);
    const at = (rows.length * (((event.clientX - frame.left) * width) / frame.width - left)) / (right - left);
    // A pixel may hold several nodes, of which the worst is meant.
    const near = rows.filter((_, index) => Math.abs(index + 0.5 - at) <= Math.max(0.5, rows.length / 300));
    if (near.length) location.hash = fragment(near.reduce((a, b) => (a.local <= b.local ? a : b)).node);
  };
}

for (const box of document.querySelectorAll(".copyable")) {
  const button = element("button", {}, "Copy");
  button.onclick = () => {
    getSelection().selectAllChildren(box.firstChild);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  box.append(button);
}

$("#stage").append(...data.stages.map((stage, value) => element("option", { value }, stage.name)));
$("#stage").onchange = (event) => showStage(Number(event.target.value));
addEventListener("hashchange", () => follow(location.hash));
// A link to the fragment that is there already fires no event.
addEventListener("click", (event) => event.target.closest("a")?.getAttribute("href") === location.hash && follow(location.hash));
addEventListener("beforeprint", () => document.querySelectorAll(".finding").forEach((finding) => (finding.open = true)));
showStage([finalStage(data.findings[0]?.target), data.stages.findIndex((stage) => stage.isFinal)].find((index) => index >= 0));
follow(location.hash);
