// The embedded figures as objects, and helpers that write only text.

const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const word = (index) => data.words[index];
// Figures stay the text that the terminal prints, and are read only to be ordered or placed.
const real = (text) => ({ exact: Infinity, inf: Infinity, "-inf": -Infinity })[text] ?? Number(text);

const FIELDS = [
  [["node", "candidateNode", "op", "module", "source", "alignedBy"], word],
  [["total", "local", "maxError", "min", "max", "candidateMin", "candidateMax"], String],
  [["nonfinite", "clipped", "masked", "stored"], Number],
];

function unpacked(packed, order) {
  const [shape, inputs, encoding, permutation, rules, steps, detail] = packed.slice(FIELDS.length);
  const row = { order, shape, inputs: inputs.map(word), readers: [], encoding, permutation, rules, steps, detail };
  FIELDS.forEach(([names, read], group) => names.forEach((name, at) => (row[name] = read(packed[group][at]))));
  return row;
}

// A stage is unpacked when it is first shown.
function loaded(stage) {
  if (!stage.byName) {
    stage.rows = stage.rows.map(unpacked);
    stage.byName = new Map(stage.rows.map((row) => [row.node, row]));
    for (const row of stage.rows) row.inputs.forEach((input) => stage.byName.get(input)?.readers.push(row.node));
  }
  return stage;
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== false && child != null));
  return node;
}

const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const heat = (db) => "heat" + [45, 35, 25, 15, 6].filter((step) => !(real(db) >= step)).length;
const chip = (db) => element("span", { class: "chip " + heat(db) }, db);
const rank = (figure) => (Number.isNaN(real(figure)) ? -Infinity : real(figure));
const fragment = (name) => "#node=" + encodeURIComponent(name.toWellFormed());
const nodeLink = (name) => element("a", { href: fragment(name) }, name);
