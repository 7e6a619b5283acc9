//! Compares graphs tensor by tensor and explains the differences. It returns data, and renders nothing.

mod align;
mod baseline;
mod bisect;
mod breach;
mod comparison;
mod cost;
mod decode;
mod detail;
mod diagnose;
mod diff;
mod dump;
mod first_token;
mod gate;
mod glimpse;
mod job;
mod lab;
mod lockstep;
pub mod report;
mod results;
mod scores;
mod surroundings;
mod transforms;
mod tune;
mod versus;
mod without_vnni;

pub use bisect::{Repro, ReproSide};
pub use decode::{DecodeJob, Feeding, Io, Model, StepFolder, Vocabulary, decode, text_samples};
pub use diagnose::{refusals, unusable_scales};
pub use diff::diff;
use driftscope_graph::{ErrorKind, Tensor};
pub use driftscope_measures::judgement::{Thresholds, compare_output};
pub use driftscope_measures::{Number, figure, percent};
pub use dump::{DumpSource, DumpedTensor, dumped_names};
pub use gate::{GateBaseline, Tolerances};
pub use job::{Job, Purpose, calibrate, calibrated};
pub use lockstep::samples_at_once;
pub use results::Results;
pub use transforms::SAME_FUNCTION_DB;
pub use tune::{Draft, Entry, Goal, tune};
pub use versus::{diff_artifacts, diff_dump};
pub use without_vnni::WithoutVnni;

#[derive(Debug, thiserror::Error)]
pub enum AnalysisError {
    #[error(transparent)]
    Target(#[from] driftscope_targets::TargetError),
    #[error(transparent)]
    Run(#[from] driftscope_reference::RunError),
    /// Two sides that cannot be compared.
    #[error("{0}")]
    Mismatch(String),
    /// Roles that could not be inferred, with an `--io` file to fill in.
    #[error("{problem}")]
    Ambiguous { problem: String, template: String },
    /// The caller's own, from reading a sample or storing a result.
    #[error("{1}")]
    File(ErrorKind, String),
}

impl AnalysisError {
    fn no_classes() -> Self {
        Self::Mismatch(
            "--labels needs an output with one row of class scores for each sample, on both sides".to_owned(),
        )
    }
}

type Result<T> = std::result::Result<T, AnalysisError>;

/// Samples that are read as they are needed, so that any number of them fits in memory.
pub trait SampleSource: Sync {
    fn count(&self) -> usize;
    /// In the order of the baseline's inputs.
    fn load(&self, index: usize) -> Result<Vec<Tensor>>;
    /// What to call it in a sentence.
    fn name(&self, index: usize) -> String {
        format!("sample {index}")
    }
    /// Its path, if it has a file.
    fn file(&self, _index: usize) -> Option<String> {
        None
    }
    /// Its class, if it has a label.
    fn label(&self, _index: usize) -> Option<usize> {
        None
    }
    fn class_name(&self, _class: usize) -> Option<&str> {
        None
    }
    /// As a `data:` URL, if it is an image.
    fn thumbnail(&self, _index: usize) -> Option<String> {
        None
    }
}

impl SampleSource for Vec<Vec<Tensor>> {
    fn count(&self) -> usize {
        self.len()
    }

    fn load(&self, index: usize) -> Result<Vec<Tensor>> {
        Ok(self[index].clone())
    }
}

/// Hears of long work.
pub trait Progress: Sync {
    /// `steps` is `None` where their number is not known.
    fn start(&self, task: &str, steps: Option<usize>);
    fn advance(&self);
}

/// Ignores it.
impl Progress for () {
    fn start(&self, _: &str, _: Option<usize>) {}
    fn advance(&self) {}
}
