//! A differential accuracy debugger for neural networks on edge accelerators.
//!
//! [`diff`], [`run`] and [`inspect`] do what the commands of the same names do.
//!
//! ```
//! let mut options = driftscope::DiffOptions::new("fixtures/models/llama-outlier.pt2");
//! options.targets = vec!["float:fp16".into()];
//! let report = driftscope::diff(&options, &())?;
//! assert_eq!(report.findings[0].kind, driftscope::report::Kind::Overflow);
//! # Ok::<(), driftscope::Error>(())
//! ```

mod diff;
mod inspect;
mod run;
mod setup;

pub use diff::{DiffOptions, diff};
pub use driftscope_analysis::{Number, Progress, report};
pub use inspect::{Inspection, inspect};
pub use run::{RunOptions, RunSummary, run};
pub use setup::Setup;

/// Why the job could not be done. Its message names the file or the node, and what to do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn of(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string())
    }

    fn in_file(path: &std::path::Path, cause: impl std::fmt::Display) -> Self {
        Self(format!("{}: {cause}", path.display()))
    }
}
