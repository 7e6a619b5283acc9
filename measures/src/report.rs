//! An output's part of the report. The comments here are the descriptions in its schema.

use schemars::JsonSchema;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::Number;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Output {
    /// The name of an output, or of a buffer that the model writes.
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<OutputKind>,
    /// What is wrong with it, and in which part, if it is damaged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub damage: Option<String>,
    /// By how much its worst figure is within its limit. Below zero it is damaged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub margin_db: Option<Number>,
    /// Without masks, padding and near-ties. It says nothing of ids and masks.
    pub sqnr_db: Number,
    /// With those too, if that differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plain_sqnr_db: Option<Number>,
    /// The standard deviation of the samples' SQNRs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spread_db: Option<Number>,
    /// Against the comparison's `previous` stage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous_sqnr_db: Option<Number>,
    pub cosine: Number,
    /// The largest error of one element.
    pub max_abs: Number,
    /// Whether its kind is logits. Only then do the next two figures count.
    pub is_logits: bool,
    /// The share of positions at which both sides rank the same class first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top1_agreement: Option<Number>,
    /// The mean KL divergence of the candidate's softmax from the baseline's, in nats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl: Option<Number>,
    /// For ids and masks: the share of elements that are equal, or differ by a near-tie.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agreement: Option<Number>,
    /// How many elements differ because a near-tie fell the other way, which is no fault. A sample counts as one if
    /// near-ties changed its size; it is then not compared.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub near_ties: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worst_slice: Option<Slice>,
}

impl Output {
    /// One that the candidate has nothing to compare with for.
    #[doc(hidden)]
    pub fn absent(name: &str, damage: String) -> Self {
        Self {
            name: name.to_owned(),
            kind: None,
            damage: Some(damage),
            margin_db: Some(Number(f64::NEG_INFINITY)),
            sqnr_db: Number(f64::NEG_INFINITY),
            plain_sqnr_db: None,
            spread_db: None,
            previous_sqnr_db: None,
            cosine: Number(f64::NAN),
            max_abs: Number(f64::INFINITY),
            is_logits: false,
            top1_agreement: None,
            kl: None,
            agreement: None,
            near_ties: 0,
            worst_slice: None,
        }
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// What an output is, which decides how it is judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum OutputKind {
    Values,
    Logits,
    Probabilities,
    Embeddings,
    Ids,
    Mask,
    /// Coordinates beside scores.
    Boxes,
}

impl OutputKind {
    /// Whether it is judged by agreement.
    pub fn is_discrete(self) -> bool {
        matches!(self, Self::Ids | Self::Mask)
    }
}

impl std::fmt::Display for OutputKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl std::str::FromStr for OutputKind {
    type Err = serde::de::value::Error;

    /// In any letter case.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(text.trim().to_lowercase().into_deserializer())
    }
}

/// The indices from `first` to `last` along one axis.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Slice {
    pub axis: usize,
    pub first: usize,
    pub last: usize,
    pub sqnr_db: Number,
}

/// The metric that the model's owner would quote, as shares from 0 to 1. Without labels the baseline is the truth.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Task {
    /// With labels `top1`. Without: `top1-agreement`, `mask-iou`, `matched-boxes`, `neighbour-agreement` or `text-agreement`.
    pub metric: String,
    /// The output that it is of.
    pub output: String,
    pub baseline: Number,
    pub candidate: Number,
    /// The paired 95% interval of candidate less baseline.
    pub interval: [Number; 2],
    /// How many samples count.
    pub samples: usize,
    /// The baseline's and the candidate's share with the right class among their first five.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top5: Option<[Number; 2]>,
    /// How far it may fall.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_drop: Option<Number>,
    /// Whether the interval leaves open if the drop is beyond `max_drop`, or without that, beyond 0.02.
    pub is_too_few: bool,
}

impl Task {
    /// Whether it has fallen no further than `max_drop`, if there is one.
    pub fn is_within(&self) -> bool {
        // Shares of whole samples are rounded.
        const SAME: f64 = 1e-9;
        self.max_drop.is_none_or(|most| self.baseline.0 - self.candidate.0 <= most.0 + SAME)
    }

    /// About how much less noise would bring it within `max_drop`: answers change in proportion to the noise's size.
    #[doc(hidden)]
    pub fn shortfall_db(&self) -> f64 {
        let allowed = self.max_drop.map_or(1.0, |most| most.0).max(0.5 / self.samples as f64);
        (20.0 * ((self.baseline.0 - self.candidate.0).max(0.0) / allowed).log10()).clamp(1.0, 20.0)
    }
}
