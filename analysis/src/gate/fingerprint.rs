//! What a layer is made of, so that a gate can say what has changed there.

use std::collections::{BTreeSet, HashMap, HashSet};

use crc32fast::Hasher;
use driftscope_graph::{Granularity, Graph, Op, ValueId};

use super::baseline::rounded;
use crate::lab::Measured;
use crate::lockstep::Row;
use crate::report::{Comparison, Fingerprint, Found};
use crate::{Number, figure};

struct Side<'a> {
    graph: &'a Graph,
    fixed: Vec<bool>,
    /// The aligned values that vary, where a layer ends.
    ends: HashSet<ValueId>,
    checksums: HashMap<ValueId, u32>,
}

impl<'a> Side<'a> {
    fn new(graph: &'a Graph, aligned: impl Iterator<Item = ValueId>) -> Self {
        let fixed = graph.fixed_values();
        Self { graph, ends: aligned.filter(|value| !fixed[value.index()]).collect(), fixed, checksums: HashMap::new() }
    }

    /// In an order that does not depend on how the graph is numbered.
    fn layer(&self, end: ValueId) -> Vec<ValueId> {
        let (mut nodes, mut seen, mut at) = (vec![end], HashSet::new(), 0);
        while let Some(&next) = nodes.get(at) {
            nodes.extend(
                self.graph[next].inputs.iter().filter(|input| !self.ends.contains(input) && seen.insert(**input)),
            );
            at += 1;
        }
        nodes
    }

    fn hash(&mut self, end: ValueId, operators: &mut Hasher, weights: &mut Vec<u32>) {
        for value in self.layer(end) {
            match &self.graph[value].op {
                Op::Constant(tensor, _) | Op::State(tensor) if tensor.len() > 1 && self.graph[value].name.is_some() => {
                    weights.push(*self.checksums.entry(value).or_insert_with(|| crc32fast::hash(tensor.bytes())));
                }
                Op::Constant(tensor, _) => operators.update(tensor.bytes()),
                // These follow from encodings.
                Op::Identity | Op::Quantize(_) | Op::Dequantize(_) | Op::Rescale(_) => {}
                Op::IntProduct(sum) => operators.update(&serde_json::to_vec(&sum.product).unwrap_or_default()),
                op => operators.update(&serde_json::to_vec(op).unwrap_or_default()),
            }
        }
    }

    fn weight_kinds(&self, end: ValueId) -> BTreeSet<String> {
        let kind = |value: ValueId| match &self.graph[value].op {
            Op::Quantize(own) | Op::Dequantize(own)
                if self.fixed[value.index()] && own.bits() <= 16 && self.graph[value].rank() > Some(1) =>
            {
                let grouping = match own.granularity {
                    _ if own.is_per_tensor() => "by tensor",
                    Granularity::Blocks(_) => "in blocks",
                    _ => "by channel",
                };
                Some(format!("weights of {} bits {grouping}", own.bits()))
            }
            _ => None,
        };
        self.layer(end).into_iter().filter_map(kind).collect()
    }
}

/// For the rows that a gate keeps: those that compute something from the inputs.
pub(crate) fn take_fingerprints(comparison: &mut Comparison, measured: Measured) {
    let Measured { baseline, measurement, .. } = measured;
    let pairs = || measurement.rows.iter().map(|row| &row.pair);
    let mut own = Side::new(baseline.graph(), pairs().map(|pair| pair.baseline));
    let mut other = measured.program().map(|program| Side::new(program.graph(), pairs().map(|pair| pair.candidate)));
    for (row, Row { pair, scatter, .. }) in comparison.tensors.iter_mut().zip(&measurement.rows) {
        let only_moves = matches!(
            baseline.graph()[pair.baseline].op,
            Op::Identity | Op::Reshape | Op::Permute(_) | Op::Expand | Op::Slice { .. }
        );
        if baseline.program.is_fixed(pair.baseline) || (only_moves && pair.found == Found::Lowering) {
            continue;
        }
        let (mut operators, mut weights) = (Hasher::new(), Vec::new());
        own.hash(pair.baseline, &mut operators, &mut weights);
        // A lowering's operators follow from the baseline's and from the encodings.
        other
            .iter_mut()
            .filter(|_| pair.found != Found::Lowering)
            .for_each(|other| other.hash(pair.candidate, &mut operators, &mut weights));
        let result = row
            .encoding
            .as_ref()
            .map(|own| format!("{} bits, scale {}, zero point {}", own.bits, figure(own.scale.0), own.zero_point));
        let encoding: Vec<String> =
            result.into_iter().chain(other.iter().flat_map(|other| other.weight_kinds(pair.candidate))).collect();
        let weight = weights.into_iter().reduce(|all, next| all.rotate_left(7) ^ next);
        row.fingerprint = Some(Fingerprint {
            operator: format!("{:08x}", operators.finalize()),
            weight: weight.map_or(String::new(), |checksum| format!("{checksum:08x}")),
            encoding: encoding.join("; "),
            spread_db: scatter.iter().filter_map(|own| own.deviation()).reduce(f64::max).map(|db| rounded(Number(db))),
        });
    }
}
