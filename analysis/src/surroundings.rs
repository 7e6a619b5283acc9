//! Both sides' nodes around a finding, for the page to draw.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use driftscope_graph::{Encoding, Graph, Node, Op, OriginId, ValueId};
use driftscope_reference::Program;

use crate::figure;
use crate::lab::{Candidate, Measured};
use crate::lockstep::Row;
use crate::report::{Finding, GraphStep, Surroundings};

/// So many values are followed back on one side, the nearest first.
const MOST_VALUES: usize = 24;

/// The operators that a flow has decomposed. Each step of theirs is drawn as one, however it is lowered.
struct Decomposed(HashSet<OriginId>);

impl Decomposed {
    fn of(graph: &Graph) -> Self {
        Self(graph.nodes().filter(|(_, node)| node.step.is_some()).map(|(_, node)| node.origin.id).collect())
    }

    fn has(&self, node: &Node) -> bool {
        self.0.contains(&node.origin.id)
    }

    fn hides(&self, node: &Node) -> bool {
        self.has(node) && node.step.is_none() && node.name.is_none()
    }

    fn operator(&self, node: &Node) -> String {
        match node.step.as_ref().and_then(|label| label.rsplit('/').next()) {
            Some(step) => step.to_owned(),
            None if self.has(node) => node.origin.short_op().to_owned(),
            None => operator(node),
        }
    }
}

fn operator(node: &Node) -> String {
    match &node.op {
        Op::Quantize(_) => "quantize".to_owned(),
        Op::Dequantize(_) => "dequantize".to_owned(),
        Op::Rescale(_) => "rescale".to_owned(),
        Op::Table(_) => "table".to_owned(),
        Op::RoundTo(dtype) => format!("round to {dtype}"),
        _ => node.origin.short_op().to_owned(),
    }
}

fn result(node: &Node) -> String {
    let described = |own: &Encoding| match own.scales.len() {
        1 => format!("{} bits, scale {}", own.bits(), figure(own.scale())),
        scales => format!("{} bits, {scales} scales", own.bits()),
    };
    match &node.op {
        Op::Dequantize(encoding) => format!("from {}", described(encoding)),
        _ => node.encoding.as_deref().map_or(node.dtype.to_string(), described),
    }
}

/// The values that give `ends`, back to the tensors that are `aligned`. Only the nodes in `named` have their stored
/// operands, each just before its reader.
fn shown_values(
    (program, decomposed): (&Program, &Decomposed),
    ends: &[ValueId],
    aligned: &HashSet<ValueId>,
    named: [&str; 2],
) -> Vec<ValueId> {
    let graph = program.graph();
    let is_named = |value: ValueId| named.contains(&&*graph[value].origin.name);
    // Sizes and scalars are no nodes to a model's author.
    let is_tensor = |value: ValueId| graph[value].name.is_some() && graph[value].rank() != Some(0);
    // For each value, the one at whose place it stands.
    let mut places = BTreeMap::from_iter(ends.iter().map(|&end| (end, end)));
    let mut pending = VecDeque::from_iter(ends.iter().copied());
    let mut count = ends.len();
    while let Some(value) = pending.pop_front().filter(|_| count < MOST_VALUES) {
        let is_border = match program.is_fixed(value) {
            true => graph[value].name.is_some() && !is_named(value),
            false => aligned.contains(&value) && !ends.contains(&value),
        };
        for &input in graph[value].inputs.iter().filter(|_| !is_border) {
            let is_stored = program.is_fixed(input);
            let is_wanted = program.is_fixed(value) || is_named(value) || graph.behind(input).any(is_named);
            if (!is_stored || (is_wanted && graph.behind(input).any(is_tensor))) && !places.contains_key(&input) {
                places.insert(input, if is_stored { places[&value] } else { input });
                pending.push_back(input);
                count += usize::from(!decomposed.hides(&graph[input]));
            }
        }
    }
    let mut values = Vec::from_iter(places.keys().copied());
    values.sort_by_key(|value| places[value]);
    values
}

