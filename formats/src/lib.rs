//! Readers and writers of artifacts and tensor files. No format's own types leave this crate.

#[macro_use]
mod error;
mod archive;
mod artifact;
mod aten;
mod bytes;
mod einsum;
mod output;
mod pt2;
mod samples;
mod tensors;

pub use artifact::Artifact;
pub use error::FormatError;
pub use output::{RunWriter, write_atomically};
pub use samples::{Sample, Samples};
pub use tensors::read_tensors;
