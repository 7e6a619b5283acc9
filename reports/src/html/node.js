// The panel of the chosen node.

const captioned = (title, ...body) => element("figure", {}, element("figcaption", {}, title), ...body);
const label = (x, y, text, anchor = "middle") => shape("text", { x, y, "text-anchor": anchor }, text);
const canvas = (width, height, title, ...marks) =>
  shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": title }, ...marks);

function neighbourhood(stage, row) {
  const columns = [row.inputs.slice(0, 4), [row.node], row.readers.slice(0, 4)];
  const height = 44 * Math.max(...columns.map((names) => names.length));
  const middle = (column, at) => height / 2 + 44 * (at - (columns[column].length - 1) / 2);
  const box = (name, column, at) => {
    const [own, x, y] = [stage.byName.get(name), 250 * column + 2, middle(column, at)];
    const edge = column !== 1 && `M${column ? 452 : 202},${column ? height / 2 : y}L${column ? 502 : 252},${column ? y : height / 2}`;
    const frame = { x, y: y - 19, width: 200, height: 38, rx: 5, class: column === 1 ? "box chosen" : "box" };
    return [
      edge && shape("path", { d: edge, class: "edge" }),
      shape(
        "a",
        { href: fragment(name) },
        shape("title", {}, name),
        shape("rect", frame),
        shape("rect", { x: x + 4, y: y - 15, width: 10, height: 30, class: heat(own?.total) }),
        label(x + 20, y - 3, name.length > 26 ? "…" + name.slice(-25) : name, "start"),
        label(x + 20, y + 13, `${own?.op.slice(0, 16) ?? ""} · ${own?.total ?? ""}`, "start"),
      ),
    ];
  };
  const boxes = columns.flatMap((names, column) => names.flatMap((name, at) => box(name, column, at)));
  return captioned("What it reads, and what reads it, with their total SQNR", element("div", { class: "sideways neighbours" }, canvas(704, height, "neighbours", ...boxes)));
}

function histograms(row) {
  const [range, baseline, candidate] = row.detail;
  const [[low, high], width] = [range.map(real), 340 / baseline.length];
  const top = (count) => 100 - (88 * Math.log1p(count)) / Math.log1p(Math.max(1, ...baseline, ...candidate));
  const bars = baseline.map((count, bin) =>
    shape("rect", { x: bin * width, y: top(count), width, height: 100 - top(count), class: "grey" }),
  );
  const outline = candidate.map((count, bin) => `V${top(count)}h${width}`).join("");
  const limits = (row.encoding?.[4] ?? []).map((limit) => (340 * (real(limit) - low)) / (high - low));
  const ends = limits.filter((x) => x > -4 && x < 344).map((x) => shape("path", { d: `M${Math.min(339, Math.max(1, x))},0V100`, class: "limit" }));
  const marks = [...bars, shape("path", { d: "M0,100" + outline, class: "outline" }), ...ends];
  const title = "Values, log counts: baseline grey, candidate a line" + (ends.length ? ", range dashed" : "");
  return captioned(title, canvas(340, 116, title, ...marks, label(0, 114, range[0], "start"), label(340, 114, range[1], "end")));
}

function channels(row) {
  const [count, profile, , nonfinite] = row.detail.slice(3);
  const [width, run, worst] = [340 / profile.length, Math.ceil(count / 32), Math.min(...profile)];
  const floor = Math.max(worst + 30, 60);
  const bars = profile.map((db, at) => {
    if (nonfinite.includes(at)) {
      const whole = { x: at * width, y: 14, width: width - 1, height: 86, class: "alarm nonfinite" };
      const words = shape("title", {}, `from channel ${at * run}: infinite or NaN`);
      return shape("g", {}, words, shape("rect", whole), label((at + 0.5) * width, 11, "∞"));
    }
    const height = Math.max(2, (96 * (floor - db)) / (floor - Math.min(worst, 0)));
    const place = { x: at * width, y: 100 - height, width: width - 1, height, class: heat(db) };
    return shape("rect", place, shape("title", {}, `from channel ${at * run}: ${db} dB`));
  });
  const atWorst = nonfinite.length ? "∞ marks an infinity or a NaN" : `at worst ${worst < 199 ? worst + " dB" : "exact"}`;
  const title = `Error by channel: taller is worse, ${atWorst}`;
  return captioned(title, canvas(340, 116, title, ...bars, label(0, 114, "0", "start"), label(340, 114, String(count - 1), "end")));
}

