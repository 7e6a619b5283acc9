//! Targets as lowerings: prepare a graph, calibrate it, and lower it to the target's arithmetic.

mod calibrate;
mod chips;
mod flow;
mod integer;
mod prepare;
mod quantize;
mod recipe;
mod rounding;
mod settings;
mod target;

pub use calibrate::Trail;
pub use chips::{Chip, Refusal};
pub use flow::{Flow, Lowered, float_baseline};
pub use prepare::Replacement;
pub use quantize::pairs::{has_own_encodings, named_by_producer};
pub use recipe::Recipe;
pub use target::{Backend, Scheme, Target};

#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    /// A target, chip or recipe that cannot be used, and what to write instead.
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Run(#[from] driftscope_reference::RunError),
}

type Result<T> = std::result::Result<T, TargetError>;
