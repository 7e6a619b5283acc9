//! Judges outputs by what they are: all by SQNR and by slice, and logits also by KL divergence and top-1 agreement.

use driftscope_graph::op::Binary;
use driftscope_graph::{DType, Graph, Op, Tensor, ValueId};

use crate::logits::Agreement;
use crate::metrics::{Context, Stats};
use crate::report::{Output, Slice};
use crate::slices::Slices;
use crate::{Number, Roles, figure};

/// A right model is well above these: integers give about 25 to 40 dB, bf16 40, and fp16 60.
const INTEGER_SQNR_DB: f64 = 15.0;
const BF16_SQNR_DB: f64 = 20.0;
const FLOAT_SQNR_DB: f64 = 30.0;
/// A slice is ruined once its error is half its size.
const SLICE_SQNR_DB: f64 = 6.0;
/// This many nats raise a perplexity by 5%.
const MOST_KL: f64 = 0.05;
/// Logits that rank the same class first this often may diverge so many times more.
const AGREEING_TOP1: f64 = 0.9;
const AGREEING_KL_FACTOR: f64 = 4.0;
/// How far above the SQNR's limit outputs are fine whatever their KL is, since they may be no logits at all.
const CENTRED_ROOM_DB: f64 = 10.0;

/// Where an output counts as damaged. What is not set has the default that `docs/findings.md` gives.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Thresholds {
    pub min_sqnr_db: Option<f64>,
    pub min_slice_sqnr_db: Option<f64>,
    pub max_kl: Option<f64>,
    pub min_top1: Option<f64>,
}

/// The thresholds for one candidate.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub sqnr_db: f64,
    slice_db: f64,
    kl: f64,
    top1: f64,
    /// For logits less their mean.
    centred_db: f64,
}

impl Limits {
    /// For a candidate that computes in this float type, or else in integers.
    pub fn new(asked: Thresholds, float_type: Option<DType>) -> Self {
        let sqnr_db = asked.min_sqnr_db.unwrap_or(match float_type {
            Some(DType::BF16) => BF16_SQNR_DB,
            Some(_) => FLOAT_SQNR_DB,
            None => INTEGER_SQNR_DB,
        });
        let is_asked = asked.max_kl.is_some();
        Self {
            sqnr_db,
            slice_db: asked.min_slice_sqnr_db.unwrap_or(sqnr_db.min(SLICE_SQNR_DB)),
            kl: asked.max_kl.unwrap_or(MOST_KL),
            top1: asked.min_top1.unwrap_or(if is_asked { f64::INFINITY } else { AGREEING_TOP1 }),
            centred_db: if is_asked { f64::INFINITY } else { sqnr_db + CENTRED_ROOM_DB },
        }
    }

    /// Logits that were damaged are not mended until their KL divergence is, whatever their top-1 agreement.
    pub fn for_repairs(self) -> Self {
        Self { top1: f64::INFINITY, ..self }
    }
}

/// A figure that an output is held to.
#[derive(Clone, Copy)]
enum Metric {
    Sqnr,
    WorstSlice(Slice),
    Divergence(f64),
}

/// One output's figures, each in its own unit.
#[derive(Clone, Copy, Debug)]
pub struct Judgement {
    /// By how many dB its worst figure is within its limit. Searches order by this.
    pub margin: f64,
    pub sqnr_db: f64,
    pub kl: Option<f64>,
    pub slice_db: Option<f64>,
    /// Which output it is.
    pub output: usize,
}

impl Judgement {
    /// With no output that can be computed.
    pub const RUINED: Self =
        Self { margin: f64::NEG_INFINITY, sqnr_db: f64::NEG_INFINITY, kl: None, slice_db: None, output: 0 };
    const PERFECT: Self = Self { margin: f64::INFINITY, sqnr_db: f64::INFINITY, ..Self::RUINED };

    pub fn of_each(outputs: &[OutputRow], limits: Limits) -> Vec<Self> {
        let judge = |(output, row): (usize, &OutputRow)| Self {
            margin: row.margins(limits).map(|(_, margin)| margin).fold(f64::INFINITY, f64::min),
            sqnr_db: row.stats.sqnr_db(),
            kl: row.agreement.kl().filter(|_| row.is_logits),
            slice_db: row.worst_slice().map(|slice| slice.sqnr_db.0),
            output,
        };
        outputs.iter().enumerate().map(judge).collect()
    }

    pub fn worst(each: &[Self]) -> Self {
        each.iter().copied().min_by(|a, b| a.margin.total_cmp(&b.margin)).unwrap_or(Self::PERFECT)
    }

    pub fn of(outputs: &[OutputRow], limits: Limits) -> Self {
        Self::worst(&Self::of_each(outputs, limits))
    }

    pub fn is_damaged(&self) -> bool {
        self.margin < 0.0
    }
}

/// How much `after` improves on `before`, where either may be infinite.
pub fn gain(before: f64, after: f64) -> f64 {
    if after > before { after - before } else { 0.0 }
}

#[derive(Clone)]
pub struct OutputRow {
    pub name: String,
    pub value: ValueId,
    pub stats: Stats,
    from_previous: Option<Stats>,
    agreement: Agreement,
    slices: Slices,
    is_logits: bool,
    is_channels_first: bool,
}

