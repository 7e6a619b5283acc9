//! What is left once the activations are paired: the constants, and the reasons for the rest.

use std::collections::HashSet;

use driftscope_graph::{Node, Op, ValueId};
use driftscope_reference::Program;

use super::topology::region;
use super::{STRONG_DB, Search, WEAK_DB, computes, rearranges};
use crate::Result;
use crate::align::{Layout, Likeness, Pair, Scale, real};
use crate::report::{Found, Side, Unaligned};

impl Search<'_> {
    /// The stored operands of each pair's operators.
    pub(super) fn constant_pairs(&self, baseline: &Program) -> Result<Vec<Pair>> {
        let stored = |program: &Program, end: ValueId, is_paired: &dyn Fn(ValueId) -> bool| {
            let graph = program.graph();
            let (inside, border) = region(graph, end, |input| is_paired(input) || program.is_fixed(input));
            let named = |value: ValueId| {
                std::iter::successors(Some(value), |&value| {
                    graph[value].inputs.first().copied().filter(|_| rearranges(&graph[value].op))
                })
                .find(|&value| graph[value].name.is_some())
            };
            let values: Vec<ValueId> = border
                .into_iter()
                .filter(|&value| program.is_fixed(value))
                .filter_map(named)
                .filter(|&value| graph[value].dtype.is_float() || graph[value].encoding.is_some())
                .collect();
            (values, inside.iter().filter(|&&inner| matches!(graph[inner].op, Op::BatchNorm { .. })).count())
        };
        let (mut pairs, mut taken) = (Vec::new(), HashSet::new());
        for link in self.links.values().filter(|link| !link.is_echo) {
            let (own, norms) = stored(baseline, link.pair.baseline, &|value| self.partners.contains_key(&value));
            let (others, other_norms) =
                stored(self.candidate, link.pair.candidate, &|value| self.links.contains_key(&value));
            for value in
                own.into_iter().filter(|&value| norms == other_norms && !others.is_empty() && taken.insert(value))
            {
                let (truth, mut found) = (real(self.baseline, value, baseline.fixed_value(value)?), Vec::new());
                for &other in others.iter().filter(|&&other| {
                    self.graph()[other].shape().is_none_or(|shape| shape.iter().product::<usize>() == truth.len())
                }) {
                    let tensor = real(self.graph(), other, self.candidate.fixed_value(other)?);
                    // Where the result is wrong, a transposed weight may be why, so it must not be explained away.
                    let layouts = if link.db < WEAK_DB && tensor.shape() == truth.shape() {
                        vec![Layout::Same]
                    } else {
                        Layout::options(tensor.shape(), truth.shape())
                    };
                    found.extend(
                        (tensor.len() == truth.len() && truth.len() > 1)
                            .then(|| (other, Likeness::among(&truth, &tensor, None, layouts))),
                    );
                }
                let is_sole = found.len() == 1 && link.db < STRONG_DB;
                let best = found
                    .into_iter()
                    .max_by(|a, b| a.1.db.total_cmp(&b.1.db))
                    .filter(|(_, likeness)| is_sole || likeness.db >= WEAK_DB);
                pairs.extend(best.map(|(other, Likeness { db, layout, .. })| {
                    let found = if db >= WEAK_DB { Found::Values } else { Found::Topology };
                    Pair {
                        baseline: value,
                        candidate: other,
                        encoding: self.graph()[other].encoding.clone(),
                        scale: Scale::Stored,
                        layout,
                        found,
                    }
                }));
            }
        }
        Ok(pairs)
    }
}

pub fn unaligned(program: &Program, side: Side, paired: &HashSet<ValueId>) -> Vec<Unaligned> {
    let left = program.graph().nodes().filter(|(value, node)| node.name.is_some() && !paired.contains(value));
    let reason = |value: ValueId, node: &Node| match () {
        _ if program.is_fixed(value) => {
            "it is a constant that the other side has folded, packed or stored without its scale"
        }
        _ if !node.dtype.is_float() && node.dtype.size() > 2 && node.encoding.is_none() => {
            "it is an accumulator or an index that the other side does not have"
        }
        _ if !computes(&node.op) && node.encoding.is_none() => {
            "it only moves elements, and the other side has no such step"
        }
        _ => "no tensor near it on the other side has its values: it is fused or spelled out there, or wrong",
    };
    left.map(|(value, node)| Unaligned::new(node.label(), side, reason(value, node))).collect()
}
