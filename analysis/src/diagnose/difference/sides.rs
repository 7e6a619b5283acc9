//! The two sides' regions for one tensor, and how well their results agree.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use driftscope_graph::{DType, Encoding, Tensor};
use driftscope_measures::metrics::{MASK_LEVEL, decibels};
use driftscope_reference::{dequantize, quantize};

use super::region::{Region, Step, computes_on_codes, like_weights};
use crate::align::{Layout, Likeness};
use crate::report::Side;

/// An explanation must take away all but this much of the error.
pub const EXPLAINED_DB: f64 = 12.0;
/// Beyond this, results differ by the order of their sums.
pub const EXACT_DB: f64 = 90.0;
/// The elements that the trials of one region may compute, and the least that one step counts for.
const BUDGET: usize = 1 << 28;
const LEAST_WORK: usize = 1 << 11;
/// How many tensors before each side's result are looked at as the place where the two part.
const CUTS: usize = 16;
const CUT_LAYOUTS: usize = 6;

#[derive(Clone)]
pub struct Sides<'a> {
    pub baseline: Region<'a>,
    pub candidate: Region<'a>,
    pub layout: Layout,
    /// What the candidate's result stands for, if it is or was codes.
    pub encoding: Option<Arc<Encoding>>,
    /// Whether the candidate is a dump.
    pub is_opaque: bool,
    /// The least agreement of two sides that compute the same.
    pub floor_db: f64,
    /// Both results as reals in the baseline's shape.
    pub expected: Tensor,
    pub got: Tensor,
    pub db: f64,
    work: Rc<Cell<usize>>,
}

fn own_reals(step: &Step, tensor: &Tensor) -> Tensor {
    let codes = step.encoding.as_ref().filter(|_| !tensor.dtype().is_float());
    codes.and_then(|encoding| dequantize(tensor, encoding).ok()).unwrap_or(tensor.clone())
}

impl<'a> Sides<'a> {
    pub fn new(
        [baseline, candidate]: [Region<'a>; 2],
        layout: Layout,
        encoding: Option<Arc<Encoding>>,
        is_opaque: bool,
        floor_db: f64,
    ) -> Option<Self> {
        let expected = own_reals(baseline.end(), &baseline.end().value);
        let (got, work) = (expected.clone(), Rc::default());
        let sides = Self { baseline, candidate, layout, encoding, is_opaque, floor_db, expected, got, db: 0.0, work };
        sides.measured()
    }

    fn measured(mut self) -> Option<Self> {
        self.expected = own_reals(self.baseline.end(), &self.baseline.end().value);
        self.got = self.reals(Side::Candidate, &self.candidate.end().value)?;
        self.db = self.agreement(&self.expected, &self.got);
        Some(self)
    }

    pub fn region(&self, side: Side) -> &Region<'a> {
        if side == Side::Baseline { &self.baseline } else { &self.candidate }
    }

    /// Whether the candidate is lowered to integer operators, which are unlike the baseline's.
    pub fn is_lowered(&self) -> bool {
        let is_codes = |step: &Step| !step.is_fixed && !step.value.dtype().is_float();
        self.candidate.has(computes_on_codes)
            || (self.encoding.is_some() && self.candidate.operators().any(|at| is_codes(&self.candidate.steps[at])))
    }

    /// A result of one side as reals in the baseline's shape.
    pub fn reals(&self, side: Side, result: &Tensor) -> Option<Tensor> {
        let shape = self.expected.shape();
        if side == Side::Baseline {
            return Some(own_reals(self.baseline.end(), result)).filter(|reals| reals.shape() == shape);
        }
        let own = own_reals(self.candidate.end(), result);
        let laid = self.layout.apply(&own, shape)?;
        let encoding = self.encoding.as_ref().filter(|_| !laid.dtype().is_float());
        encoding.map_or(Some(laid.clone()), |encoding| dequantize(&laid, encoding).ok())
    }

