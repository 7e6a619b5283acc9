//! What an output is, as far as the graph tells.

use std::collections::BTreeSet;

use driftscope_graph::op::{Binary, Pool, PoolKind, Reduce, SoftmaxKind, Unary};
use driftscope_graph::{DType, Graph, Op, ValueId};

use crate::Roles;
use crate::report::OutputKind;

/// What decides an output's meaning lies within so many nodes of it.
const LONGEST_TAIL: usize = 64;
/// A larger constant is not read to see whether it is one value throughout.
const LARGEST_FILL: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Meaning {
    pub kind: OutputKind,
    pub(crate) is_channels_first: bool,
    /// Whether it is joined from parts, so that its values may show it to be boxes beside scores.
    pub(crate) may_be_boxes: bool,
    /// Whether no real number that the model computes goes into it, so that nothing excuses a difference.
    pub(crate) is_exact: bool,
    /// Constants that it is masked or padded with.
    pub(crate) fills: Vec<f32>,
}

pub(crate) fn only_converts(op: &Op) -> bool {
    matches!(op, Op::Identity | Op::Cast(_) | Op::RoundTo(_) | Op::Quantize(_) | Op::Dequantize(_))
}

/// The nodes from `value` back, the last first, by way of the operands that `sources` gives.
pub(crate) fn walk<'a>(value: ValueId, sources: impl Fn(ValueId) -> &'a [ValueId]) -> Vec<ValueId> {
    let (mut pending, mut found) = (BTreeSet::from([value]), Vec::new());
    while let Some(next) = pending.pop_last().filter(|_| found.len() < LONGEST_TAIL) {
        pending.extend(sources(next));
        found.push(next);
    }
    found
}

/// The operands whose elements a node hands on.
fn handed_on(graph: &Graph, value: ValueId) -> &[ValueId] {
    let inputs = &graph[value].inputs[..];
    match &graph[value].op {
        Op::Where | Op::Choose => &inputs[1..],
        Op::Concat { .. } => inputs,
        Op::Scatter { combine: None, .. } => &inputs[..2],
        op if op.only_moves_data() || only_converts(op) => &inputs[..1],
        _ => &[],
    }
}

/// The one value that a constant has throughout.
fn uniform(graph: &Graph, value: ValueId) -> Option<f32> {
    let source = graph.behind(value).find(|&step| handed_on(graph, step).len() != 1)?;
    let values = graph[source].constant().filter(|tensor| tensor.len() <= LARGEST_FILL)?.values::<f32>();
    values.first().copied().filter(|first| values.iter().all(|other| other == first))
}

/// The node that gives a value its nature, behind conversions, masks, biases and a temperature.
fn head(graph: &Graph, roles: &Roles, mut value: ValueId) -> ValueId {
    loop {
        let node = &graph[value];
        let is_trimming = |&operand: &ValueId| !roles.is_computed(operand) || is_mask(graph, roles, operand);
        let others = |operands: &[ValueId]| Vec::from_iter(operands.iter().copied().filter(|own| !is_trimming(own)));
        let sources = match &node.op {
            Op::Where => others(&node.inputs[1..]),
            Op::Binary(Binary::Add) => others(&node.inputs),
            Op::Binary(Binary::Mul | Binary::Div) if uniform(graph, node.inputs[1]).is_some() => vec![node.inputs[0]],
            Op::Reshape | Op::Slice { .. } | Op::Gather { .. } | Op::Pad(_) => vec![node.inputs[0]],
            Op::Softmax { kind: SoftmaxKind::Log, .. } => vec![node.inputs[0]],
            op if only_converts(op) => vec![node.inputs[0]],
            _ => Vec::new(),
        };
        let [source] = sources[..] else { return value };
        value = source;
    }
}

/// A choice between two constants.
fn is_mask(graph: &Graph, roles: &Roles, value: ValueId) -> bool {
    let node = &graph[graph.skip_identities(value)];
    matches!(node.op, Op::Where) && node.inputs[1..].iter().all(|&branch| !roles.is_computed(branch))
}

/// Whether a value comes from a linear layer with several classes, but for masks and a temperature.
pub fn is_logits(graph: &Graph, roles: &Roles, value: ValueId) -> bool {
    let layer = &graph[head(graph, roles, value)];
    let classes = layer.rank().and_then(|rank| layer.size(rank.checked_sub(1)?));
    matches!(layer.op, Op::Linear | Op::MatMul) && classes != Some(1) && roles.is_computed(value)
}

