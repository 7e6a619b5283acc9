//! How far apart two tensors are, what an output means, and when it is damaged.

mod expected;
pub mod judgement;
mod layout;
pub mod logits;
mod matches;
mod meaning;
pub mod metrics;
mod number;
mod output;
mod parts;
mod reals;
pub mod report;
mod roles;
mod signal;
mod slices;
mod spread;
pub mod task;

pub use expected::{Expected, Tail, real};
pub use layout::Layout;
pub use meaning::{Meaning, is_logits};
pub use number::{Number, figure, percent};
pub use output::{OutputRow, SampleNames};
pub use roles::Roles;
pub use spread::Scatter;