    /// Maps values as both sides' encodings and a softmax would: what lies beyond their ranges is no difference.
    pub fn taming(&self) -> impl Fn(f32) -> f64 + use<> {
        let encodings = [&self.encoding, &self.candidate.end().encoding, &self.baseline.end().encoding];
        let ranges = encodings.into_iter().flatten().filter(|own| own.is_per_tensor() && !self.baseline.end().is_fixed);
        let (low, high) =
            ranges.map(|own| own.range(0)).fold((f64::MIN, f64::MAX), |a, b| (a.0.max(b.0), a.1.min(b.1)));
        let values = self.expected.values::<f32>();
        let is_mask = |value: &f32| *value <= 1e2 * MASK_LEVEL;
        let signal = values.iter().filter(|value| value.is_finite() && !is_mask(value));
        let (count, largest) = signal.fold((0, 1f32), |(count, most), value| (count + 1, value.abs().max(most)));
        // Without a mask, large values are signal. A NaN or infinity is as wrong as the largest value.
        let has_masks = count < values.len() && values.iter().all(|value| !is_mask(&-value));
        let reach = if has_masks { 4.0 * f64::from(largest) } else { f32::MAX.into() };
        let spoiled = 4.0 * f64::from(largest);
        move |value| match value.is_finite() {
            true => f64::from(value).max(-reach).max(low).min(high),
            false => if value < 0.0 { -spoiled } else { spoiled }.max(low).min(high),
        }
    }

    pub fn agreement(&self, a: &Tensor, b: &Tensor) -> f64 {
        let (tame, mut signal, mut noise) = (self.taming(), 0.0, 0.0);
        for (&a, &b) in a.values::<f32>().iter().zip(&*b.values::<f32>()) {
            let (a, b) = (tame(a), tame(b));
            (signal, noise) = (signal + (a * a + b * b) / 2.0, noise + (a - b).powi(2));
        }
        if a.len() == b.len() { decibels(signal, noise).min(EXACT_DB + 2.0 * EXPLAINED_DB) } else { f64::NEG_INFINITY }
    }

    /// The agreement that an explanation must reach.
    pub fn bar(&self) -> f64 {
        let grid = self.encoding.as_ref().filter(|_| self.is_opaque || self.is_lowered());
        let own_rounding = grid.and_then(|grid| {
            let step = grid.scales.iter().copied().fold(0.0, f64::max);
            let energy: f64 = self.got.values::<f64>().iter().map(|value| value * value).sum();
            // Two right results in codes differ by about a step.
            Some(decibels(energy, step * step * self.got.len() as f64)).filter(|db| db.is_finite())
        });
        let floor_db = own_rounding.map_or(self.floor_db, |db| db.min(self.floor_db).max(EXPLAINED_DB));
        floor_db.max(self.db + EXPLAINED_DB)
    }

    /// The result of one side with other values at some steps, as reals in the baseline's shape.
    pub fn result_with(&self, side: Side, changed: HashMap<usize, Tensor>) -> Option<Tensor> {
        self.can_go_on().then_some(())?;
        let (region, first) = (self.region(side), *changed.keys().min()?);
        let later = region.steps[first..].iter().filter(|step| !step.is_fixed || region.end().is_fixed);
        self.work.set(self.work.get() + later.map(|step| step.value.len().max(LEAST_WORK)).sum::<usize>());
        self.reals(side, region.changes(changed)?.get(&region.last())?)
    }

    /// The order of axes in which the candidate's result is the baseline's, if there is one.
    pub fn permutation(&self) -> Option<Vec<usize>> {
        let layouts = Layout::misreadings(self.got.shape(), self.expected.shape());
        let Likeness { db, layout, .. } = Likeness::among(&self.expected, &self.got, None, layouts);
        layout.order().filter(|_| db >= self.bar()).map(<[usize]>::to_vec)
    }

    pub fn can_go_on(&self) -> bool {
        self.work.get() < BUDGET
    }

    /// What a changed side should give.
    pub fn goal(&self, side: Side) -> &Tensor {
        if side == Side::Baseline { &self.got } else { &self.expected }
    }

