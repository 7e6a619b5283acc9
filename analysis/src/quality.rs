//! Judges outputs by what they are: all by SQNR and by slice, and logits also by KL divergence and top-1 agreement.

use driftscope_graph::op::Binary;
use driftscope_graph::{DType, Graph, Op, Tensor, ValueId};

use crate::lockstep::Baseline;
use crate::logits::Agreement;
use crate::metrics::{Context, Stats};
use crate::report::{Output, Slice};
use crate::slices::Slices;
use crate::{Number, figure};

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
    /// Logits that agree to this, their mean aside, are fine whatever their KL is: they may be no logits at all.
    centred_db: f64,
}

impl Thresholds {
    /// For a candidate that computes in this float type, or else in integers.
    pub(crate) fn limits(self, float_type: Option<DType>) -> Limits {
        let sqnr_db = self.min_sqnr_db.unwrap_or(match float_type {
            Some(DType::BF16) => 20.0,
            Some(_) => 30.0,
            None => 15.0,
        });
        let is_asked = self.max_kl.is_some();
        Limits {
            sqnr_db,
            slice_db: self.min_slice_sqnr_db.unwrap_or(sqnr_db.min(6.0)),
            kl: self.max_kl.unwrap_or(0.05),
            top1: self.min_top1.unwrap_or(if is_asked { f64::INFINITY } else { 0.9 }),
            centred_db: if is_asked { f64::INFINITY } else { sqnr_db + 10.0 },
        }
    }
}

impl Limits {
    /// Logits that were damaged are not mended until their KL divergence is, whatever their top-1 agreement.
    pub fn for_repairs(self) -> Self {
        Self { top1: f64::INFINITY, ..self }
    }
}

/// The worst output of a run.
#[derive(Clone, Copy, Debug)]
pub struct Quality {
    /// The SQNR, lowered by as much as any other figure is further beyond its limit. Below the SQNR's limit is damage.
    pub db: f64,
    pub sqnr_db: f64,
    pub kl: Option<f64>,
    pub slice_db: Option<f64>,
    /// Which output it is.
    pub output: usize,
}

impl Quality {
    pub fn of(outputs: &[OutputRow], limits: Limits) -> Self {
        let each = outputs.iter().enumerate().map(|(output, row)| Self {
            db: row.judged_db(limits),
            sqnr_db: row.stats.sqnr_db(),
            kl: row.agreement.kl().filter(|_| row.is_logits),
            slice_db: row.worst_slice().map(|slice| slice.sqnr_db.0),
            output,
        });
        let perfect = Self { db: f64::INFINITY, sqnr_db: f64::INFINITY, kl: None, slice_db: None, output: 0 };
        each.min_by(|a, b| a.db.total_cmp(&b.db)).unwrap_or(perfect)
    }

    /// With no output that can be computed.
    pub const RUINED: Self =
        Self { db: f64::NEG_INFINITY, sqnr_db: f64::NEG_INFINITY, kl: None, slice_db: None, output: 0 };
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
    let producer = |value: ValueId| {
        let mut sources = std::iter::successors(Some(&graph[value]), |node| Some(&graph[*node.inputs.first()?]));
        sources.find(|node| !passes_on(&node.op)).unwrap_or(&graph[value])
    };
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
    pub fn new(name: &str, baseline: &Baseline, value: ValueId) -> Self {
        let (is_logits, is_channels_first) =
            (is_logits(baseline.graph(), value), baseline.roles.is_channels_first(value));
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

    /// By how many dB the KL divergence is within its limit.
    fn kl_margin(&self, limits: Limits) -> Option<f64> {
        let (kl, top1) = self.agreement.kl().zip(self.agreement.top1()).filter(|_| self.is_logits)?;
        let allowed = if top1 >= limits.top1 { 4.0 * limits.kl } else { limits.kl };
        Some((10.0 * (allowed / kl).log10()).max(self.agreement.centred_sqnr_db() - limits.centred_db))
    }

    fn judged_db(&self, limits: Limits) -> f64 {
        let margins =
            self.worst_slice().map(|slice| slice.sqnr_db.0 - limits.slice_db).into_iter().chain(self.kl_margin(limits));
        margins.map(|margin| limits.sqnr_db + margin).fold(self.stats.sqnr_db(), f64::min)
    }

    /// Such as "only 4.1 dB": the figure that is furthest beyond its limit.
    pub fn complaint(&self, limits: Limits) -> String {
        let (sqnr_db, judged) = (self.stats.sqnr_db(), self.judged_db(limits));
        match (self.worst_slice(), self.agreement.kl()) {
            _ if self.stats.spoiled > 0 => "NaN or infinite values".to_owned(),
            _ if sqnr_db < limits.sqnr_db || judged == sqnr_db => format!("only {sqnr_db:.1} dB"),
            (Some(Slice { axis, first, last, sqnr_db }), _) if sqnr_db.0 < limits.slice_db => {
                format!("only {:.1} dB at indices {first} to {last} of axis {axis}", sqnr_db.0)
            }
            (_, kl) => format!("a KL divergence of {}", figure(kl.unwrap_or(f64::NAN))),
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
