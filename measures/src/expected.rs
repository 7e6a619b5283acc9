//! What an output should be, and what it may be as well where a near-tie falls the other way.

use std::collections::HashMap;

use driftscope_graph::op::{Binary, Compare, Reduce, Unary};
use driftscope_graph::{DType, Graph, Op, Tensor, ValueId};
use driftscope_reference::{Program, Run, RunError, compute, dequantize};
use rayon::prelude::*;

use crate::meaning::{is_real, only_converts, walk};
use crate::metrics::MASK_LEVEL;

/// How many places a tied score may move. One that is tied with more neighbours than this may be anything.
const FARTHEST_RANK: usize = 8;
/// Each decision costs a run of the tail for each way that it may fall.
const MOST_DECISIONS: usize = 4;
/// Fewer scores than this have no spread to speak of, so their size stands in for it.
const FEWEST_SCORES: usize = 8;
/// Scores are rounded with their offset, so this share of it counts as spread.
const OFFSET_SHARE: f64 = 1.0 / 16.0;
/// A result this much smaller than its operand is float32's rounding.
const CANCELLED_SHARE: f64 = 1e-5;
/// An alternative stands in only for an element that it is so many times nearer, so that it flatters no noise.
const CLEARLY_NEARER: f64 = 4.0;

/// A value's reals, if it is codes.
pub fn real(graph: &Graph, value: ValueId, tensor: Tensor) -> Tensor {
    graph[value].encoding.as_ref().and_then(|encoding| dequantize(&tensor, encoding).ok()).unwrap_or(tensor)
}

#[derive(Clone)]
pub struct Expected {
    pub tensor: Tensor,
    /// The output with some near-ties decided the other way.
    alternatives: Vec<Alternative>,
    /// Where it is zero but for rounding: the size of what cancels.
    pub(crate) cancelled: Option<f64>,
}

#[derive(Clone)]
struct Alternative {
    tensor: Tensor,
    /// Whether the ties go on beyond it wherever it differs.
    is_farthest: bool,
}

impl From<Tensor> for Expected {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, alternatives: Vec::new(), cancelled: None }
    }
}

impl Expected {
    /// Whether near-ties may give it so many elements, as when a detection is at its threshold.
    pub(crate) fn may_have_size(&self, size: usize) -> bool {
        let sizes = || self.alternatives.iter().map(|own| own.tensor.len()).chain([self.tensor.len()]);
        size != self.tensor.len() && sizes().any(|own| own <= size) && sizes().any(|own| own >= size)
    }

    /// The output with each near-tie falling as it does in `got`, which has its shape, and how many those are.
    pub(crate) fn nearest(&self, got: &Tensor) -> (Tensor, u64) {
        let mut others = self.alternatives.iter().filter(|own| own.tensor.shape() == got.shape()).peekable();
        if others.peek().is_none() {
            return (self.tensor.clone(), 0);
        }
        let (right, got) = (self.tensor.values::<f64>(), got.values::<f64>());
        let mut nearest = right.to_vec();
        for alternative in others {
            for (at, &other) in alternative.tensor.values::<f64>().iter().enumerate() {
                let other = if alternative.is_farthest && other != right[at] { got[at] } else { other };
                let error = (other - got[at]).abs();
                if CLEARLY_NEARER * error < (right[at] - got[at]).abs() && error < (nearest[at] - got[at]).abs() {
                    nearest[at] = other;
                }
            }
        }
        let ties = nearest.iter().zip(&*right).filter(|(own, right)| own != right && !right.is_nan()).count();
        (Tensor::new(self.tensor.shape(), nearest), ties as u64)
    }
}

/// The root of the mean square of the finite values.
fn size_of(values: impl Iterator<Item = f64>) -> f64 {
    let visible = values.filter(|value| value.is_finite());
    let (count, energy) = visible.fold((0.0, 0.0), |(count, energy), value| (count + 1.0, energy + value * value));
    (energy / f64::max(count, 1.0)).sqrt()
}

