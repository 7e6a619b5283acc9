// The table of all tensors. Only a page of rows is ever in the document.

const PAGE = 200;
const COLUMNS = [
  ["#", "order", (order) => String(order + 1)],
  ["node", "node", nodeLink],
  ["operator", "op", String],
  ["module", "module", String],
  ["local dB", "local", chip],
  ["total dB", "total", chip],
  ["largest error", "maxError", figure],
  ["min", "min", figure],
  ["max", "max", figure],
  ["NaN or inf", "nonfinite", String],
  ["clipped", "clipped", String],
];
const FILTERS = {
  everything: () => true,
  "computed tensors": (row) => !row.stored,
  "weights and constants": (row) => row.stored,
  "under 25 dB alone": (row) => !(row.local >= 25),
  "NaN or infinite": (row) => row.nonfinite > 0,
  clipped: (row) => row.clipped > 0,
};
const view = { stage: null, key: "order", direction: 1, shown: PAGE };

function compared(a, b) {
  const [left, right] = [a, b].map((row) => (Number.isNaN(row[view.key]) ? -Infinity : row[view.key]));
  return view.direction * (left < right ? -1 : left > right ? 1 : 0) || a.order - b.order;
}

function showTable(changes = {}) {
  Object.assign(view, { shown: PAGE }, changes);
  const terms = $("#search").value.toLowerCase().split(/\s+/);
  const matches = (row) => terms.every((term) => `${row.node} ${row.candidateNode} ${row.op} ${row.module}`.toLowerCase().includes(term));
  const rows = view.stage.rows.filter(FILTERS[$("#filter").value]).filter(matches).sort(compared);
  const cells = (row) => COLUMNS.map(([, key, show], at) => element("td", at > 3 ? { class: "figure" } : {}, show(row[key])));
  $("#rows tbody").replaceChildren(...rows.slice(0, view.shown).map((row) => element("tr", {}, cells(row))));
  $("#count").textContent = `${rows.length} of ${view.stage.rows.length} tensors in ${view.stage.name}`;
  $("#more").hidden = rows.length <= view.shown;
  const order = view.direction > 0 ? "ascending" : "descending";
  [...$("#rows thead tr").children].forEach((cell, at) => cell.setAttribute("aria-sort", COLUMNS[at][1] === view.key ? order : "none"));
}

function showUnaligned({ unaligned }) {
  $("#unaligned summary").textContent = `${unaligned.length} could not be aligned`;
  const line = ([name, side, reason]) => element("li", {}, element("code", {}, word(name)), ` (${side}): ${word(reason)}`);
  $("#unaligned ul").replaceChildren(...unaligned.map(line));
}

COLUMNS.forEach(([title, key], at) => {
  const button = element("button", {}, title);
  button.onclick = () => showTable({ key, direction: view.key === key ? -view.direction : 1 });
  $("#rows thead tr").append(element("th", at > 3 ? { class: "figure" } : {}, button));
});
$("#filter").append(...Object.keys(FILTERS).map((name) => element("option", {}, name)));
$("#search").oninput = $("#filter").onchange = () => showTable();
$("#more").onclick = () => showTable({ shown: view.shown + 5 * PAGE });
