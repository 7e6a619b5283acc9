//! What a page draws of a graph and of an output.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Number;

/// The nodes around a finding.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Surroundings {
    /// The nearest aligned tensor at or after its node, which may itself be fused or stored.
    pub tensor: String,
    /// Each from the aligned tensors before that one to the next after it. A dump has no graph.
    pub baseline: Vec<GraphStep>,
    pub candidate: Vec<GraphStep>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct GraphStep {
    pub node: String,
    /// The operator, or what a lowering has added to it.
    pub op: String,
    /// Its result's type, and its scale if it has one.
    pub result: String,
    /// Places in the same list.
    pub inputs: Vec<usize>,
    /// Whether it is the finding's node, or a step of it.
    pub is_at_fault: bool,
}

/// Both sides' values around the largest error of an output's worst sample.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Glimpse {
    pub output: String,
    pub sample: String,
    pub form: GlimpseForm,
    /// The index at which it starts, or for classes that of the row.
    pub start: Vec<usize>,
    /// The classes, the places along the last axis, or the columns of a map.
    pub columns: Vec<usize>,
    /// Row by row.
    pub baseline: Vec<Number>,
    pub candidate: Vec<Number>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum GlimpseForm {
    /// The probabilities of the likeliest classes.
    Classes,
    /// A mask, or each pixel's class, at evenly spaced pixels.
    Map,
    /// Ids or boxes.
    Table,
    Line,
}