/// Whether a value comes straight from a linear layer.
pub fn is_logits(graph: &Graph, value: ValueId) -> bool {
    let passes_on = |op: &Op| {
        matches!(op, Op::Identity | Op::Reshape | Op::Slice { .. } | Op::Cast(_) | Op::Quantize(_) | Op::Dequantize(_))
    };
    let producer =
        |value: ValueId| &graph[graph.behind(value).find(|&step| !passes_on(&graph[step].op)).unwrap_or(value)];
    let last = producer(value);
    let is_biased = matches!(last.op, Op::Binary(Binary::Add)) && graph[last.inputs[1]].rank() == Some(1);
    matches!(if is_biased { producer(last.inputs[0]) } else { last }.op, Op::Linear | Op::MatMul)
}

/// Outputs of different shapes have nothing in common.
pub fn compare_output(baseline: &Tensor, candidate: &Tensor) -> Stats {
    if baseline.shape() == candidate.shape() {
        return Stats::of(baseline, candidate, Context::default());
    }
    let mut stats = Stats::default();
    stats.spoiled = 1;
    stats
}

impl OutputRow {
    pub fn new(name: &str, graph: &Graph, roles: &Roles, value: ValueId) -> Self {
        let (is_logits, is_channels_first) = (is_logits(graph, value), roles.is_channels_first(value));
        Self { is_logits, is_channels_first, ..Self::of_logits(name, value) }
    }

    pub fn of_logits(name: &str, value: ValueId) -> Self {
        let (stats, agreement, slices) = Default::default();
        Self {
            name: name.to_owned(),
            value,
            stats,
            from_previous: None,
            agreement,
            slices,
            is_logits: true,
            is_channels_first: false,
        }
    }

    /// The same output, with no sample yet.
    pub fn blank(&self) -> Self {
        let (stats, agreement, slices) = Default::default();
        Self { name: self.name.clone(), stats, from_previous: None, agreement, slices, ..*self }
    }

    /// Adds one sample, and gives its SQNR.
    pub fn add(&mut self, expected: &Tensor, got: &Tensor) -> f64 {
        let stats = compare_output(expected, got);
        self.stats.merge(&stats);
        if let Some(last) =
            expected.rank().checked_sub(1).filter(|_| expected.dtype().is_float() && expected.shape() == got.shape())
        {
            let axis = if self.is_channels_first { last.min(1) } else { last };
            self.agreement.add(expected, got, axis);
            self.slices.add(expected, got, &if last == 2 { vec![1, 2] } else { vec![axis] });
        }
        stats.sqnr_db()
    }

    pub fn add_previous(&mut self, before: &Tensor, got: &Tensor) {
        self.from_previous.get_or_insert_default().merge(&compare_output(before, got));
    }

    /// Probabilities and other values within ±1 share one unit, so their small slices are meant to be small.
    fn worst_slice(&self) -> Option<Slice> {
        self.slices.worst().filter(|_| self.stats.baseline.magnitude() > 1.0)
    }

    /// The metrics that apply to it, each with the dB by which it is within its limit.
    fn margins(&self, limits: Limits) -> impl Iterator<Item = (Metric, f64)> {
        let slice = self.worst_slice().map(|slice| (Metric::WorstSlice(slice), slice.sqnr_db.0 - limits.slice_db));
        let divergence = self.agreement.kl().zip(self.agreement.top1()).filter(|_| self.is_logits).map(|(kl, top1)| {
            let allowed = if top1 >= limits.top1 { AGREEING_KL_FACTOR * limits.kl } else { limits.kl };
            let centred = self.agreement.centred_sqnr_db() - limits.centred_db;
            (Metric::Divergence(kl), (10.0 * (allowed / kl).log10()).max(centred))
        });
        [(Metric::Sqnr, self.stats.sqnr_db() - limits.sqnr_db)].into_iter().chain(slice).chain(divergence)
    }

    /// Such as "only 4.1 dB": the first figure that is beyond its limit.
    pub fn complaint(&self, limits: Limits) -> String {
        match self.margins(limits).find(|(_, margin)| *margin < 0.0).map_or(Metric::Sqnr, |(metric, _)| metric) {
            _ if self.stats.spoiled > 0 => "NaN or infinite values".to_owned(),
            Metric::Sqnr => format!("only {:.1} dB", self.stats.sqnr_db()),
            Metric::WorstSlice(Slice { axis, first, last, sqnr_db }) => {
                format!("only {:.1} dB at indices {first} to {last} of axis {axis}", sqnr_db.0)
            }
            Metric::Divergence(kl) => format!("a KL divergence of {}", figure(kl)),
        }
    }

    pub fn report(&self) -> Output {
        Output {
            name: self.name.clone(),
            sqnr_db: Number(self.stats.sqnr_db()),
            previous_sqnr_db: self.from_previous.as_ref().map(|stats| Number(stats.sqnr_db())),
            cosine: Number(self.stats.cosine()),
            max_abs: Number(self.stats.largest_error()),
            is_logits: self.is_logits,
            top1_agreement: self.agreement.top1().map(Number),
            kl: self.agreement.kl().map(Number),
            worst_slice: self.worst_slice(),
        }
    }
}
