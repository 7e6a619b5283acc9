//! A differential accuracy debugger for neural networks on edge accelerators.
//!
//! Each command is a function of the same name.
//!
//! ```
//! let mut options = driftscope::DiffOptions::new("fixtures/models/llama-outlier.pt2");
//! options.targets = vec!["float:fp16".into()];
//! let report = driftscope::diff(&options, &())?;
//! assert_eq!(report.findings[0].kind, driftscope::report::Kind::Overflow);
//! # Ok::<(), driftscope::Error>(())
//! ```

mod bisect;
mod catalogue;
mod classes;
mod decode;
mod diff;
mod error;
mod export;
mod fixes;
mod gate;
mod inspect;
mod labels;
mod provenance;
mod run;
mod samples;
mod sentences;
mod setup;
mod simulator;
mod text;
mod tune;

pub use bisect::bisect;
pub use catalogue::{Catalogue, targets};
pub use decode::{DecodeOptions, decode};
pub use diff::{DiffOptions, diff};
pub use driftscope_analysis::{Goal, Number, Progress, Thresholds, report};
pub use driftscope_graph::ErrorKind;
pub use driftscope_reference::set_memory_budget;
pub use error::Error;
pub use export::{ExportOptions, export};
pub use fixes::{FixFile, recipe_with_fixes};
pub use gate::{GateOptions, gate};
pub use inspect::{InspectOptions, Inspection, inspect};
pub use provenance::{read_report, record_provenance};
pub use run::{RunOptions, RunSummary, run};
pub use setup::Setup;
pub use tune::{TuneOptions, tune};
