//! What `decode` adds to a report.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Number;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Decode {
    /// What was inferred of each graph's inputs and caches, in words.
    pub conventions: Vec<String>,
    pub prompt_len: usize,
    /// What both sides were fed.
    pub tokens: Vec<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// The truth's own continuation of the prompt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generated: Option<Generated>,
    /// The truth's, over the positions that the graphs give logits for.
    pub perplexity: Number,
    /// One for each comparison.
    pub runs: Vec<DecodeRun>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct DecodeRun {
    pub candidate: String,
    /// The logits at each position that the candidate gives, those of the prompt included.
    pub steps: Vec<Step>,
    pub caches: Vec<CacheError>,
    pub perplexity: Number,
    /// The truth's over the same positions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub truth_perplexity: Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generated: Option<Generated>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Step {
    pub position: usize,
    pub sqnr_db: Number,
    pub kl: Number,
    pub same_top1: bool,
}

/// A cache after the last step. A target's is against the float run's, and any other as its attention reads it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CacheError {
    pub name: String,
    pub layer: usize,
    pub holds_keys: bool,
    pub sqnr_db_by_head: Vec<Number>,
    pub sqnr_db_by_position: Vec<Number>,
}

/// A greedy continuation.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Generated {
    pub tokens: Vec<i64>,
    pub text: String,
    /// The first token that differs from the truth's, and how many characters of the text come before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_difference: Option<[usize; 2]>,
    /// The length of a run of tokens that it ends by repeating.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeats: Option<usize>,
    /// Whether an end-of-text token came.
    pub ends: bool,
}