    /// The same two regions up to these steps, in each layout that they may correspond in.
    pub fn cuts(&self, own: usize, other: usize) -> Vec<Self> {
        let [right, theirs] = [&self.baseline.steps[own], &self.candidate.steps[other]];
        let reals = own_reals(right, &right.value);
        let needs_scale = reals.dtype().is_float() && !theirs.value.dtype().is_float() && theirs.encoding.is_none();
        let is_comparable = own_reals(theirs, &theirs.value).dtype().is_float() == reals.dtype().is_float();
        if right.value.len() != theirs.value.len() || right.value.is_empty() || !(is_comparable || needs_scale) {
            return Vec::new();
        }
        let mut layouts = Layout::options(theirs.value.shape(), right.value.shape());
        let is_channels_last = self.candidate.origin(other).class.is_channels_last() && !theirs.is_fixed;
        layouts.truncate(if theirs.value.shape() == right.value.shape() && !is_channels_last {
            1
        } else {
            CUT_LAYOUTS
        });
        let cut = |layout: Layout| {
            let laid = layout.apply(&theirs.value, reals.shape())?;
            let shared = right.encoding.clone().filter(|own| own.dtype.size() == laid.dtype().size());
            let encoding = match needs_scale {
                true => Some(shared.or_else(|| like_weights(&laid, &reals).filter(|_| theirs.is_fixed))?),
                false => None,
            };
            let (baseline, candidate) = (self.baseline.until(own), self.candidate.until(other));
            Self { baseline, candidate, layout, encoding, ..self.clone() }.measured()
        };
        layouts.into_iter().filter_map(cut).collect()
    }

    /// The candidate's result as the baseline's last step would hold it.
    pub fn got_as_held(&self) -> Tensor {
        let end = self.baseline.end();
        let codes = end.encoding.as_ref().filter(|_| !end.value.dtype().is_float());
        codes.and_then(|encoding| quantize(&self.got, encoding).ok()).unwrap_or(self.got.cast(end.value.dtype()))
    }

    pub fn reproduces(&self, changed: HashMap<usize, Tensor>) -> bool {
        self.result_with(Side::Baseline, changed).is_some_and(|result| self.agreement(&result, &self.got) >= self.bar())
    }

    /// Earlier tensors that differ already, and in just the way that accounts for the results.
    fn earlier(&self) -> Option<Self> {
        let operands = |region: &Region| {
            let mut all: Vec<usize> = region.operators().flat_map(|at| region.steps[at].inputs.clone()).collect();
            // Sizes and indices are an operator's arguments, and not tensors that it is handed.
            all.retain(|&at| !region.steps[at].is_fixed || region.steps[at].value.dtype() != DType::I64);
            all.truncate(CUTS);
            all
        };
        for own in operands(&self.baseline) {
            let mut found: Option<Self> = None;
            for other in operands(&self.candidate) {
                let [right, theirs] = [&self.baseline.steps[own], &self.candidate.steps[other]];
                let is_number = right.value.len() == 1 && (right.encoding.is_none() || theirs.encoding.is_none());
                if (right.is_fixed && (!theirs.is_fixed || is_number)) || self.baseline.is_bookkeeping(own) {
                    continue;
                }
                // A softmax, for one, gives the same from several of the steps that spell it out. The first is meant.
                let is_nearer =
                    |cut: &Self| found.as_ref().is_none_or(|found| self.agreement(&found.got, &cut.got) < EXPLAINED_DB);
                let accounts = |cut: &Self| cut.db < EXACT_DB && self.reproduces([(own, cut.got_as_held())].into());
                found = self.cuts(own, other).into_iter().filter(is_nearer).find(accounts).or(found);
            }
            if found.is_some() {
                return found;
            }
        }
        None
    }

    /// Without the last operators that the two sides have in common, and each of the regions on the way there.
    pub fn narrowings(&self) -> Vec<Self> {
        std::iter::successors(Some(self.clone()), Self::earlier).collect()
    }

    pub fn with_baseline(&self, baseline: Region<'a>) -> Option<Self> {
        Self { baseline, ..self.clone() }.measured()
    }
}
