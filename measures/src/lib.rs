//! How far apart two tensors are, and when an output is damaged. It runs no graph.

pub mod judgement;
mod layout;
pub mod logits;
pub mod metrics;
mod number;
pub mod report;
mod roles;
mod slices;

pub use layout::Layout;
pub use number::{Number, figure};
pub use roles::Roles;
