//! Outputs that are joined from parts, which could leave the chip with a scale each.

use driftscope_graph::{DType, Graph, NodeSet, Op};

/// Each concatenation of reals that is only rearranged on its way to the outputs, with the nodes that rearrange it.
pub fn joined_outputs(graph: &Graph) -> NodeSet {
    let (consumers, fixed) = (graph.consumers(), graph.fixed_values());
    let mut is_last = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        let rearranges = matches!(node.op, Op::Concat { .. } | Op::Identity | Op::Reshape | Op::Permute(_));
        let is_state = graph.states.iter().any(|state| state.write == value);
        let is_read_last = consumers[value.index()].iter().all(|reader| is_last[reader.index()]);
        is_last[value.index()] =
            rearranges && node.dtype == DType::F32 && !fixed[value.index()] && !is_state && is_read_last;
    }
    let (mut is_joined, mut nodes) = (vec![false; graph.len()], NodeSet::default());
    for (value, node) in graph.nodes().filter(|(value, _)| is_last[value.index()]) {
        if matches!(node.op, Op::Concat { .. }) || is_joined[node.inputs[0].index()] {
            is_joined[value.index()] = true;
            nodes.insert(node.origin.id);
        }
    }
    nodes
}
