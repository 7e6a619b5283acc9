//! The flows to an accelerator that has no int64 compute indices in int32.

use driftscope_graph::op::Binary;
use driftscope_graph::{DType, Graph, Op, Origin, ValueId};

/// Passes the artifact's int64 inputs, sums and products through int32, except in the nodes that `stay_wide`.
pub fn apply(graph: Graph, stay_wide: &dyn Fn(&Origin) -> bool) -> Graph {
    let fixed = graph.fixed_values();
    let is_narrowed = |value: ValueId| {
        let node = &graph[value];
        let grows = matches!(
            node.op,
            Op::Input | Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Pow | Binary::ShiftLeft)
        );
        node.dtype == DType::I64 && grows && node.name.is_some() && !fixed[value.index()] && !stay_wide(&node.origin)
    };
    if !graph.nodes().any(|(value, _)| is_narrowed(value)) {
        return graph;
    }
    graph.rewrite(|rw, value| {
        if !is_narrowed(value) {
            return rw.copy(value);
        }
        let operands = rw.moved_inputs(value);
        let wide = rw.copy_with(value, &operands);
        let narrow = rw.cast(wide, DType::I32);
        let result = rw.cast(narrow, DType::I64);
        rw.stand_for(value, result)
    })
}