/// Whether a node divides its first operand by something that is summed from it, or multiplies by the inverse.
fn normalises(graph: &Graph, value: ValueId) -> bool {
    const STEPS: usize = 10;
    let (Op::Binary(Binary::Div | Binary::Mul), &[vector, length]) = (&graph[value].op, &graph[value].inputs[..])
    else {
        return false;
    };
    let vector = graph.skip_identities(vector);
    let steps: Vec<ValueId> = graph.behind(length).take(STEPS).take_while(|&step| step != vector).collect();
    let has = |test: fn(&Op) -> bool| steps.iter().any(|&step| test(&graph[step].op));
    steps.len() < STEPS
        && has(|op| matches!(op, Op::Reduce { kind: Reduce::Sum, .. }))
        && has(|op| matches!(op, Op::Unary(Unary::Sqrt | Unary::Rsqrt | Unary::Pow(0.5))))
}

pub(crate) fn is_real(graph: &Graph, value: ValueId) -> bool {
    graph[value].dtype.is_float() || graph[value].encoding.is_some()
}

/// Whether an integer measures something, as a pixel or a count does, and is no name for something.
fn is_quantity(graph: &Graph, roles: &Roles, value: ValueId) -> bool {
    let decides = |op: &Op| {
        matches!(op, Op::Compare(_) | Op::ArgExtreme { .. } | Op::ArgSort { .. } | Op::NonZero | Op::Size { .. })
            || matches!(op, Op::Pool(Pool { kind: PoolKind::ArgMax, .. }))
    };
    let sources = |step: ValueId| if decides(&graph[step].op) { &[] } else { &graph[step].inputs[..] };
    walk(value, sources).into_iter().filter(|&step| roles.is_computed(step)).any(|step| {
        is_real(graph, step)
            || matches!(graph[step].op, Op::IntProduct(_) | Op::Rescale(_) | Op::Table(_))
            || matches!(graph[step].op, Op::Reduce { kind: Reduce::Sum, .. } if graph[step].dtype != DType::Bool)
    })
}

fn inferred(graph: &Graph, roles: &Roles, value: ValueId) -> OutputKind {
    // Masks and ids are often handed out as floats.
    let source = graph.behind(value).find(|&step| handed_on(graph, step).len() != 1).unwrap_or(value);
    let node = &graph[source];
    match node.op {
        _ if node.dtype == DType::Bool || graph[value].dtype == DType::Bool => OutputKind::Mask,
        Op::ArgExtreme { .. } if node.rank() > Some(3) => OutputKind::Mask,
        _ if !is_real(graph, source) && !is_quantity(graph, roles, source) => OutputKind::Ids,
        _ if !is_real(graph, value) && !roles.is_computed(value) => OutputKind::Ids,
        _ if !is_real(graph, value) => OutputKind::Values,
        Op::Softmax { kind: SoftmaxKind::Plain | SoftmaxKind::Guarded, .. } => OutputKind::Probabilities,
        Op::Unary(Unary::Sigmoid) => OutputKind::Probabilities,
        Op::Norm(_) => OutputKind::Embeddings,
        _ if normalises(graph, source) => OutputKind::Embeddings,
        _ if is_logits(graph, roles, value) => OutputKind::Logits,
        _ => OutputKind::Values,
    }
}

impl Meaning {
    /// `given` overrules the kind that is inferred.
    pub fn new(graph: &Graph, roles: &Roles, value: ValueId, given: Option<OutputKind>) -> Self {
        let steps = walk(value, |step| handed_on(graph, step));
        let fills_of = |&step: &ValueId| match graph[step].op {
            Op::Pad(_) => &graph[step].inputs[2..],
            Op::Where | Op::Concat { .. } | Op::Scatter { .. } => handed_on(graph, step),
            _ => &[],
        };
        let fills = steps.iter().flat_map(fills_of).filter_map(|&operand| uniform(graph, operand));
        // Where there are only constants to choose from, they are the signal.
        let has_signal =
            steps.iter().any(|&step| handed_on(graph, step).is_empty() && graph[step].constant().is_none());
        let kind = given.unwrap_or_else(|| inferred(graph, roles, value));
        let is_joined = steps.iter().any(|&step| matches!(graph[step].op, Op::Concat { .. } | Op::Scatter { .. }));
        Self {
            kind,
            is_channels_first: roles.is_channels_first(value),
            may_be_boxes: kind == OutputKind::Boxes || (given.is_none() && kind == OutputKind::Values && is_joined),
            is_exact: !roles.is_computed(value),
            fills: fills.filter(|&fill| has_signal && fill != 0.0).collect(),
        }
    }

    pub fn of_kind(kind: OutputKind) -> Self {
        Self { kind, is_channels_first: false, may_be_boxes: false, is_exact: false, fills: Vec::new() }
    }

    /// The axis of its classes or channels.
    pub(crate) fn channel_axis(&self, rank: usize) -> Option<usize> {
        rank.checked_sub(1).map(|last| if self.is_channels_first { last.min(1) } else { last })
    }
}
