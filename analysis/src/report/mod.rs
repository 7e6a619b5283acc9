//! The report, as it is written to JSON. The comments here are the descriptions in its schema.

mod decode;
mod sections;
mod views;

use std::collections::BTreeMap;

pub use driftscope_measures::report::{Output, OutputKind, Slice, Task};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::decode::{CacheError, Decode, DecodeRun, Generated, Step};
pub(crate) use self::sections::Fingerprint;
pub use self::sections::{
    BisectedNode, Bisection, Check, FileHash, Gate, JointFix, Movement, Outliers, Provenance, Tried, Tuning,
    WorstSample,
};
pub use self::views::{Glimpse, GlimpseForm, GraphStep, Surroundings};
use crate::Number;

pub const SCHEMA: u32 = 1;

/// What a command measured and found.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Report {
    /// The version of this format. Fields may be added without changing it.
    pub schema: u32,
    /// The file name of the baseline.
    pub artifact: String,
    /// How many samples were compared.
    pub samples: usize,
    /// What the reader should know of how the figures came about.
    pub notes: Vec<String>,
    pub comparisons: Vec<Comparison>,
    /// Errors first, ordered by how much of the damage each explains.
    pub findings: Vec<Finding>,
    /// What each target's verified recipe rules do together.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fixes: Vec<JointFix>,
    /// From `bisect`, one for each candidate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bisections: Vec<Bisection>,
    /// From `gate`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decode: Option<Decode>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tune: Option<Tuning>,
    /// From `tune`: the mean over the weights of linear and convolution nodes, scales not counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mean_weight_bits: Option<Number>,
    /// Of `tune`'s recipe: the width of the inputs of linear and convolution nodes, each weighted by its multiplications.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mean_activation_bits: Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provenance: Option<Provenance>,
}

impl Report {
    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Error)
    }
}

/// One stage against the baseline.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Comparison {
    pub baseline: String,
    pub candidate: String,
    /// The target whose earlier stage this is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    pub role: Role,
    /// The flow that the stage follows: `executorch` or `onnxruntime`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flow: Option<String>,
    /// The stage before this one, unless that is the baseline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<String>,
    pub outputs: Vec<Output>,
    /// Only in a candidate's last stage, for its worst few outputs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub glimpses: Vec<Glimpse>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
    /// Only in a candidate's last stage. Those whose answer is lost come first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub worst_samples: Vec<WorstSample>,
    /// In the order in which they are computed.
    pub tensors: Vec<TensorRow>,
    pub unaligned: Vec<Unaligned>,
}

/// What a comparison's candidate is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Role {
    /// The model in float32, after a vendor's flow has spelled out operators and replaced masks.
    Decomposed,
    /// Float operators between the target's quantize and dequantize pairs.
    Fakequant,
    Target,
    /// A second artifact, or a dump.
    Artifact,
    /// The graphs of `decode` as they are written.
    Decode,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TensorRow {
    pub node: String,
    pub candidate_node: String,
    pub aligned_by: Found,
    /// The order of axes that makes the two sides agree, if they differ in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub permutation: Option<Vec<usize>>,
    pub op: String,
    pub module: String,
    /// `file:line: code`
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// In the first sample.
    pub shape: Vec<usize>,
    /// With all the error that has accumulated up to here.
    pub sqnr_db: Number,
    /// With the error of this node alone, given the baseline's inputs.
    pub local_sqnr_db: Number,
    /// Against the comparison's `previous` stage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous_sqnr_db: Option<Number>,
    pub cosine: Number,
    /// The largest error of one element.
    pub max_abs: Number,
    /// The same in quantization steps, if the tensor is quantized.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_abs_steps: Option<Number>,
    pub baseline: Values,
    pub candidate: Values,
    /// Baseline values outside the range of the candidate's encoding.
    pub clipped: u64,
    /// Positions that a mask hides on both sides. They are left out of the errors.
    pub masked: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worst_channel: Option<Channel>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<EncodingSummary>,
    /// The nodes inside this one's decomposition, against the decomposed stage. `candidate_node` names each, and its
    /// local error counts from this node's inputs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<TensorRow>,
    /// Whether it is the same in every run, as a weight is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stored: bool,
    /// The nearest aligned nodes that it is computed from, eight at most.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<String>,
    /// The recipe's rules that apply to it, counted from 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<usize>,
    /// Only in a candidate's last stage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<Detail>,
    #[serde(skip)]
    pub(crate) fingerprint: Option<Fingerprint>,
}

/// A closer look at a tensor. All but the channels is from the first sample, and leaves masked positions out.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Detail {
    /// What the histograms span. The candidate's values beyond it count in the outer bins.
    pub range: [Number; 2],
    /// Counts in equal bins, of about 4096 elements at most.
    pub baseline: Vec<u32>,
    pub candidate: Vec<u32>,
    pub channels: usize,
    /// In whole dB from -99 to 199, for each channel, or the worst of each of 32 runs of them.
    pub channel_sqnr_db: Vec<i32>,
    /// The places in that list at which the candidate has an infinity or a NaN.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nonfinite_channels: Vec<usize>,
    /// The elements with the largest errors.
    pub worst: Vec<Element>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Element {
    pub index: Vec<usize>,
    pub baseline: Number,
    pub candidate: Number,
}

