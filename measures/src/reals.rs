//! The figures of an output of real numbers, by its kind.

use std::borrow::Cow;

use driftscope_graph::Tensor;

use crate::Meaning;
use crate::judgement::Limits;
use crate::parts::{Part, Parts, Reading, worst};
use crate::report::{OutputKind, Slice};
use crate::slices::worst_slice;

/// Probabilities are judged as log-odds, which this keeps finite: below it they are all about zero.
const FAINT_PROBABILITY: f32 = 0.05;
/// Odds that change by less than a factor of two decide nothing.
const LEAST_ODDS_ERROR: f32 = 0.7;
/// The squared error of one probability that moves between 0 and 0.5.
const LEAST_ODDS_NOISE: f64 = 9.0;
const COORDINATES: usize = 4;
const SCORES: Reading = Reading { centres_rows: false, judges_vectors: false, least_noise: LEAST_ODDS_NOISE };

fn as_odds(right: f32, got: f32) -> (f32, f32) {
    let odds = |share: f32| {
        let share = share.clamp(0.0, 1.0);
        (share / FAINT_PROBABILITY).ln_1p() - (-share / (1.0 + FAINT_PROBABILITY)).ln_1p()
    };
    let (right, got) = (odds(right), odds(got));
    (right, if (right - got).abs() < LEAST_ODDS_ERROR { right } else { got })
}

/// Which channels of a detector's output are scores.
#[derive(Clone, Debug)]
pub(crate) struct Split {
    axis: usize,
    is_score: Vec<bool>,
    are_probabilities: bool,
}

impl Split {
    pub fn axis(&self) -> usize {
        self.axis
    }

    /// Four coordinates at one end of an axis, and other channels that stay between 0 and 1.
    fn found(right: &Tensor, axis: usize) -> Option<Self> {
        let (size, inner): (_, usize) = (right.shape()[axis], right.shape()[axis + 1..].iter().product());
        let mut is_score = vec![true; size];
        for (at, value) in right.values::<f32>().iter().enumerate() {
            is_score[at / inner % size] &= (0.0..=1.0).contains(value);
        }
        let ends = [is_score.first_chunk::<COORDINATES>()?, is_score.last_chunk()?];
        let has_boxes = ends.iter().any(|end| !end.contains(&true));
        let (scores, others) = (is_score.iter().filter(|&&own| own).count(), size - COORDINATES);
        (has_boxes && scores > 0 && (scores == others || is_score[COORDINATES])).then_some(Self {
            axis,
            is_score,
            are_probabilities: true,
        })
    }

    /// Where the user says that they are boxes, the first four channels are taken for them if no others show as such.
    pub fn of(right: &Tensor, is_given: bool) -> Option<Self> {
        let mut axes: Vec<usize> = (0..right.rank()).filter(|&axis| right.shape()[axis] > COORDINATES).collect();
        axes.sort_by_key(|&axis| right.shape()[axis]);
        let first_four = |&axis: &usize| {
            let is_score = (0..right.shape()[axis]).map(|at| at >= COORDINATES).collect();
            Self { axis, is_score, are_probabilities: false }
        };
        axes.iter().find_map(|&axis| Self::found(right, axis)).or(axes.first().filter(|_| is_given).map(first_four))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Reals {
    /// The values as they are. Of boxes, the coordinates.
    plain: Parts,
    /// Probabilities as odds, or the scores beside boxes.
    scores: Option<Parts>,
    slice_axes: Vec<usize>,
    pub split: Option<Split>,
}

impl Reals {
    pub fn new(meaning: &Meaning, split: Option<Split>) -> Self {
        let reading = Reading {
            centres_rows: meaning.kind == OutputKind::Logits && !meaning.is_channels_first,
            judges_vectors: meaning.kind == OutputKind::Embeddings,
            least_noise: 0.0,
        };
        let scores = match &split {
            Some(split) if !split.are_probabilities => Some(Reading::default()),
            Some(_) => Some(SCORES),
            None => (meaning.kind == OutputKind::Probabilities).then_some(SCORES),
        };
        Self { plain: Parts::new(reading), scores: scores.map(Parts::new), slice_axes: Vec::new(), split }
    }

    /// Adds tensors of one shape, and gives the margin of their worst row.
    pub fn add(&mut self, meaning: &Meaning, tensors: [&Tensor; 2], are_finite: bool, limits: Limits) -> f64 {
        let (shape, [mut right, mut got]) = (tensors[0].shape(), tensors.map(Tensor::values::<f32>));
        let each = |[right, got]: [&[f32]; 2], change: &dyn Fn(usize, f32, f32) -> (f32, f32)| -> (Vec<_>, Vec<_>) {
            right.iter().zip(got).enumerate().map(|(at, (&right, &got))| change(at, right, got)).unzip()
        };
        if !are_finite {
            let finite = each([&right, &got], &|_, a, b| if (a - b).is_finite() { (a, b) } else { (0.0, 0.0) });
            (right, got) = (Cow::Owned(finite.0), Cow::Owned(finite.1));
        }
        let row_axis = if meaning.is_channels_first { 2 } else { shape.len() };
        self.slice_axes = if shape.len() == 3 { vec![1, 2] } else { Vec::from_iter(meaning.channel_axis(shape.len())) };
        let Some(scores) = &mut self.scores else { return self.plain.add([&right, &got], shape, row_axis, limits) };
        let split = self.split.as_ref().filter(|split| shape.get(split.axis) == Some(&split.is_score.len()));
        let inner: usize = split.map_or(1, |split| shape[split.axis + 1..].iter().product());
        let is_score = |at: usize| split.is_none_or(|split| split.is_score[at / inner % split.is_score.len()]);
        let are_odds = split.is_none_or(|split| split.are_probabilities);
        let own = each([&right, &got], &|at, a, b| match is_score(at) {
            true if are_odds => as_odds(a, b),
            true => (a, b),
            false => (0.0, 0.0),
        });
        let margin = scores.add([&own.0, &own.1], shape, row_axis, limits);
        if split.is_none() {
            self.plain.skip();
            return margin;
        }
        let rest = each([&right, &got], &|at, a, b| if is_score(at) { (0.0, 0.0) } else { (a, b) });
        margin.min(self.plain.add([&rest.0, &rest.1], shape, row_axis, limits))
    }

    pub fn skip(&mut self) {
        [&mut self.plain].into_iter().chain(&mut self.scores).for_each(Parts::skip);
    }

    /// `None` where there are too few values to have a spread.
    pub fn centred_sqnr_db(&self) -> Option<f64> {
        self.plain.has_spread().then(|| self.plain.centred_sqnr_db())
    }

    pub fn logits_sqnr_db(&self) -> f64 {
        self.plain.centred_sqnr_db()
    }

    pub fn worst_slice(&self) -> Option<Slice> {
        let of_axis = |&axis: &usize| {
            let groups = [&self.plain].into_iter().chain(self.scores.iter().filter(|_| self.split.is_some()));
            groups.filter_map(move |parts| worst_slice(axis, parts.axes.get(axis)?))
        };
        self.slice_axes.iter().flat_map(of_axis).min_by(|a, b| a.sqnr_db.0.total_cmp(&b.sqnr_db.0))
    }

    pub fn worst_part(&self, limits: Limits) -> Option<Part> {
        worst([&self.plain].into_iter().chain(&self.scores).filter_map(|parts| parts.worst(limits)))
    }
}
