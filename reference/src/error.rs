//! Why a node could not be computed.

use driftscope_graph::{Node, ShapeError, Tensor};

#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error(transparent)]
    Shape(#[from] ShapeError),
    #[error("{0}")]
    Operands(String),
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

#[derive(Debug, thiserror::Error)]
#[error("node `{node}` ({op}) cannot run on {operands}: {cause}{place}")]
pub struct RunError {
    pub node: String,
    op: String,
    operands: String,
    place: String,
    cause: Box<KernelError>,
}

impl RunError {
    pub(crate) fn new(node: &Node, operands: &[Tensor], cause: KernelError) -> Self {
        Self {
            node: node.label().to_owned(),
            op: node.origin.op.clone(),
            operands: format!("{operands:?}"),
            place: node.origin.source.as_ref().map_or_else(String::new, |source| format!(" (at {source})")),
            cause: Box::new(cause),
        }
    }
}
