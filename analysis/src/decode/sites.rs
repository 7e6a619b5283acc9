//! Finds the attentions of a graph, whether whole or spelled out, and reads what each one sees in a run.

use std::collections::{HashSet, VecDeque};

use driftscope_graph::op::{Binary, Unary};
use driftscope_graph::{DType, Graph, Op, Tensor, ValueId, broadcast_shape};
use driftscope_reference::{Run, compute};

/// A mask value at or below this hides its position.
const HIDDEN: f32 = -10.0;

#[derive(Clone, Debug)]
pub struct Site {
    /// Query, key and value.
    pub operands: [ValueId; 3],
    form: Form,
    pub output: ValueId,
}

#[derive(Clone, Debug)]
enum Form {
    Whole {
        mask: Option<ValueId>,
        scale: Option<f64>,
    },
    /// The product of query and transposed key, and what the softmax gets of it.
    Spelled {
        scores: ValueId,
        masked: ValueId,
    },
}

/// One attention in one run. Each tensor is `[heads, rows or slots, width]`, with a key head for each query head,
/// and without the constant factors that some graphs put on the query and the key.
pub struct View {
    pub query: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    /// By row and slot.
    pub visible: Vec<Vec<bool>>,
    pub scale: f64,
}

/// Whether a node hands its operands' values on, at most moved or coded.
pub fn carries(op: &Op) -> bool {
    op.only_moves_data() || matches!(op, Op::Cast(_) | Op::Quantize(_) | Op::Dequantize(_) | Op::RoundTo(_))
}

/// The nearest value that `is_goal` holds for, by steps that `next` gives.
pub fn nearest(
    start: ValueId,
    next: impl Fn(ValueId) -> Vec<ValueId>,
    is_goal: impl Fn(ValueId) -> bool,
) -> Option<ValueId> {
    let (mut pending, mut seen) = (VecDeque::from([start]), HashSet::new());
    while let Some(value) = pending.pop_front() {
        if is_goal(value) {
            return Some(value);
        }
        pending.extend(next(value).into_iter().filter(|&step| seen.insert(step)));
    }
    None
}

/// The constant that an operand was last multiplied by, or 1.
fn factor_of(graph: &Graph, operand: ValueId) -> f64 {
    let mut steps = std::iter::successors(Some(&graph[operand]), |node| Some(&graph[*node.inputs.first()?]));
    let last = steps.find(|node| !carries(&node.op) || matches!(node.op, Op::Concat { .. } | Op::Scatter { .. }));
    // A factor on integers is the scale of a quantized cache.
    let number = |node: &driftscope_graph::Node| {
        let source = &graph[graph.skip_identities(*node.inputs.first()?)];
        let is_coded = matches!(source.op, Op::Cast(_)) && !graph[source.inputs[0]].dtype.is_float();
        graph[graph.skip_identities(*node.inputs.get(1)?)].scalar().filter(|_| !is_coded)
    };
    match last.map(|node| (&node.op, number(node))) {
        Some((Op::Binary(Binary::Mul), Some(number))) => number,
        Some((Op::Binary(Binary::Div), Some(number))) => 1.0 / number,
        _ => 1.0,
    }
}

impl Site {
    /// In the order in which they run.
    pub fn all(graph: &Graph) -> Vec<Self> {
        let (consumers, is_product) = (graph.consumers(), |value: ValueId| matches!(graph[value].op, Op::MatMul));
        let site = |(value, node): (ValueId, &driftscope_graph::Node)| match node.op {
            Op::Attention { scale } => {
                let (operands, mask) = ([0, 1, 2].map(|at| node.inputs[at]), node.inputs.get(3).copied());
                Some(Self { operands, form: Form::Whole { mask, scale }, output: value })
            }
            Op::Softmax { .. } => {
                let adjusts = |step: ValueId| {
                    carries(&graph[step].op) || matches!(graph[step].op, Op::Binary(_) | Op::Unary(Unary::Tanh))
                };
                let scores = nearest(
                    node.inputs[0],
                    |step| graph[step].inputs.iter().copied().filter(|_| adjusts(step)).collect(),
                    is_product,
                )?;
                let onward = |step: ValueId| {
                    consumers[step.index()]
                        .iter()
                        .copied()
                        .filter(|_| step == value || carries(&graph[step].op))
                        .collect()
                };
                let output = nearest(value, onward, is_product)?;
                let (query, key) = (graph[scores].inputs[0], graph[scores].inputs[1]);
                let form = Form::Spelled { scores, masked: node.inputs[0] };
                Some(Self { operands: [query, key, graph[output].inputs[1]], form, output })
            }
            _ => None,
        };
        graph.nodes().filter_map(site).collect()
    }

