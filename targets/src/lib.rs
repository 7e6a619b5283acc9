//! Targets as lowerings: prepare a graph, calibrate it, and lower it to the target's arithmetic.

mod calibrate;
mod chips;
mod flow;
mod integer;
mod narrowing;
mod prepare;
mod quantize;
mod recipe;
mod rounding;
mod selectors;
mod settings;
mod target;
mod toml_file;

pub use calibrate::Trail;
pub use chips::{Chip, ChipRule, Consequence, Refusal, Sdk};
pub use flow::{Flow, Lowered, float_baseline};
pub use prepare::Replacement;
pub use quantize::pairs::{has_own_encodings, named_by_producer};
pub use recipe::{Recipe, Scales, scales_key};
pub use selectors::{glob_of, rules_for};
pub use settings::settings_by_node;
pub use target::{Backend, Scheme, Target};
pub use toml_file::{Patterns, enclosing_modules, parse_versioned};

#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    /// A target, chip or recipe that cannot be used, and what to write instead.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Run(#[from] driftscope_reference::RunError),
}

type Result<T> = std::result::Result<T, TargetError>;
