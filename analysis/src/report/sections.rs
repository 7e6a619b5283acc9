//! The parts of a report that only some commands give.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Number;

/// The worst output without and with all of one target's verified rules, on the samples that the experiments use.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct JointFix {
    pub target: String,
    pub sqnr_db_before: Number,
    pub sqnr_db_after: Number,
    /// Both of its agreements, if it is ids or a mask.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agreement: Option<[Number; 2]>,
    /// The same for its worst slice or other part, if the damage is in one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice_sqnr_db: Option<[Number; 2]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl_before: Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl_after: Option<Number>,
    /// Whether no output is damaged any more.
    pub is_enough: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Bisection {
    pub candidate: String,
    /// Whether there is a failure to explain.
    pub fails: bool,
    /// They fail together, and none can be left out. There are none if the failure needs many.
    pub nodes: Vec<BisectedNode>,
    /// How many aligned nodes there are.
    pub searched: usize,
    pub runs: usize,
    /// The worst output with every node as the candidate, with only these, and with all but these.
    pub sqnr_db: Number,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sqnr_db_alone: Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sqnr_db_without: Option<Number>,
    /// Its agreement with only these and with all but these, if it is ids or a mask.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agreement: Option<[Number; 2]>,
    /// The folder that `--repro` wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repro: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct BisectedNode {
    pub node: String,
    pub candidate_node: String,
    pub op: String,
    pub module: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Gate {
    pub passed: bool,
    /// Whether the baseline was written, and so nothing checked.
    pub updated: bool,
    pub checks: Vec<Check>,
    /// The layers that fail it, in the order in which they are computed.
    pub regressions: Vec<Movement>,
    /// The other layers that moved by at least 1 dB.
    pub movements: Vec<Movement>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Check {
    /// A comparison's role and target, such as `target tosa:8a8w`, or `findings`.
    pub comparison: String,
    pub name: String,
    pub passed: bool,
    pub message: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Movement {
    pub comparison: String,
    pub node: String,
    pub op: String,
    pub module: String,
    pub sqnr_db_before: Number,
    pub sqnr_db: Number,
    pub local_sqnr_db_before: Number,
    pub local_sqnr_db: Number,
    /// What is different here, each starting with `operator`, `weight` or `encoding`.
    pub changes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct WorstSample {
    /// With `:LINE` for a sentence.
    pub file: String,
    /// Of its worst output.
    pub sqnr_db: Number,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// Each side's answer, where it has a short form.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub candidate: Option<String>,
    /// For an image: a small copy, as a `data:` URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thumbnail: Option<String>,
}

/// What reproduces a report.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Provenance {
    /// driftscope's.
    pub version: String,
    /// Without the options that change no result.
    pub command: Vec<String>,
    pub files: Vec<FileHash>,
    /// The recipe's text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recipe: Option<String>,
    pub chips: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FileHash {
    pub path: String,
    /// For a folder, that of its files' hashes in the order of their names, a line each.
    pub sha256: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Tuning {
    pub target: String,
    /// The budget and the goals, in words.
    pub goal: String,
    pub is_met: bool,
    /// How many calibration samples were held back. With none, the figures are from those that calibrate.
    pub held_back: usize,
    /// In the order in which they were tried.
    pub curve: Vec<Tried>,
    /// The index in `curve` of the recipe that was written.
    pub chosen: usize,
    pub outliers: Vec<Outliers>,
    /// The text of the recipe that was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recipe: Option<String>,
}

/// A recipe, and its worst output on the samples that were held back.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Tried {
    pub label: String,
    pub mean_weight_bits: Number,
    pub sqnr_db: Number,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kl: Option<Number>,
}

/// Input channels of a layer that are far larger than the rest.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Outliers {
    pub node: String,
    pub module: String,
    pub channels: Vec<usize>,
    /// The largest one's root mean square, over the median channel's.
    pub ratio: Number,
}

/// What a layer is made of. Only a gate stores it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    /// A checksum of the operators and their arguments.
    pub operator: String,
    /// A checksum of the stored tensors that it reads.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub weight: String,
    /// Its result's encoding, and its weights' kind, in words.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub encoding: String,
    /// The standard deviation of the samples' SQNRs here, the greater of the total's and the local one's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spread_db: Option<Number>,
}
