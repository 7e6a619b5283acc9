// The tree of modules.

const worse = (a, b) => (rank(b) < rank(a) ? b : a);
const pathOf = (row) => (row.module ? row.module.split(".") : []);

function moduleTree(rows) {
  const branch = () => ({ worst: "exact", modules: new Map(), rows: [] });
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

function showTree(stage) {
  $("#tree").replaceChildren();
  branches((tree = moduleTree(stage.rows)), $("#tree"));
}

function markInTree(row) {
  $("#tree .chosen")?.classList.remove("chosen");
  if (!row) return;
  pathOf(row).reduce((parent, part) => (parent.modules.get(part).open(), parent.modules.get(part)), tree);
  row.leaf.classList.add("chosen");
  $("#tree").scrollTop = row.leaf.offsetTop - $("#tree").clientHeight / 2;
}
