//! Which tensors of two graphs correspond.

mod feed;
mod likeness;
mod misplaced;
mod search;

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::{DType, Encoding, Graph, Tensor, ValueId};
pub use driftscope_measures::{Layout, real};
use driftscope_reference::{dequantize, quantize};
pub use feed::Feed;
pub use likeness::{BETTER_DB, Likeness, Scale};
pub use misplaced::misplaced;
pub use search::by_value;

use crate::breach::Breach;
use crate::report::{Found, Side, Unaligned};

#[derive(Clone, Debug)]
pub struct Pair {
    pub baseline: ValueId,
    pub candidate: ValueId,
    /// What the candidate's codes stand for, where the baseline has reals.
    pub encoding: Option<Arc<Encoding>>,
    pub scale: Scale,
    pub layout: Layout,
    pub found: Found,
}

impl Pair {
    fn of_lowering(baseline: &Graph, own: ValueId, candidate: &Graph, other: ValueId) -> Self {
        let is_real = baseline[own].dtype.is_float() || baseline[own].encoding.is_some();
        Self {
            baseline: own,
            candidate: other,
            encoding: candidate[other].encoding.clone().filter(|_| is_real),
            scale: Scale::Stored,
            layout: Layout::Same,
            found: Found::Lowering,
        }
    }

    /// The candidate's tensor in the terms of the baseline's, which has `shape`.
    pub fn comparable(&self, candidate: Tensor, shape: &[usize]) -> Tensor {
        let reals =
            self.encoding.as_ref().and_then(|encoding| dequantize(&candidate, encoding).ok()).unwrap_or(candidate);
        self.layout.apply(&reals, shape).unwrap_or(reals)
    }

    /// The baseline's tensor in the terms of the candidate's, which has `shape` and `dtype`.
    pub fn substitute(&self, baseline: &Tensor, shape: &[usize], dtype: DType) -> Option<Tensor> {
        let reals = self.layout.inverse().apply(baseline, shape)?;
        Some(self.encoding.as_ref().and_then(|encoding| quantize(&reals, encoding).ok()).unwrap_or(reals).cast(dtype))
    }
}

#[derive(Default)]
pub struct Alignment {
    /// In the candidate's order.
    pub pairs: Vec<Pair>,
    /// Outputs and written buffers, each with the baseline's name for it.
    pub outputs: Vec<(String, Pair)>,
    pub breaches: Vec<Breach>,
    pub unaligned: Vec<Unaligned>,
    pub feed: Feed,
}

impl Alignment {
    /// The values inside decompositions, each with its label.
    pub fn steps(decomposed: &Graph, candidate: &Graph) -> Vec<(Pair, Arc<str>)> {
        let mut own: HashMap<_, _> =
            decomposed.nodes().filter_map(|(value, node)| Some((node.step.as_ref()?, value))).collect();
        let paired = |(value, node): (ValueId, &driftscope_graph::Node)| {
            let label = node.step.as_ref()?;
            Some((Pair::of_lowering(decomposed, own.remove(label)?, candidate, value), label.clone()))
        };
        candidate.nodes().filter_map(paired).collect()
    }

    /// For a lowering of the baseline, which hands each name on. `dropped` says why some are gone.
    pub fn by_name(baseline: &Graph, candidate: &Graph, dropped: &HashMap<String, String>) -> Self {
        let (names, kept) = (baseline.by_name(), candidate.by_name());
        let pair = |own: ValueId, other: ValueId| Pair::of_lowering(baseline, own, candidate, other);
        let pairs = candidate
            .nodes()
            .filter_map(|(value, node)| Some(pair(*names.get(node.name.as_deref()?)?, value)))
            .collect();
        let results = baseline.named_results().zip(candidate.results());
        let outputs = results.map(|((name, own), other)| (name.to_owned(), pair(own, other))).collect();
        let gone =
            baseline.nodes().filter_map(|(_, node)| node.name.as_deref()).filter(|name| !kept.contains_key(name));
        let reason =
            |name: &str| dropped.get(name).map_or("the target computes it as part of a later operator", String::as_str);
        Self {
            pairs,
            outputs,
            breaches: Vec::new(),
            unaligned: gone.map(|name| Unaligned::new(name, Side::Baseline, reason(name))).collect(),
            feed: Feed::default(),
        }
    }
}