/// One side's values, over all samples.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Values {
    /// Of the finite values.
    pub min: Number,
    pub max: Number,
    pub nan: u64,
    pub infinite: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Channel {
    pub axis: usize,
    pub index: usize,
    pub sqnr_db: Number,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct EncodingSummary {
    pub bits: u32,
    /// How many scales there are: 1, or one for each channel or block.
    pub scales: usize,
    /// The largest of them.
    pub scale: Number,
    /// The one that goes with it.
    pub zero_point: i32,
    /// The least and greatest real that they can stand for.
    #[serde(default)]
    pub range: [Number; 2],
    pub source: Scale,
}

/// How a pair of tensors was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Found {
    /// The target made one from the other.
    Lowering,
    /// They have the same values, and follow from tensors that are paired.
    Values,
    /// They stand in the same place. Their values may differ.
    Topology,
    /// The dump names the node or its tensor.
    Name,
    /// The user paired them.
    Mapping,
}

/// Where an encoding comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Scale {
    /// The candidate holds it.
    Stored,
    /// The candidate holds none, and the baseline's is used.
    Baseline,
    /// Neither side holds one. It is fitted to the values, so an error in it cannot be seen.
    Fitted,
}

impl Unaligned {
    pub(crate) fn new(node: &str, side: Side, reason: &str) -> Self {
        Self { node: node.to_owned(), side, reason: reason.to_owned() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Unaligned {
    pub node: String,
    pub side: Side,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Side {
    Baseline,
    Candidate,
}

impl Side {
    pub(crate) fn other(self) -> Self {
        if self == Self::Baseline { Self::Candidate } else { Self::Baseline }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    /// The candidate that it concerns.
    pub target: String,
    pub node: String,
    pub candidate_node: String,
    pub op: String,
    pub module: String,
    /// `file:line: code`
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// Every node at which the same thing happens, `node` first.
    pub nodes: Vec<String>,
    pub summary: String,
    /// The figures behind the summary. The keys depend on the kind.
    pub evidence: BTreeMap<String, serde_json::Value>,
    /// How a second artifact or a dump differs from the baseline, where that was found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub difference: Option<Difference>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub surroundings: Option<Surroundings>,
    pub fix: Fix,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Difference {
    pub what: What,
    /// Of the attribute, operator, constant, input or part of an encoding.
    pub name: String,
    /// Each side's value, in the words of its own format.
    pub baseline: String,
    pub candidate: String,
}

impl Difference {
    pub(crate) fn new(what: What, name: impl Into<String>, [baseline, candidate]: [impl Into<String>; 2]) -> Self {
        Self { what, name: name.into(), baseline: baseline.into(), candidate: candidate.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum What {
    MissingNode,
    ExtraNode,
    /// The same operator with another setting.
    Attribute,
    Operator,
    /// The same elements in another order.
    Order,
    Constant,
    /// Another scale, zero point or width.
    Encoding,
    /// The candidate was fed something else.
    Input,
}

impl std::fmt::Display for What {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Kind {
    Nonfinite,
    Overflow,
    Underflow,
    Precision,
    Saturation,
    RangeCollapse,
    WeightPrecision,
    EncodingMismatch,
    Layout,
    OpMismatch,
    WeightMismatch,
    Unsupported,
    Noise,
    KvStale,
    KvLayout,
    KvPosition,
    KvMask,
    KvEncoding,
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    /// The results are damaged, or the target would refuse the graph.
    Error,
    /// A hazard that has done no damage yet.
    Warning,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Fix {
    pub summary: String,
    /// Whether it was tried, and helped.
    pub verified: bool,
    /// The fix as rules of a recipe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recipe: Option<String>,
    /// The worst output without and with the fix, on the samples that the experiments use and with the target's other
    /// errors repaired.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sqnr_db_before: Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sqnr_db_after: Option<Number>,
    /// The same for its agreement, if it is ids or a mask.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agreement: Option<[Number; 2]>,
    /// Its worst slice or other part without and with the fix, if the damage is in one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice_sqnr_db: Option<[Number; 2]>,
    /// The same for the KL divergence, if that output is logits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl_before: Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl_after: Option<Number>,
    /// Where those figures assume that other errors are mended: the figures with this fix and no other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alone: Option<Alone>,
    /// For a rule that was tried on a target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cost: Option<Cost>,
    /// What its rules need in the file beside the recipe.
    #[doc(hidden)]
    #[serde(skip)]
    pub vectors: driftscope_targets::Scales,
}

/// What a fix takes of the chip. Each pair is without and with it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Cost {
    /// How many more nodes run in float32, which an accelerator leaves to the CPU.
    pub nodes_off_chip: usize,
    /// Of the linear and convolution nodes, scales not counted.
    pub weight_bytes: [u64; 2],
    /// The share of those nodes' multiplications whose input has 16 bits or more.
    pub wide_share: [Number; 2],
}

/// The worst output without and with one fix, while all other errors stay.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Alone {
    pub sqnr_db: [Number; 2],
    /// If it is ids or a mask.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agreement: Option<[Number; 2]>,
    /// The same for its worst slice or other part, if the damage is in one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice_sqnr_db: Option<[Number; 2]>,
    /// If it is logits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl: Option<[Number; 2]>,
}
