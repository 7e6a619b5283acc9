//! What a vendor's flow does to a graph before it quantizes it.

pub mod decompose;
mod fold;
mod masks;
mod norms;

use std::collections::HashMap;

use driftscope_graph::{Class, DType, Graph, Op};
pub use fold::folded_constants;
pub use masks::Replacement;
pub use norms::SpelledOut;

use crate::recipe::Recipe;
use crate::settings::SettingsTable;
use crate::target::Target;
use crate::vendors::EXECUTORCH;

pub struct Prepared {
    pub graph: Graph,
    pub replaced: Vec<Replacement>,
    pub dropped: HashMap<String, String>,
}

pub fn prepare(graph: &Graph, target: Target, settings: &SettingsTable, recipe: &Recipe) -> Prepared {
    let (mut graph, replaced) = masks::replace(graph, target, settings);
    let mut dropped = HashMap::new();
    let mut pass = |graph: &mut Graph, reason: &str, rewritten: Graph| {
        let kept = rewritten.by_name();
        dropped.extend(
            graph
                .by_name()
                .into_keys()
                .filter(|name| !kept.contains_key(name))
                .map(|name| (name.to_owned(), reason.to_owned())),
        );
        *graph = rewritten;
    };
    if let Some(tools) = target.tools() {
        let folded = fold::batch_norms(&graph, &tools.rewrites, target.float_type().is_some());
        pass(&mut graph, "a batch norm is folded into the weights here", folded);
        if tools.rewrites.folds_scales && target.float_type().is_none() {
            let folded = fold::scaled_convolutions(&graph);
            pass(&mut graph, "a factor is folded into the weights here", folded);
        }
        let is_from_torch =
            tools.flow == EXECUTORCH && graph.nodes().any(|(_, node)| node.origin.class == Class::Torch);
        if tools.rewrites.recomposes_norms && recipe.options.recompose_norms.unwrap_or(is_from_torch) {
            let recomposed = fold::rms_norms(&graph);
            pass(&mut graph, "it is inside an RMS norm, which the target runs as one operator", recomposed);
        }
        let masked_softmax = tools.rewrites.has_masked_softmax && recipe.options.masked_softmax == Some(true);
        if masked_softmax {
            let masked = masks::masked_softmaxes(&graph);
            pass(&mut graph, "a masked softmax adds no mask to the scores", masked);
        }
        graph = decompose::apply(&graph, tools, masked_softmax);
    }
    Prepared { graph, replaced, dropped }
}

/// The graph with float32 in place of half precision. Stored weights are converted only as they are read.
pub fn widened(graph: &Graph) -> Graph {
    let is_half = |dtype: DType| matches!(dtype, DType::F16 | DType::BF16);
    graph.rewrite(|rw, value| {
        let (node, mut operands) = (&graph[value], rw.moved_inputs(value));
        if node.op.has_weights() && graph[node.inputs[1]].constant().is_some_and(|weight| is_half(weight.dtype())) {
            operands[1] = rw[operands[1]].inputs[0];
        }
        let result = match &node.op {
            Op::State(initial) if is_half(node.dtype) => rw.add(Op::State(initial.cast(DType::F32)), &[]),
            Op::Cast(dtype) if is_half(*dtype) => rw.cast(operands[0], DType::F32),
            _ => rw.copy_with(value, &operands),
        };
        let result = if is_half(rw[result].dtype) { rw.cast(result, DType::F32) } else { result };
        rw.stand_for(value, result)
    })
}
