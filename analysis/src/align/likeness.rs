//! Whether two tensors hold the same values, judged on a sample of their elements.

use std::sync::Arc;

use driftscope_graph::{DType, Element, Encoding, Tensor, with_element};
use driftscope_measures::metrics::{HIDDEN_LEVEL, MASK_LEVEL, decibels};

use super::Layout;
pub use crate::report::Scale;

/// Elements that tell an exact match from none, that choose the layout, and that give the score.
const PEEK: usize = 16;
const GLANCE: usize = 192;
const LOOK: usize = 4096;
/// Above this, differences are float rounding and say nothing.
const EXACT_DB: f64 = 100.0;
/// Codes that are all within a step of the baseline's match this well, even where the tensor spans only a step or two.
const ADJACENT_DB: f64 = 10.0;
const ADJACENT_STEPS: f64 = 1.5;
/// Of two readings that differ by less, the plainer one is taken.
pub const BETTER_DB: f64 = 1.0;
/// A mask that either side has replaced is a mask still, and from here down it would drown the rest.
const HUGE_MASK: f64 = 1e3 * MASK_LEVEL as f64;
/// This share of its energy counts as a tensor's variance, so that a constant one can match.
const LEAST_SPREAD: f64 = 1e-4;

#[derive(Clone, Copy)]
pub enum Effort {
    Peek,
    Glance,
    Look,
}

#[derive(Clone, Debug)]
pub struct Likeness {
    /// The baseline's variance over the mean squared difference.
    pub db: f64,
    pub layout: Layout,
    /// Where the candidate is codes whose scale it does not know.
    pub encoding: Option<(Arc<Encoding>, Scale)>,
}

