// The table of all tensors. Only a page of rows is ever in the document.

const PAGE = 200;
const COLUMNS = [
  ["#", "order", (order) => String(order + 1)],
  ["node", "node", nodeLink],
  ["operator", "op", String],
  ["module", "module", String],
  ["local dB", "local", chip],
  ["total dB", "total", chip],
  ["largest error", "maxError", String],
  ["min", "min", String],
  ["max", "max", String],
  ["NaN or inf", "nonfinite", String],
  ["clipped", "clipped", String],
];
const FILTERS = {
  everything: () => true,
  "computed tensors": (row) => !row.stored,
  "weights and constants": (row) => row.stored,
  "under 25 dB alone": (row) => rank(row.local) < 25,
  "NaN or infinite": (row) => row.nonfinite > 0,
  clipped: (row) => row.clipped > 0,
};
// From this column on they are figures.
const FIRST_FIGURE = 4;
const aligned = (column) => (column >= FIRST_FIGURE ? { class: "figure" } : {});

function showTable(stage, { search, show, sort, order, rows: shown }) {
  const column = Math.max(0, COLUMNS.findIndex(([, key]) => key === sort));
  const value = (row) => (column >= FIRST_FIGURE ? rank(row[sort]) : row[COLUMNS[column][1]]);
  const direction = order === "descending" ? -1 : 1;
  const compared = (a, b) => direction * (value(a) < value(b) ? -1 : value(a) > value(b) ? 1 : 0) || a.order - b.order;
  const terms = search.toLowerCase().split(/\s+/);
  const matches = (row) => terms.every((term) => `${row.node} ${row.candidateNode} ${row.op} ${row.module}`.toLowerCase().includes(term));
  const filter = Object.hasOwn(FILTERS, show) ? show : "everything";
  const rows = stage.rows.filter(FILTERS[filter]).filter(matches).sort(compared);
  const cells = (row) => COLUMNS.map(([, key, show], at) => element("td", aligned(at), show(row[key])));
  $("#rows tbody").replaceChildren(...rows.slice(0, Number(shown) || PAGE).map((row) => element("tr", {}, cells(row))));
  $("#count").textContent = `${rows.length} of ${stage.rows.length} tensors in ${stage.name}`;
  $("#more").hidden = rows.length <= $("#rows tbody").children.length;
  [$("#search").value, $("#filter").value] = [search, filter];
  [...$("#rows thead tr").children].forEach((cell, at) => cell.setAttribute("aria-sort", at !== column ? "none" : direction > 0 ? "ascending" : "descending"));
}

function showUnaligned({ unaligned }) {
  $("#unaligned summary").textContent = `${unaligned.length} could not be aligned`;
  const line = ([name, side, reason]) => element("li", {}, element("code", {}, word(name)), ` (${side}): ${word(reason)}`);
  $("#unaligned ul").replaceChildren(...unaligned.map(line));
}

COLUMNS.forEach(([title, sort], at) => {
  const button = element("button", {}, title);
  button.onclick = () => adjust({ sort, order: view.sort === sort && view.order === "ascending" ? "descending" : "ascending" });
  $("#rows thead tr").append(element("th", aligned(at), button));
});
$("#filter").append(...Object.keys(FILTERS).map((name) => element("option", {}, name)));
$("#search").oninput = (event) => adjust({ search: event.target.value, rows: "" });
$("#filter").onchange = (event) => adjust({ show: event.target.value, rows: "" });
$("#more").onclick = () => adjust({ rows: String($("#rows tbody").children.length + 5 * PAGE) });