function encodingOf(row) {
  const [bits, scales, scale, zero, range, source] = row.encoding;
  const count = row.shape.reduce((a, b) => a * b, row.stored ? 1 : data.samples);
  const widest = scales > 1 ? `${scales} scales, the largest` : "scale";
  const clipped = `${Number(((100 * row.clipped) / Math.max(count, 1)).toPrecision(3))}% clipped`;
  return `${bits} bits, ${widest} ${scale} (${word(source)}), zero point ${zero}, from ${range.join(" to ")}; ${clipped}`;
}

const ALIGNMENTS = {
  lowering: "the target made one from the other",
  values: "the same values, from tensors that are paired",
  topology: "the same place in the graph",
  name: "the dump names it",
  mapping: "the mapping file pairs them",
};

function facts(stage, row) {
  const rules = ($("#tuned") ?? $("#recipe"))?.textContent.split(/^\s*(?=\[\[rule\]\])/m).filter((text) => text.startsWith("[[rule]]")) ?? [];
  const rule = (number) => element("pre", {}, `# rule ${number}\n${(rules[number - 1] ?? "").replace(/^#.*/gm, "").trim()}`);
  const worst = ([index, baseline, candidate]) =>
    element("div", {}, `[${index.join(", ")}]: ${baseline} became ${candidate}`);
  const findings = data.findings.flatMap((own, at) =>
    own.target === stage.candidate && own.nodes.includes(row.node) ? [element("a", { href: `#finding-${at + 1}` }, `${at + 1} ${own.kind}`), " "] : [],
  );
  const entries = {
    findings,
    SQNR: [chip(row.local), " alone, ", chip(row.total), ` in total; largest error ${row.maxError}`],
    range: [`${row.min} to ${row.max} in the baseline, ${row.candidateMin} to ${row.candidateMax} in the candidate`],
    "NaN or infinite": row.nonfinite ? [String(row.nonfinite)] : [],
    encoding: row.encoding ? [encodingOf(row)] : [],
    "worst elements": row.detail?.[5].map(worst) ?? [],
    inside: row.steps.map(([name, db]) => element("div", {}, chip(db), " ", word(name))),
    aligned: [`with ${row.candidateNode}: ${ALIGNMENTS[row.alignedBy]}`, row.permutation && `, with its axes as [${row.permutation}]`],
    recipe: row.rules.length ? row.rules.map(rule) : ["no rule applies"],
  };
  const shown = Object.entries(entries).filter(([, parts]) => parts.length);
  return element("dl", {}, shown.flatMap(([name, parts]) => [element("dt", {}, name), element("dd", {}, parts)]));
}

function showNode(stage, name) {
  const row = stage.byName.get(name);
  const heading = element("h3", {}, name, row && element("span", { class: "muted" }, ` ${row.op} [${row.shape.join(", ")}] ${row.module}`));
  if (!row) return $("#node").replaceChildren(heading, element("p", {}, "This stage has no aligned tensor of that name."));
  const charts = row.detail ? [histograms(row), row.detail[4].length > 0 && channels(row)] : [];
  const source = row.source ? element("pre", { class: "source" }, row.source) : "";
  $("#node").replaceChildren(heading, source, neighbourhood(stage, row), element("div", { class: "columns" }, charts), facts(stage, row));
}