/// How far the scores lie from the mean of their row.
fn spread<'a>(rows: impl Iterator<Item = &'a [f32]> + Clone) -> f64 {
    let visible = |row: &'a [f32]| {
        let lowest = row.iter().fold(f32::NEG_INFINITY, |most, &own| most.max(own)) + MASK_LEVEL;
        row.iter().filter(move |score| **score > lowest && score.is_finite()).map(|&score| f64::from(score))
    };
    let centred = |row: &'a [f32]| {
        let mean = visible(row).sum::<f64>() / visible(row).count() as f64;
        visible(row).map(move |score| score - mean)
    };
    let size = size_of(rows.clone().flat_map(visible));
    match rows.clone().flat_map(visible).nth(FEWEST_SCORES - 1) {
        Some(_) => size_of(rows.flat_map(centred)).max(OFFSET_SHARE * size),
        None => size,
    }
}

/// A decision's result with its near-ties changed, and whether the ties may go further.
type Ways = Vec<(Tensor, bool)>;

/// The comparison with all that is near its threshold true, and with all of it false.
fn near_threshold(operands: [&Tensor; 2], result: &Tensor, tie_share: f64) -> Option<Ways> {
    let [a, b] = operands.map(|operand| operand.cast(DType::F32));
    let gaps = compute(&Op::Binary(Binary::Sub), &[a.clone(), b.clone()]).ok()?.0;
    let larger = if a.len() < b.len() { b } else { a };
    let threshold_size = operands.iter().map(|operand| size_of(operand.values::<f64>().iter().copied()));
    let scale = match larger.len() < FEWEST_SCORES {
        true => threshold_size.fold(0.0, f64::max),
        false => spread(std::iter::once(&*larger.values::<f32>())),
    };
    let (gaps, held) = (gaps.values::<f64>(), result.values::<f32>());
    let way = |near: f32| {
        let each = gaps.iter().zip(&*held).map(|(gap, &held)| if gap.abs() <= tie_share * scale { near } else { held });
        (Tensor::new(result.shape(), each.collect()).cast(result.dtype()), false)
    };
    Some(vec![way(0.0), way(1.0)])
}

/// The indices along `axis` with each moved by one place, by two and so on, wherever the scores are tied.
fn near_ranks(scores: &Tensor, result: &Tensor, axis: usize, is_descending: bool, tie_share: f64) -> Option<Ways> {
    let order: Vec<usize> = (0..scores.rank()).filter(|&at| at != axis).chain([axis]).collect();
    let back: Vec<usize> = (0..order.len()).filter_map(|at| order.iter().position(|&from| from == at)).collect();
    let (rows, result) = (scores.permuted(&order).ok()?, result.permuted(&order).ok()?);
    let (length, kept) = (scores.shape()[axis].max(1), result.shape()[order.len() - 1].max(1));
    let (rows, indices) = (rows.values::<f32>(), result.values::<i64>());
    let tolerance = (tie_share * spread(rows.chunks(length))) as f32;
    let depth = length.min(kept + FARTHEST_RANK);
    let ranking = |(row, own): (&[f32], &[i64])| {
        let mut rest: Vec<i64> = (0..length as i64).filter(|&index| kept < length && index != own[0]).collect();
        let by_score = |a: &i64, b: &i64| {
            let ascending = row[*a as usize].total_cmp(&row[*b as usize]);
            if is_descending { ascending.reverse() } else { ascending }
        };
        if rest.len() > FARTHEST_RANK {
            rest.select_nth_unstable_by(FARTHEST_RANK, by_score);
            rest.truncate(FARTHEST_RANK);
        }
        rest.sort_unstable_by(by_score);
        [own, &rest].concat()
    };
    let ranked: Vec<i64> = rows.par_chunks(length).zip(indices.par_chunks(kept)).flat_map_iter(ranking).collect();
    let way = |shift: isize| {
        let moved = |(at, &own): (usize, &i64)| {
            let (row, rank) = (at / kept, (at % kept).checked_add_signed(shift).filter(|&rank| rank < depth));
            let score = |index: i64| rows[row * length + index as usize];
            let other = rank.map(|rank| ranked[row * depth + rank]);
            other.filter(|&other| score(other) == score(own) || (score(other) - score(own)).abs() <= tolerance)
        };
        let each: Vec<i64> = indices.iter().enumerate().map(|own| moved(own).unwrap_or(*own.1)).collect();
        let tensor = (each != *indices).then(|| Tensor::new(result.shape(), each).permuted(&back).ok())??;
        Some((tensor.cast(result.dtype()), shift.unsigned_abs() == FARTHEST_RANK))
    };
    let farthest = FARTHEST_RANK as isize;
    Some((1..=farthest).chain((-farthest..0).filter(|_| kept > 1)).filter_map(way).collect())
}