/// The values as steps. Those of the node `at_fault` are marked.
fn steps(graph: &Graph, decomposed: &Decomposed, values: Vec<ValueId>, at_fault: &str) -> Vec<GraphStep> {
    let (mut steps, mut places) = (Vec::<GraphStep>::new(), HashMap::<ValueId, Vec<usize>>::new());
    for value in values {
        let node = &graph[value];
        let inputs: BTreeSet<usize> = node.inputs.iter().filter_map(|own| places.get(own)).flatten().copied().collect();
        if decomposed.hides(node) {
            places.insert(value, Vec::from_iter(inputs));
            continue;
        }
        let op = decomposed.operator(node);
        let continues = |&at: &usize| {
            at + 1 == steps.len()
                && steps[at].node == node.origin.name
                && (steps[at].op == op || (matches!(node.op, Op::Identity) && !decomposed.has(node)))
        };
        let place = inputs.iter().copied().find(continues).unwrap_or(steps.len());
        if place == steps.len() {
            let (name, is_at_fault) = (node.origin.name.clone(), node.origin.name == at_fault);
            steps.push(GraphStep { node: name, op, result: String::new(), inputs: Vec::new(), is_at_fault });
        }
        let step = &mut steps[place];
        step.result = result(node);
        step.inputs.extend(inputs.into_iter().filter(|&input| input != place));
        step.inputs.sort_unstable();
        step.inputs.dedup();
        places.insert(value, vec![place]);
    }
    steps
}

/// The first computed tensor with a row among `from` and what follows from them.
fn next_row<'a>(rows: &HashMap<ValueId, &'a Row>, consumers: &[Vec<ValueId>], from: Vec<ValueId>) -> Option<&'a Row> {
    let mut pending = BTreeSet::from_iter(from);
    while let Some(value) = pending.pop_first() {
        if let Some(row) = rows.get(&value) {
            return Some(row);
        }
        pending.extend(&consumers[value.index()]);
    }
    None
}

pub fn add_surroundings<'f>(measured: Measured, findings: impl Iterator<Item = &'f mut Finding>) {
    let (baseline, consumers) = (&measured.baseline.program, measured.baseline.graph().consumers());
    let computed = measured.measurement.rows.iter().filter(|row| !baseline.is_fixed(row.pair.baseline));
    let rows: HashMap<ValueId, &Row> = computed.map(|row| (row.pair.baseline, row)).collect();
    let (own_aligned, other_aligned) = rows.values().map(|row| (row.pair.baseline, row.pair.candidate)).unzip();
    let mut by_origin = HashMap::<&str, Vec<ValueId>>::new();
    for (value, node) in baseline.graph().nodes() {
        by_origin.entry(&node.origin.name).or_default().push(value);
    }
    let candidate = match measured.candidate {
        Candidate::Graph(program, _) => Some((program, Decomposed::of(program.graph()))),
        Candidate::Dump(_) => None,
    };
    let baseline_steps = Decomposed::of(baseline.graph());
    for finding in findings {
        let own = by_origin.get(&*finding.node).cloned().unwrap_or_default();
        let by_candidate = || {
            rows.values()
                .copied()
                .filter(|row| row.candidate_name == finding.candidate_node)
                .min_by_key(|row| row.pair.baseline)
        };
        let Some(row) = next_row(&rows, &consumers, own).or_else(by_candidate) else { continue };
        let next = next_row(&rows, &consumers, consumers[row.pair.baseline.index()].clone());
        let (own_ends, other_ends): (Vec<_>, Vec<_>) =
            [row].into_iter().chain(next).map(|row| (row.pair.baseline, row.pair.candidate)).unzip();
        let side = |(program, decomposed): (&Program, &Decomposed),
                    ends: &[ValueId],
                    aligned: &HashSet<ValueId>,
                    at_fault: &str| {
            let values = shown_values((program, decomposed), ends, aligned, [&finding.node, &finding.candidate_node]);
            steps(program.graph(), decomposed, values, at_fault)
        };
        finding.surroundings = Some(Surroundings {
            tensor: baseline.graph()[row.pair.baseline].label().to_owned(),
            baseline: side((baseline, &baseline_steps), &own_ends, &own_aligned, &finding.node),
            candidate: match &candidate {
                Some((program, decomposed)) => {
                    side((program, decomposed), &other_ends, &other_aligned, &finding.candidate_node)
                }
                None => Vec::new(),
            },
        });
    }
}
