//! Readers and writers of artifacts and tensor files. No format's own types leave this crate.

#[macro_use]
mod error;
mod archive;
mod artifact;
mod aten;
mod bytes;
mod compose;
mod contents;
mod dump;
mod einsum;
mod encodings;
mod flatbuffer;
mod fold;
mod litert;
mod onnx;
mod output;
mod pt2;
mod pte;
mod reserved;
mod samples;
mod statistics;
mod stored;
mod tensors;
mod term;
mod tosa;
mod unroll;
mod until;
mod xnnpack;

pub use artifact::{Artifact, Reading, methods};
pub use contents::{Contents, Delegate, Port, UNTIL_ADVICE};
pub use dump::{Dump, Dumped};
pub use encodings::{Assigned, read_encodings, write_encodings};
pub use error::FormatError;
pub use onnx::{Rewiring, write_amended, write_qdq};
pub use output::{RunWriter, write_atomically, write_npy};
pub use pte::{Instruction, instruction};
pub use reserved::{Reserved, check_folder};
pub use samples::{Sample, Samples, samples_in};
pub use stored::write_graph;
pub use tensors::{read_tensors, write_safetensors};