/// The last nodes before an output, in which near-ties are decided and terms cancel.
pub struct Tail<'a> {
    program: &'a Program,
    output: ValueId,
    decisions: Vec<ValueId>,
    /// The nodes that follow from the decisions, in order.
    followers: Vec<ValueId>,
    /// Sums that the output is zero with.
    sums: Vec<ValueId>,
    watched: Vec<ValueId>,
}

/// What orders a sort or an extreme: the logits behind a softmax or a sigmoid, in which the noise is even.
fn scores_of(graph: &Graph, decision: ValueId) -> ValueId {
    let (Op::ArgExtreme { axis, .. } | Op::ArgSort { axis, .. }) = graph[decision].op else { return decision };
    let keeps_order = |step: ValueId| match graph[step].op {
        Op::Softmax { axis: own, .. } => own == axis && graph[step].dims == graph[graph[decision].inputs[0]].dims,
        Op::Unary(Unary::Sigmoid) | Op::Reshape => true,
        ref op => only_converts(op),
    };
    graph.behind(graph[decision].inputs[0]).find(|&step| !keeps_order(step)).unwrap_or(decision)
}

fn is_decision(program: &Program, value: ValueId) -> bool {
    let node = &program.graph()[value];
    let orders = match node.op {
        Op::Compare(kind) => !matches!(kind, Compare::Equal | Compare::NotEqual),
        Op::ArgExtreme { .. } | Op::ArgSort { .. } => true,
        _ => false,
    };
    orders && !program.is_fixed(value) && is_real(program.graph(), node.inputs[0])
}

/// The greatest scores are the same whichever of two tied ones comes first.
fn picks_own_scores(graph: &Graph, gather: ValueId) -> bool {
    let (source, indices) = (graph.skip_identities(graph[gather].inputs[0]), &graph[gather].inputs[1..]);
    let sorts_them = |step: ValueId| {
        matches!(graph[step].op, Op::ArgExtreme { .. } | Op::ArgSort { .. })
            && graph.skip_identities(graph[step].inputs[0]) == source
    };
    let moves = |step: &ValueId| !is_real(graph, *step);
    indices.iter().any(|&index| graph.behind(index).take_while(moves).any(sorts_them))
}

