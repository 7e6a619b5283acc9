//! An artifact as its own runtime computes it.

use driftscope_graph::{Class, Graph};

use crate::integer::{Integers, lower};
use crate::vendors::litert::LITERT;

/// A `.tflite` gets LiteRT's integer kernels in place of its pairs.
pub fn as_written(graph: &Graph) -> Graph {
    match LITERT.vendor().filter(|_| graph.nodes().any(|(_, node)| node.origin.class == Class::LiteRt)) {
        Some(vendor) => lower(graph, Some(Integers { chip: &vendor.arithmetic, truncates: false }), &|_| false),
        None => graph.clone(),
    }
}
