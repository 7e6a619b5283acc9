//! Targets as lowerings: prepare a graph, calibrate it, and lower it to the target's arithmetic.

mod calibrate;
mod change;
mod chips;
mod edit;
mod flow;
mod integer;
mod json_recipe;
mod lowered;
mod narrowing;
mod prepare;
mod quantize;
mod recipe;
mod resolved;
mod rounding;
mod runtime_cpu;
mod selectors;
mod settings;
mod target;
mod toml_file;
mod transform;
mod vendors;
mod written;

pub use calibrate::{Extent, Trail};
pub use change::{Change, Grouping, ObserverKind};
pub use chips::{Chip, ChipRule, Consequence, Refusal, Sdk};
pub use edit::{Cure, Edit};
pub use flow::{Flow, float_baseline};
pub use json_recipe::{OBSERVER_KEY, json_recipe};
pub use lowered::Lowered;
pub use prepare::Replacement;
pub use quantize::pairs::{has_own_encodings, named_by_producer};
pub use quantize::searched_scales;
pub use recipe::{Options, Recipe, Scales, scales_key};
pub use resolved::settings_by_node;
pub use runtime_cpu::with_rounded_matmul_inputs;
pub use target::{Scheme, Target};
pub use toml_file::{Patterns, enclosing_modules, parse_versioned};
pub use transform::{Balancing, Transformed, Vector, bias_corrections, joined_outputs, rescalable_norms};
pub use vendors::{BACKENDS, Backend, FlowName, Runner};
pub use written::{as_written, kernel_fault};

#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    /// A target, chip or recipe that cannot be used, and what to write instead.
    #[error("{0}")]
    Invalid(String),
    /// A target that cannot take this model.
    #[error("{0}")]
    Unfit(String),
    #[error(transparent)]
    Run(#[from] driftscope_reference::RunError),
}

type Result<T> = std::result::Result<T, TargetError>;
