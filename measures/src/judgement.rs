//! The limits that each kind of output is held to. `docs/findings.md` has them as a table.

use driftscope_graph::{DType, Tensor};

use crate::OutputRow;
use crate::metrics::{Context, Stats};

/// A right model is well above these: integers give about 25 to 40 dB, bf16 40, and fp16 60.
const INTEGER_SQNR_DB: f64 = 15.0;
const BF16_SQNR_DB: f64 = 20.0;
const FLOAT_SQNR_DB: f64 = 30.0;
/// Two right float32 graphs differ in the order of their sums, which leaves 100 dB or so.
pub const FLOAT32_PAIR_DB: f64 = 60.0;
/// A part is ruined once its error is half its size, or a hundredth of it between two float32 graphs.
const PART_SQNR_DB: f64 = 6.0;
const PART_BELOW_WHOLE_DB: f64 = 20.0;
/// A vector at this much less has a cosine of about 0.75 with the right one.
pub(crate) const VECTOR_BELOW_PART_DB: f64 = 3.0;
/// The mean of most outputs, such as those of a ReLU, is a good share of their energy.
const CENTRED_BELOW_WHOLE_DB: f64 = 6.0;
/// Noise this far below the limit is no measure for what stands out, since a step of one code would.
const QUIET_BELOW_WHOLE_DB: f64 = 25.0;
/// This many nats raise a perplexity by 5%.
const MOST_KL: f64 = 0.05;
/// Logits that rank the same class first this often may diverge so many times more.
const AGREEING_TOP1: f64 = 0.9;
const AGREEING_KL_FACTOR: f64 = 4.0;
/// How far above the SQNR's limit outputs are fine whatever their KL is, since they may be no logits at all.
const CENTRED_ROOM_DB: f64 = 10.0;
/// Scores are tied if they are within so many times the noise that the limit allows them.
const TIE_FACTOR: f64 = 2.0;

/// Where an output counts as damaged. What is not set has the default that `docs/findings.md` gives.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Thresholds {
    pub min_sqnr_db: Option<f64>,
    pub min_slice_sqnr_db: Option<f64>,
    pub max_kl: Option<f64>,
    pub min_top1: Option<f64>,
    /// How far the accuracy on labelled samples may fall, in percentage points.
    pub max_drop: Option<f64>,
}

/// The thresholds for one candidate.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub sqnr_db: f64,
    pub(crate) part_db: f64,
    pub kl: f64,
    top1: f64,
    /// Logits that are this good, less their mean, may have any KL divergence.
    no_kl_from_db: f64,
    /// As a share.
    pub max_drop: Option<f64>,
    /// Whether the user has set none of the limits in dB or nats.
    pub(crate) are_defaults: bool,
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
            part_db: asked.min_slice_sqnr_db.unwrap_or(sqnr_db.min(PART_SQNR_DB)),
            kl: asked.max_kl.unwrap_or(MOST_KL),
            top1: asked.min_top1.unwrap_or(if is_asked { f64::INFINITY } else { AGREEING_TOP1 }),
            no_kl_from_db: if is_asked { f64::INFINITY } else { sqnr_db + CENTRED_ROOM_DB },
            max_drop: asked.max_drop.map(|points| points / 100.0),
            are_defaults: asked.min_sqnr_db.or(asked.min_slice_sqnr_db).or(asked.max_kl).is_none(),
        }
    }

    /// For two graphs that both run as they are written, the narrower in this type.
    pub fn between_graphs(mut asked: Thresholds, float_type: Option<DType>) -> Self {
        if float_type == Some(DType::F32) && asked.min_sqnr_db.is_none() {
            asked.min_sqnr_db = Some(FLOAT32_PAIR_DB);
            asked.min_slice_sqnr_db.get_or_insert(FLOAT32_PAIR_DB - PART_BELOW_WHOLE_DB);
        }
        Self::new(asked, float_type)
    }

    /// Logits that were damaged are not mended until their KL divergence is, whatever their top-1 agreement.
    pub fn for_repairs(self) -> Self {
        Self { top1: f64::INFINITY, ..self }
    }

    /// For an output less its mean. Under a large offset even float32 holds no more.
    pub(crate) fn centred_db(self) -> f64 {
        self.sqnr_db.min(FLOAT_SQNR_DB) - CENTRED_BELOW_WHOLE_DB
    }

    /// The noise that is allowed, as a share of the signal. It is also the share of decisions that may differ.
    pub(crate) fn noise_share(self) -> f64 {
        10f64.powf(-self.sqnr_db.max(PART_SQNR_DB) / 10.0)
    }

    pub(crate) fn quiet_share(self) -> f64 {
        self.noise_share() * 10f64.powf(-QUIET_BELOW_WHOLE_DB / 10.0)
    }

    /// How near two scores are tied, as a share of the scores' spread.
    pub fn tie_share(self) -> f64 {
        TIE_FACTOR * self.noise_share().sqrt()
    }

    pub(crate) fn divergence_margin(self, kl: f64, top1: f64, centred_db: f64) -> f64 {
        let allowed = if top1 >= self.top1 { AGREEING_KL_FACTOR * self.kl } else { self.kl };
        (10.0 * (allowed / kl).log10()).max(centred_db - self.no_kl_from_db)
    }
}

/// One output's figures, each in its own unit.
#[derive(Clone, Copy, Debug)]
pub struct Judgement {
    /// By how many dB its worst figure is within its limit. Searches order by this.
    pub margin: f64,
    pub sqnr_db: f64,
    /// For ids and masks, whose SQNR says nothing.
    pub agreement: Option<f64>,
    pub kl: Option<f64>,
    /// Of its worst slice, or of another part if that is ruined.
    pub part_db: Option<f64>,
    /// Which output it is.
    pub output: usize,
}

impl Judgement {
    /// With no output that can be computed.
    pub const RUINED: Self = Self {
        margin: f64::NEG_INFINITY,
        sqnr_db: f64::NEG_INFINITY,
        agreement: None,
        kl: None,
        part_db: None,
        output: 0,
    };
    const PERFECT: Self = Self { margin: f64::INFINITY, sqnr_db: f64::INFINITY, ..Self::RUINED };

    pub fn of_each(outputs: &[OutputRow], limits: Limits) -> Vec<Self> {
        outputs.iter().enumerate().map(|(output, row)| Self { output, ..row.judgement(limits) }).collect()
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

    /// The SQNR, or for ids and masks the share that differs, on the same scale.
    pub fn fidelity_db(&self) -> f64 {
        self.agreement.map_or(self.sqnr_db, |share| -10.0 * (1.0 - share).log10())
    }

    /// Such as "12.0 dB" or "43.1% agreement".
    pub fn in_words(&self) -> String {
        self.agreement.map_or_else(|| format!("{:.1} dB", self.sqnr_db), |share| crate::percent(share) + " agreement")
    }
}

/// How much `after` improves on `before`, where either may be infinite.
pub fn gain(before: f64, after: f64) -> f64 {
    if after > before { after - before } else { 0.0 }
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
