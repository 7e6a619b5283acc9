//! An output's part of the report. The comments here are the descriptions in its schema.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Number;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Output {
    pub name: String,
    pub sqnr_db: Number,
    /// Against the comparison's `previous` stage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous_sqnr_db: Option<Number>,
    pub cosine: Number,
    /// The largest error of one element.
    pub max_abs: Number,
    /// Whether it comes straight from a linear layer. Only then do the next two figures count.
    pub is_logits: bool,
    /// The share of positions at which both sides rank the same class first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top1_agreement: Option<Number>,
    /// The mean KL divergence of the candidate's softmax from the baseline's, in nats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl: Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worst_slice: Option<Slice>,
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