/// Places that spread evenly over a tensor, and fall in step with none of its axes.
fn scattered(index: usize, length: usize) -> usize {
    ((index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 20) as usize % length
}

/// Pairs of baseline and candidate values, without masks and values that are not finite.
fn sampled(baseline: &Tensor, candidate: &Tensor, layout: &Layout, count: usize) -> Vec<(f64, f64)> {
    let length = baseline.len();
    let positions = (0..count.min(length)).map(|index| if length <= count { index } else { scattered(index, length) });
    let [own, other] = layout.places(candidate.shape(), baseline.shape(), positions.collect());
    // In one tight loop, the cache misses overlap.
    let at = |tensor: &Tensor, places: &[usize]| -> Vec<f64> {
        with_element!(tensor.dtype(), T => {
            let elements = tensor.bits::<T>();
            places.iter().map(|&place| elements[place].as_f64()).collect()
        })
    };
    let (is_float, has_floats) = (baseline.dtype().is_float(), candidate.dtype().is_float());
    let mut pairs = Vec::from_iter(at(baseline, &other).into_iter().zip(at(candidate, &own)));
    let is_plain = |value: f64| (value > HUGE_MASK) & (value < f64::INFINITY);
    if pairs.iter().fold(true, |all, &(a, b)| all & is_plain(a) & is_plain(b)) {
        return pairs;
    }
    let tamed = |value: f64| if value <= HUGE_MASK && is_float { f64::NAN } else { value };
    // Scores before their mask are not the scores after it.
    let is_unmasked = |a: f64, b: f64| !a.is_nan() && tamed(a).is_nan() && has_floats && b > HIDDEN_LEVEL.into();
    pairs.retain_mut(|(a, b)| {
        (*a, *b) = (if is_unmasked(*a, *b) { MASK_LEVEL.into() } else { tamed(*a) }, tamed(*b));
        a.is_finite() && b.is_finite()
    });
    pairs
}

/// In lanes, so that no addition waits for the one before.
fn total(pairs: &[(f64, f64)], term: impl Fn(f64, f64) -> f64) -> f64 {
    let (groups, rest) = pairs.as_chunks::<4>();
    let mut lanes = [0.0; 4];
    for group in groups {
        for (lane, &(a, b)) in lanes.iter_mut().zip(group) {
            *lane += term(a, b);
        }
    }
    rest.iter().map(|&(a, b)| term(a, b)).chain(lanes).sum()
}

fn score(pairs: &[(f64, f64)], real: impl Fn(f64) -> f64) -> f64 {
    let mean = total(pairs, |a, _| a) / pairs.len() as f64;
    let spread = total(pairs, |a, _| (a - mean).powi(2) + LEAST_SPREAD * a * a);
    let db = decibels(spread, total(pairs, |a, b| (a - real(b)).powi(2)));
    if pairs.is_empty() || db.is_nan() { f64::NEG_INFINITY } else { db.min(EXACT_DB) }
}

/// The scale and zero point of least squared error. Codes at the type's ends may be clipped, and are left out.
fn fitted(pairs: &[(f64, f64)], dtype: DType) -> Option<Encoding> {
    let (min, max) = dtype.integer_range()?;
    let inner: Vec<(f64, f64)> =
        pairs.iter().copied().filter(|&(_, code)| code > min as f64 && code < max as f64).collect();
    let pairs = [&inner[..], pairs]
        .into_iter()
        .find(|pairs| pairs.len() >= 6 && pairs.iter().any(|pair| pair.1 != pairs[0].1))?;
    let mean = |term: &dyn Fn(f64, f64) -> f64| {
        pairs.iter().map(|&(real, code)| term(real, code)).sum::<f64>() / pairs.len() as f64
    };
    let (real_mean, code_mean) = (mean(&|real, _| real), mean(&|_, code| code));
    let slope =
        mean(&|real, code| (real - real_mean) * (code - code_mean)) / mean(&|_, code| (code - code_mean).powi(2));
    let zero_point = (code_mean - real_mean / slope).round().clamp(min as f64, max as f64);
    let scale = mean(&|real, code| real * (code - zero_point)) / mean(&|_, code| (code - zero_point).powi(2));
    (slope > 0.0 && scale > 0.0)
        .then(|| Encoding::per_tensor(dtype, (min as i32, max as i32), scale, zero_point as i32))
}

impl Likeness {
    /// For tensors with as many elements. `known` is the baseline's encoding, which the candidate's codes may share.
    pub fn of(baseline: &Tensor, candidate: &Tensor, known: Option<&Arc<Encoding>>) -> Self {
        Self::among(baseline, candidate, known, Layout::options(candidate.shape(), baseline.shape()))
    }

    pub fn among(baseline: &Tensor, candidate: &Tensor, known: Option<&Arc<Encoding>>, layouts: Vec<Layout>) -> Self {
        Self::with_effort(baseline, candidate, known, layouts, Effort::Look)
    }

    pub fn with_effort(
        baseline: &Tensor,
        candidate: &Tensor,
        known: Option<&Arc<Encoding>>,
        layouts: Vec<Layout>,
        effort: Effort,
    ) -> Self {
        let dtype = candidate.dtype();
        let is_codes = baseline.dtype().is_float() && !dtype.is_float() && dtype != DType::Bool;
        let fits = |encoding: &Encoding| {
            dtype.integer_range().is_some_and(|(min, max)| {
                min <= encoding.min.into() && max >= encoding.max.into() && encoding.bits() as usize == 8 * dtype.size()
            })
        };
        let known = known
            .filter(|encoding| encoding.is_per_tensor() && fits(encoding))
            .map(|encoding| Arc::new(Encoding { dtype, ..(**encoding).clone() }));
        let judge = |layout: &Layout, count: usize| {
            let pairs = sampled(baseline, candidate, layout, count);
            let encoding = match &known {
                _ if !is_codes => {
                    return Self { db: score(&pairs, |value| value), layout: layout.clone(), encoding: None };
                }
                Some(known) => Some((known.clone(), Scale::Baseline)),
                None => fitted(&pairs, dtype).map(|encoding| (Arc::new(encoding), Scale::Fitted)),
            };
            let db = encoding.as_ref().map_or(f64::NEG_INFINITY, |(encoding, _)| {
                score(&pairs, |code| (code - f64::from(encoding.zero_point(0))) * encoding.scale())
            });
            let is_adjacent = |known: &Arc<Encoding>| {
                pairs.iter().all(|(real, code)| {
                    (real / known.scale() + f64::from(known.zero_point(0)) - code).abs() < ADJACENT_STEPS
                })
            };
            Self {
                db: if known.as_ref().is_some_and(is_adjacent) { db.max(ADJACENT_DB) } else { db },
                layout: layout.clone(),
                encoding,
            }
        };
        let few = if matches!(effort, Effort::Peek) { PEEK } else { GLANCE };
        let mut best: Option<Self> = None;
        for layout in layouts.iter().filter(|_| layouts.len() > 1) {
            if best.as_ref().is_some_and(|best| best.db + BETTER_DB >= EXACT_DB) {
                break;
            }
            let next = judge(layout, few);
            best = Some(best.filter(|best| next.db <= best.db + BETTER_DB).unwrap_or(next));
        }
        let first = layouts.first().unwrap_or(&Layout::Same);
        match effort {
            Effort::Peek | Effort::Glance => best.unwrap_or_else(|| judge(first, few)),
            Effort::Look => judge(best.as_ref().map_or(first, |best| &best.layout), LOOK),
        }
    }
}
