//! The executor that runs every graph, and its float and integer kernels.

#[macro_use]
mod error;
mod byte_pairs;
mod gemm;
mod kernels;
mod program;
mod run;
mod scratch;
mod simd;
mod store;

pub use byte_pairs::BytePairs;
pub use error::{KernelError, RunError};
pub use kernels::quantize::{Groups, dequantize, quantize};
pub use kernels::unary::{apply as apply_unary, apply_in_place};
pub use kernels::{Overflow, compute, fixed};
pub use program::Program;
pub use run::Run;
pub use simd::vectorized;
pub use store::set_memory_budget;
