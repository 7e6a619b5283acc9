//! The one typed graph that every importer produces, every target rewrites and the executor runs.

mod builder;
mod dtype;
mod encoding;
mod error_kind;
mod graph;
mod infer;
mod mathematics;
pub mod maybe_infinite;
mod minifloat;
pub mod op;
mod origin;
mod permutes;
mod rewrite;
mod shorten;
mod size;
mod suggest;
mod tensor;
mod transpose;
mod walk;

pub use builder::Builder;
pub use dtype::{Bool, DType, Element};
pub use encoding::{BLOCK_LEVELS, Encoding, Given, Granularity};
pub use error_kind::ErrorKind;
pub use graph::{Dims, Graph, Input, Node, Output, State, Symbol, ValueId};
pub use half::{bf16, f16};
pub use infer::broadcast_dims;
pub use op::Op;
pub use origin::{Class, NodeSet, Origin, OriginId, in_a_sentence, is_among, shortened};
pub use rewrite::Rewriter;
pub use size::Size;
pub use suggest::{did_you_mean, nearest};
pub use tensor::{MAX_ELEMENTS, ShapeError, Storage, Tensor, contiguous_strides, element_count};
pub use walk::{CHUNK, Walk, broadcast_shape, broadcast_strides, fill_chunks};
