//! Which tensors of two graphs correspond.

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::{Encoding, Graph, Tensor, ValueId};
use driftscope_reference::{dequantize, quantize};

use crate::report::{Side, Unaligned};

#[derive(Clone, Debug)]
pub struct Pair {
    pub baseline: ValueId,
    pub candidate: ValueId,
    /// What the candidate's codes stand for, where the baseline has reals.
    pub encoding: Option<Arc<Encoding>>,
}

impl Pair {
    /// The candidate's tensor in the baseline's terms.
    pub fn comparable(&self, candidate: Tensor) -> Tensor {
        self.encoding.as_ref().and_then(|encoding| dequantize(&candidate, encoding).ok()).unwrap_or(candidate)
    }

    /// The baseline's tensor in the terms of the candidate, whose own tensor is `like`.
    pub fn substitute(&self, baseline: &Tensor, like: &Tensor) -> Tensor {
        self.encoding
            .as_ref()
            .and_then(|encoding| quantize(baseline, encoding).ok())
            .unwrap_or_else(|| baseline.cast(like.dtype()))
    }
}

pub struct Alignment {
    /// In the candidate's order.
    pub pairs: Vec<Pair>,
    pub outputs: Vec<Pair>,
    pub unaligned: Vec<Unaligned>,
}

impl Alignment {
    /// For a lowering of the baseline, which hands each name on. `dropped` says why some are gone.
    pub fn by_name(baseline: &Graph, candidate: &Graph, dropped: &HashMap<String, String>) -> Self {
        let (names, kept) = (baseline.by_name(), candidate.by_name());
        let pair = |own: ValueId, other: ValueId| Pair {
            baseline: own,
            candidate: other,
            encoding: candidate[other].encoding.clone().filter(|_| baseline[own].dtype.is_float()),
        };
        let pairs = candidate
            .nodes()
            .filter_map(|(value, node)| Some(pair(*names.get(node.name.as_deref()?)?, value)))
            .collect();
        let outputs =
            baseline.outputs.iter().zip(&candidate.outputs).map(|(own, other)| pair(own.value, other.value)).collect();
        let gone =
            baseline.nodes().filter_map(|(_, node)| node.name.as_deref()).filter(|name| !kept.contains_key(name));
        let unaligned = |name: &str| {
            let reason = dropped.get(name).map_or("the target computes it as part of a later operator", String::as_str);
            Unaligned { node: name.to_owned(), side: Side::Baseline, reason: reason.to_owned() }
        };
        Self { pairs, outputs, unaligned: gone.map(unaligned).collect() }
    }
}
