//! An artifact as its own runtime computes it.

use driftscope_graph::{Class, Graph, Op};

use crate::integer::{Integers, lower};
use crate::vendors::litert::LITERT;

/// A `.tflite` gets LiteRT's integer kernels in place of its pairs. The graph is to be run, and no value replaced in it.
pub fn as_written(graph: &Graph) -> Graph {
    let Some(vendor) = LITERT.vendor().filter(|_| graph.nodes().any(|(_, node)| node.origin.class == Class::LiteRt))
    else {
        return graph.clone();
    };
    without_round_trips(&lower(graph, Some(Integers { chip: &vendor.arithmetic, truncates: false }), &|_| false))
}

/// A layer reads the one before it with the channels first, as that was computed. The channels-last tensor between them is
/// then made only if it is asked for.
fn without_round_trips(graph: &Graph) -> Graph {
    graph.rewrite(|rw, value| {
        let node = &graph[value];
        let Op::Permute(second) = &node.op else { return rw.copy(value) };
        let before = &graph[graph.skip_identities(node.inputs[0])];
        let is_undone =
            |first: &[usize]| second.iter().map(|&axis| first.get(axis).copied()).eq((0..first.len()).map(Some));
        match &before.op {
            Op::Permute(first) if node.name.is_none() && is_undone(first) => rw.moved(before.inputs[0]),
            _ => rw.copy(value),
        }
    })
}
