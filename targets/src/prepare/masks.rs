//! Replaces the huge constants of attention masks, as the vendors' flows do or as the recipe asks.

use std::sync::Arc;

use driftscope_graph::op::{Binary, Compare, ConstantKind, Reduce};
use driftscope_graph::{Builder, DType, Graph, Node, Op, Origin, Tensor, ValueId};

use super::folded_constants;
use crate::settings::SettingsTable;
use crate::target::Target;
use crate::vendors::MaskRule;

/// A recipe's `mask_value` replaces values at or below this. Qualcomm's language models mask with it.
const MASK_THRESHOLD: f32 = -255.0;

/// A constant that the target's flow changes without telling the user.
#[derive(Clone, Debug)]
pub struct Replacement {
    pub origin: Arc<Origin>,
    pub from: f64,
    pub to: f64,
}

/// The flow's rule for a constant.
fn flow_rule(target: Target, node: &Node, kind: ConstantKind, is_folded: bool, settings: &SettingsTable) -> MaskRule {
    let tools = target.tools().filter(|_| target.float_type().is_none())?;
    // A number that is folded into a tensor is no operator's argument any more.
    let kind = if is_folded { ConstantKind::Stored } else { kind };
    (tools.rewrites.replaces)(kind, settings.of(&node.origin).activation(tools).bits)
}

pub fn replace(graph: &Graph, target: Target, settings: &SettingsTable) -> (Graph, Vec<Replacement>) {
    let (consumers, mut replaced) = (graph.consumers(), Vec::new());
    let folded = target.tools().map_or_else(|| vec![false; graph.len()], |tools| folded_constants(graph, tools));
    let rewritten = graph.rewrite(|rw, value| {
        let (node, mask_value) = (&graph[value], settings.of(&graph[value].origin).mask_value);
        let only_compared = consumers[value.index()].iter().all(|&reader| matches!(graph[reader].op, Op::Compare(_)));
        let result = match (&node.op, mask_value) {
            _ if !node.dtype.is_float() || only_compared => return rw.copy(value),
            (Op::Input, Some(mask_value)) => {
                let input = rw.copy_with(value, &[]);
                let (hidden, filler) = (
                    rw.compare_scalar(Compare::LessEqual, input, MASK_THRESHOLD.into()),
                    rw.scalar(node.dtype, mask_value),
                );
                rw.select(hidden, filler, input)
            }
            (&Op::Constant(ref tensor, kind), _) if kind != ConstantKind::Parameter && node.dtype != DType::F64 => {
                let is_folded =
                    node.name.is_none() && consumers[value.index()].iter().all(|reader| folded[reader.index()]);
                let (values, rule) = (tensor.values::<f32>(), flow_rule(target, node, kind, is_folded, settings));
                let by_recipe = |value: f32| mask_value.filter(|_| value <= MASK_THRESHOLD).map(|mask| mask as f32);
                let by_vendor = |value: f32| {
                    rule.filter(|(limit, _)| value.abs() >= *limit).map(|(_, bound)| bound.copysign(value))
                };
                let new = |value: f32| by_recipe(value).or_else(|| by_vendor(value));
                if values.iter().all(|&value| new(value).is_none()) {
                    return rw.copy(value);
                }
                let unasked = values
                    .iter()
                    .filter(|&&value| by_recipe(value).is_none())
                    .find_map(|&from| Some((from, by_vendor(from)?)));
                replaced.extend(unasked.map(|(from, to)| Replacement {
                    origin: node.origin.clone(),
                    from: from.into(),
                    to: to.into(),
                }));
                let changed = values.iter().map(|&value| new(value).unwrap_or(value)).collect();
                rw.add(Op::Constant(Tensor::new(tensor.shape(), changed).cast(node.dtype), kind), &[])
            }
            _ => return rw.copy(value),
        };
        rw.stand_for(value, result)
    });
    (rewritten, replaced)
}

/// How far below a row's least score Qualcomm's masked softmax puts the hidden ones.
const HIDDEN_BY: f64 = 20.0;

/// The scores where the mask is zero. No value of the mask reaches them, so it takes none of their range.
pub fn masked_scores(b: &mut Builder, scores: ValueId, mask: ValueId, axis: usize) -> ValueId {
    let least = b.reduce(Reduce::Min, scores, &[axis], true);
    let (hidden, is_visible) =
        (b.with_scalar(Binary::Add, least, -HIDDEN_BY), b.compare_scalar(Compare::Equal, mask, 0.0));
    b.select(is_visible, scores, hidden)
}

/// Turns each `softmax(scores + mask)` into Qualcomm's masked softmax.
pub fn masked_softmaxes(graph: &Graph) -> Graph {
    let is_score = |value: ValueId| {
        let mut sources = std::iter::successors(Some(value), |&step| graph[step].inputs.first().copied());
        let scales = |op: &Op| op.only_moves_data() || matches!(op, Op::Binary(Binary::Mul | Binary::Div));
        sources.find(|&step| !scales(&graph[step].op)).is_some_and(|step| matches!(graph[step].op, Op::MatMul))
    };
    graph.rewrite(|rw, value| {
        let masked = || {
            let Op::Softmax { axis, .. } = graph[value].op else { return None };
            let sum = &graph[graph.skip_identities(graph[value].inputs[0])];
            let (Op::Binary(Binary::Add), &[left, right]) = (&sum.op, &sum.inputs[..]) else { return None };
            let (scores, mask) = [(left, right), (right, left)].into_iter().find(|(scores, _)| is_score(*scores))?;
            (graph[scores].rank() == sum.rank()).then_some((scores, mask, axis))
        };
        let Some((scores, mask, axis)) = masked() else { return rw.copy(value) };
        let (scores, mask) = (rw.moved(scores), rw.moved(mask));
        let scores = masked_scores(rw, scores, mask, axis);
        let softmax = rw.copy_with(value, &[scores]);
        rw.stand_for(value, softmax)
    })
}
