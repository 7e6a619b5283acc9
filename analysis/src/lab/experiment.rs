//! The same run with something changed.

use driftscope_graph::{NodeSet, OriginId, Tensor, ValueId};
use driftscope_targets::Edit;

use super::Alteration;

/// Which nodes are the candidate's and which the baseline's, in which arithmetic, and with which edits.
#[derive(Clone, PartialEq, Default)]
pub struct Experiment {
    nodes: NodeSet,
    /// Whether `nodes` are the candidate's, and not the baseline's.
    is_only: bool,
    pub arithmetic: Arithmetic,
    pub edits: Vec<Edit>,
    /// To a second artifact.
    pub alterations: Vec<Alteration>,
    pub patch: Option<Patch>,
}

/// How the candidate's nodes compute.
#[derive(Clone, PartialEq, Default)]
pub enum Arithmetic {
    #[default]
    Own,
    /// In float, between their roundings or their quantize and dequantize pairs.
    Simulated,
    /// These in integers, and the others simulated.
    OwnIn(NodeSet),
    /// In float, and clipped to their encodings' ranges.
    Clipped,
}

/// Reals in place of one of the baseline's tensors.
#[derive(Clone)]
pub struct Patch(pub ValueId, pub Tensor);

impl PartialEq for Patch {
    fn eq(&self, other: &Self) -> bool {
        (self.0, self.1.identity()) == (other.0, other.1.identity())
    }
}

impl Experiment {
    /// The candidate as it is.
    pub fn whole() -> Self {
        Self::default()
    }

    /// The candidate, with these nodes exact.
    pub fn without(exact: &NodeSet) -> Self {
        Self { nodes: exact.clone(), ..Self::whole() }
    }

    /// The baseline, with the error of these nodes' tensors.
    pub fn only(inexact: &NodeSet) -> Self {
        Self { is_only: true, arithmetic: Arithmetic::Simulated, ..Self::without(inexact) }
    }

    pub fn patched(value: ValueId, reals: &Tensor) -> Self {
        Self { patch: Some(Patch(value, reals.clone())), ..Self::only(&NodeSet::default()) }
    }

    pub fn computing(self, arithmetic: Arithmetic) -> Self {
        Self { arithmetic, ..self }
    }

    pub fn edited<'a>(mut self, edits: impl IntoIterator<Item = &'a Edit>) -> Self {
        self.edits.extend(edits.into_iter().cloned());
        self
    }

    pub fn altered(mut self, alterations: &[Alteration]) -> Self {
        self.alterations.extend_from_slice(alterations);
        self
    }

    /// With these nodes exact too.
    pub fn also_without(mut self, exact: &NodeSet) -> Self {
        self.nodes = if self.is_only { &self.nodes - exact } else { &self.nodes | exact };
        self
    }

    pub fn is_exact(&self, node: OriginId) -> bool {
        self.nodes.contains(node) != self.is_only
    }
}
