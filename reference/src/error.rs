//! Why a node could not be computed.

use std::sync::Arc;

use driftscope_graph::{Node, ShapeError, Tensor};

#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error(transparent)]
    Shape(#[from] ShapeError),
    #[error("{0}")]
    Operands(String),
    #[error("index {index} is outside axis {axis}, which has {size} entries")]
    Index { index: i64, axis: usize, size: i64 },
}

pub type Result<T> = std::result::Result<T, KernelError>;

macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::KernelError::Operands(format!($($message)*)))
    };
}

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            refuse!($($message)*);
        }
    };
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("node `{node}` ({op}) cannot run on {operands}: {cause}{place}")]
pub struct RunError {
    pub node: String,
    op: String,
    operands: String,
    place: String,
    cause: Arc<KernelError>,
}

impl RunError {
    /// Whether the operands' values stopped the run, as they would on any runtime, and not their shapes or types.
    pub fn is_caused_by_values(&self) -> bool {
        matches!(*self.cause, KernelError::Index { .. })
    }

    pub(crate) fn new(node: &Node, operands: &[Tensor], cause: KernelError) -> Self {
        Self {
            node: node.label().to_owned(),
            op: node.origin.op.clone(),
            operands: format!("{operands:?}"),
            place: node.origin.source.as_ref().map_or_else(String::new, |source| format!(" (at {source})")),
            cause: Arc::new(cause),
        }
    }
}