    /// The input or stored tensor that the keys (1) or values (2) are read from, if they come from a cache.
    pub fn cache(&self, graph: &Graph, operand: usize) -> Option<ValueId> {
        let scaled = |step: ValueId| {
            let is_fixed = |operand: &ValueId| graph[graph.skip_identities(*operand)].constant().is_some();
            matches!(graph[step].op, Op::Binary(Binary::Mul | Binary::Div | Binary::Sub))
                && graph[step].inputs.iter().any(is_fixed)
        };
        let back = |step: ValueId| {
            graph[step]
                .inputs
                .iter()
                .copied()
                .filter(|&input| {
                    carries(&graph[step].op)
                        || (scaled(step) && graph[graph.skip_identities(input)].constant().is_none())
                })
                .collect()
        };
        let is_cache = |step: ValueId| {
            let node = &graph[step];
            node.inputs.is_empty()
                && node.name.is_some()
                && node.rank() >= Some(3)
                && !matches!(node.dtype, DType::Bool | DType::I64)
        };
        nearest(self.operands[operand], back, is_cache)
    }

    /// Call before the run passes this attention.
    pub fn watch(&self, run: &mut Run) {
        self.operands.iter().for_each(|&operand| run.watch(operand));
    }

    /// The additive mask and the scale. `fresh` is a run that has not started, and `shape` that of the scores.
    fn mask(&self, fresh: &Run, shape: &[usize], width: usize) -> Option<(Tensor, f64)> {
        let evaluated = |value: ValueId, scores: Option<(ValueId, f32)>| {
            let mut run = fresh.clone();
            run.watch(value);
            if let Some((scores, fill)) = scores {
                run.replace(scores, Tensor::scalar(fill).cast(fresh.graph()[scores].dtype).expanded(shape).ok()?);
            }
            run.take(value).ok()
        };
        match self.form {
            Form::Whole { mask, scale } => {
                let mask = mask.map_or(Some(Tensor::scalar(0f32)), |mask| evaluated(mask, None))?;
                Some((mask, scale.unwrap_or((width as f64).powf(-0.5))))
            }
            // With all scores zero the softmax gets the mask alone, and with all of them one the scale on top.
            Form::Spelled { scores, masked } => {
                let (mask, raised) = (evaluated(masked, Some((scores, 0.0)))?, evaluated(masked, Some((scores, 1.0)))?);
                let gaps = mask
                    .values::<f64>()
                    .iter()
                    .zip(&*raised.values::<f64>())
                    .find(|(low, _)| **low > HIDDEN.into())
                    .map(|(low, high)| high - low);
                Some((mask, gaps.unwrap_or(1.0)))
            }
        }
    }

    /// Ends the watch.
    pub fn view(&self, run: &mut Run, fresh: &Run) -> Option<View> {
        let graph = run.graph();
        let factors = [0, 1].map(|at| factor_of(graph, self.operands[at]));
        let [query, mut key, value] =
            self.operands.map(|operand| run.take(operand).ok().filter(|tensor| tensor.rank() >= 2));
        if let Form::Spelled { .. } = self.form {
            key = key.and_then(|key| {
                key.permuted(&(0..key.rank() - 2).chain([key.rank() - 1, key.rank() - 2]).collect::<Vec<_>>()).ok()
            });
        }
        let (query, key, value) = (query?, key?, value?);
        let ((query_heads, &[rows, width]), (key_heads, &[slots, _])) =
            (query.shape().split_last_chunk::<2>()?, key.shape().split_last_chunk::<2>()?);
        let heads = broadcast_shape(&[query_heads, key_heads]).ok()?;
        let by_head = |tensor: &Tensor, factor: f64| {
            let last = &tensor.shape()[tensor.rank() - 2..];
            let all = if tensor.len() == heads.iter().chain(last).product::<usize>() {
                tensor.clone()
            } else {
                tensor.expanded(&[&heads, last].concat()).ok()?
            };
            let values = all.values::<f32>().iter().map(|value| value / factor as f32).collect();
            Some(Tensor::new([heads.iter().product(), last[0], last[1]], values))
        };
        let (mask, scale) = self.mask(fresh, &[&heads[..], &[rows, slots]].concat(), width)?;
        let mask = mask.expanded(&[rows, slots]).ok()?;
        let visible = mask
            .part::<f32>(0..rows * slots)
            .chunks(slots.max(1))
            .map(|row| row.iter().map(|&value| value > HIDDEN).collect())
            .collect();
        Some(View {
            query: by_head(&query, factors[0])?,
            keys: by_head(&key, factors[1])?,
            values: by_head(&value, 1.0)?,
            visible,
            scale: scale * factors[0] * factors[1],
        })
    }
}

/// Some of the indices of an axis.
pub fn picked(tensor: &Tensor, axis: usize, indices: impl IntoIterator<Item = usize>) -> Option<Tensor> {
    let indices = Tensor::vector(indices.into_iter().map(|index| index as i64).collect());
    compute(&Op::Gather { axis }, &[tensor.clone(), indices]).ok().map(|(result, _)| result)
}

pub fn joined(parts: &[Tensor], axis: usize) -> Option<Tensor> {
    compute(&Op::Concat { axis }, parts).ok().map(|(result, _)| result)
}
