//! What a candidate owes its caller whatever its arithmetic: every output and buffer, in its size, order and place.

use driftscope_graph::ValueId;

#[derive(Clone, Debug)]
pub enum Fault {
    Missing,
    /// A buffer that the candidate does not write.
    Unwritten,
    /// The baseline's shape and the candidate's.
    Size([Vec<usize>; 2]),
    Transposed(Vec<usize>),
    /// It has the values of this other output.
    Swapped(String),
    /// A dump has it in some samples, and not in this one.
    FileMissing {
        sample: usize,
    },
    FileSize {
        sample: usize,
        shape: Vec<usize>,
        found: String,
    },
}

#[derive(Clone, Debug)]
pub struct Breach {
    /// Of the output or buffer, or else of the node that a dump's file is for.
    pub name: String,
    pub value: ValueId,
    pub candidate_node: Option<String>,
    pub fault: Fault,
}

impl Breach {
    pub fn new(name: &str, value: ValueId, fault: Fault) -> Self {
        Self { name: name.to_owned(), value, candidate_node: None, fault }
    }

    pub fn at(self, candidate_node: &str) -> Self {
        Self { candidate_node: Some(candidate_node.to_owned()), ..self }
    }

    /// For the table of outputs.
    pub fn in_brief(&self) -> String {
        match &self.fault {
            Fault::Missing => "no counterpart".to_owned(),
            Fault::Unwritten => "no write".to_owned(),
            Fault::Size([own, other]) => format!("the shape {other:?} for {own:?}"),
            Fault::Transposed(order) => format!("its axes in the order {order:?}"),
            Fault::Swapped(other) => format!("the values of `{other}`"),
            Fault::FileMissing { .. } => "a missing file".to_owned(),
            Fault::FileSize { .. } => "a file of another size".to_owned(),
        }
    }
}
