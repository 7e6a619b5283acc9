//! Finds the attentions of a graph, whether whole or spelled out, and reads what each one sees in a run.

use std::collections::{HashSet, VecDeque};

use driftscope_graph::op::{Binary, Unary};
use driftscope_graph::{DType, Graph, Op, Tensor, ValueId, broadcast_shape};
use driftscope_measures::metrics::decibels;
use driftscope_reference::{Run, compute};

/// A mask value at or below this hides its position. T5's learned biases reach half of it.
const HIDDEN: f32 = -90.0;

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
    /// `[heads, rows, slots]`: what is added to the scores, if that is anything where they are visible.
    pub bias: Option<Tensor>,
    pub scale: f64,
}

impl View {
    /// What an attention that sees this gives.
    pub fn result(&self) -> Option<Tensor> {
        let shape = [self.query.shape()[0], self.visible.len(), self.keys.shape()[1]];
        let (visible, bias) = (self.visible.concat(), self.bias.as_ref().map(Tensor::values::<f32>));
        let score = |at: usize| match visible.get(at % (shape[1] * shape[2])) {
            Some(true) => bias.as_ref().and_then(|all| all.get(at).copied()).filter(|&own| own > HIDDEN).unwrap_or(0.0),
            _ => f32::NEG_INFINITY,
        };
        let mask = Tensor::new(shape, (0..shape.iter().product()).map(score).collect());
        let operands = [self.query.clone(), self.keys.clone(), self.values.clone(), mask];
        compute(&Op::Attention { scale: Some(self.scale) }, &operands).ok().map(|(result, _)| result)
    }
}

/// For each value, whether it follows from the elements of `source`, and not just from its sizes.
pub fn following(graph: &Graph, source: ValueId) -> Vec<bool> {
    let mut follows = Vec::<bool>::with_capacity(graph.len());
    for (value, node) in graph.nodes() {
        let reads = !matches!(node.op, Op::Size { .. }) && node.inputs.iter().any(|input| follows[input.index()]);
        follows.push(value == source || reads);
    }
    follows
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
        let is_fixed = |operand: &ValueId| graph[graph.skip_identities(*operand)].constant().is_some();
        let back = |step: ValueId| match graph[step].op {
            // Codes come before their scales, which may be kept in caches too.
            Op::Binary(Binary::Mul | Binary::Div | Binary::Sub) => {
                Vec::from_iter(graph[step].inputs.iter().copied().find(|operand| !is_fixed(operand)))
            }
            ref op if carries(op) => graph[step].inputs.clone(),
            _ => Vec::new(),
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
        for &operand in &self.operands {
            run.watch(operand);
        }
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
            let shape = [heads.iter().product(), last[0], last[1]];
            if factor == 1.0 {
                return all.cast(DType::F32).reshaped(shape).ok();
            }
            Some(Tensor::new(shape, all.values::<f32>().iter().map(|value| value / factor as f32).collect()))
        };
        let (mask, scale) = self.mask(fresh, &[&heads[..], &[rows, slots]].concat(), width)?;
        let mask = mask.cast(DType::F32).expanded(&[rows, slots]).ok()?;
        let is_visible = |row: &[f32]| row.iter().map(|&value| value > HIDDEN).collect();
        let visible = mask.part::<f32>(0..rows * slots).chunks(slots.max(1)).map(is_visible).collect();
        let has_bias = mask.bits::<f32>().iter().any(|&value| value > HIDDEN && value != 0.0);
        Some(View {
            query: by_head(&query, factors[0])?,
            keys: by_head(&key, factors[1])?,
            values: by_head(&value, 1.0)?,
            visible,
            bias: has_bias.then(|| by_head(&mask, 1.0)).flatten(),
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

/// All heads' values at one row or slot of `[heads, rows, width]`.
pub fn entry(tensor: &Tensor, at: usize) -> Vec<f32> {
    let (rows, width) = (tensor.shape()[1], tensor.shape()[2]);
    let heads = (0..tensor.shape()[0]).filter(|_| at < rows);
    heads
        .flat_map(|head| tensor.part::<f32>((head * rows + at) * width..(head * rows + at + 1) * width).into_owned())
        .collect()
}

pub fn sqnr_db(expected: &[f32], got: &[f32]) -> f64 {
    let sum = |term: &dyn Fn(f64, f64) -> f64| expected.iter().zip(got).map(|(&a, &b)| term(a.into(), b.into())).sum();
    Some(decibels(sum(&|a, _| a * a), sum(&|a, b| (a - b).powi(2))))
        .filter(|db| !db.is_nan() && expected.len() == got.len())
        .unwrap_or(f64::NEG_INFINITY)
}