impl<'a> Tail<'a> {
    pub fn new(program: &'a Program, output: ValueId) -> Self {
        let graph = program.graph();
        let sources = |step: ValueId| match &graph[step].op {
            _ if program.is_fixed(step) || is_decision(program, step) => &[],
            Op::Linear | Op::MatMul | Op::Conv(_) | Op::IntProduct(_) | Op::Attention { .. } | Op::Recurrent(_) => &[],
            Op::Gather { .. } if picks_own_scores(graph, step) => &[][..],
            _ => &graph[step].inputs[..],
        };
        let steps = walk(output, sources);
        let decisions: Vec<ValueId> =
            steps.iter().copied().filter(|&step| is_decision(program, step)).take(MOST_DECISIONS).collect();
        let mut followers = Vec::new();
        for &step in steps.iter().rev() {
            let follows = |input: &ValueId| decisions.contains(input) || followers.contains(input);
            if sources(step).iter().any(follows) {
                followers.push(step);
            }
        }
        let keeps_zero = |step: &ValueId| match &graph[*step].op {
            Op::Reduce { .. } | Op::Unary(Unary::Abs | Unary::Neg | Unary::Sqrt | Unary::Pow(_)) => true,
            Op::Binary(Binary::Mul | Binary::Div) => program.is_fixed(graph[*step].inputs[1]),
            Op::Reshape | Op::Permute(_) | Op::Slice { .. } | Op::Expand => true,
            op => only_converts(op),
        };
        let zero_with = graph.behind(output).take(graph.behind(output).take_while(keeps_zero).count() + 1);
        let is_sum = |step: &ValueId| {
            let adds = matches!(
                graph[*step].op,
                Op::Binary(Binary::Add | Binary::Sub) | Op::Reduce { kind: Reduce::Sum | Reduce::Mean, .. }
            );
            adds && graph[*step].dtype.is_float()
        };
        let sums: Vec<ValueId> = zero_with.filter(is_sum).collect();
        let computed = || decisions.iter().chain(&followers).chain(&sums).copied();
        let operands = computed().flat_map(|step| graph[step].inputs.iter().copied());
        let scores = decisions.iter().map(|&decision| scores_of(graph, decision));
        let mut watched: Vec<ValueId> = computed().chain(operands).chain(scores).chain([output]).collect();
        watched.sort_unstable();
        watched.dedup();
        Self { program, output, decisions, followers, sums, watched }
    }

    /// To be called before the run starts.
    pub fn watch(&self, run: &mut Run) {
        for &value in &self.watched {
            run.watch(value);
        }
    }

    /// Ends the watch. `tie_share` comes from the limits.
    pub fn expected(&self, run: &mut Run, tie_share: f64) -> Result<Expected, RunError> {
        let graph = self.program.graph();
        let values: HashMap<ValueId, Tensor> =
            self.watched.iter().map(|&value| Ok((value, run.take(value)?))).collect::<Result<_, RunError>>()?;
        let mut alternatives = Vec::new();
        for &decision in &self.decisions {
            for (way, is_farthest) in self.ways(decision, &values, tie_share).unwrap_or_default() {
                let tensor = self.followed(decision, way, &values).map(|own| real(graph, self.output, own));
                alternatives.extend(tensor.map(|tensor| Alternative { tensor, is_farthest }));
            }
        }
        let size = |value: &ValueId| size_of(values[value].values::<f32>().iter().map(|&own| f64::from(own)));
        let cancelled = self.sums.iter().find_map(|sum| {
            let term = size(&graph[*sum].inputs[0]);
            (size(sum) < CANCELLED_SHARE * term).then_some(term)
        });
        Ok(Expected { tensor: real(graph, self.output, values[&self.output].clone()), alternatives, cancelled })
    }

    fn ways(&self, decision: ValueId, values: &HashMap<ValueId, Tensor>, tie_share: f64) -> Option<Ways> {
        let (graph, result) = (self.program.graph(), &values[&decision]);
        let operands = &graph[decision].inputs;
        match graph[decision].op {
            Op::ArgExtreme { axis, greatest: is_descending } | Op::ArgSort { axis, descending: is_descending } => {
                let scores = values[&scores_of(graph, decision)].reshaped(values[&operands[0]].shape()).ok()?;
                near_ranks(&scores, result, axis, is_descending, tie_share)
            }
            _ => near_threshold([&values[&operands[0]], &values[&operands[1]]], result, tie_share),
        }
    }

    /// The output, had the decision given `way`.
    fn followed(&self, decision: ValueId, way: Tensor, values: &HashMap<ValueId, Tensor>) -> Option<Tensor> {
        let (graph, mut changed) = (self.program.graph(), HashMap::from([(decision, way)]));
        for &step in &self.followers {
            let inputs = &graph[step].inputs;
            if inputs.iter().any(|input| changed.contains_key(input)) {
                let operands = inputs.iter().map(|input| changed.get(input).unwrap_or(&values[input]).clone());
                changed.insert(step, compute(&graph[step].op, &operands.collect::<Vec<_>>()).ok()?.0);
            }
        }
        changed.remove(&self.output)
    }
}
