//! Cuts a graph short, before one of its nodes.

use driftscope_graph::{Graph, Output, ValueId};

/// With what the first node that has one of these names reads as its outputs, but for stored tensors.
pub fn cut(graph: &Graph, names: &[String]) -> Option<Graph> {
    let (_, stop) =
        graph.nodes().find(|(_, node)| node.origin.class.is_operator() && names.contains(&node.origin.name))?;
    let (fixed, mut read) = (graph.fixed_values(), Vec::<ValueId>::new());
    for (_, step) in graph.nodes().filter(|(_, node)| node.origin.id == stop.origin.id) {
        for &input in &step.inputs {
            if graph[input].origin.id != stop.origin.id && !fixed[input.index()] && !read.contains(&input) {
                read.push(input);
            }
        }
    }
    Some(
        graph.with_outputs(
            read.into_iter().map(|value| Output { name: graph[value].label().to_owned(), value }).collect(),
        ),
    )
}
