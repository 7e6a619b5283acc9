//! The encodings of a fake-quant graph, by the artifact's own names.

use std::collections::BTreeMap;
use std::sync::Arc;

use driftscope_graph::op::Binary;
use driftscope_graph::{Encoding, Graph, Op, ValueId};
use driftscope_reference::Program;

/// How a node reads one of its operands.
#[derive(Clone)]
pub struct Use {
    pub encoding: Arc<Encoding>,
    /// The quantize node.
    pub codes: ValueId,
    pub is_stored: bool,
    /// Whether the artifact has this matrix the other way round.
    pub is_transposed: bool,
}

pub struct Assigned {
    pub(crate) program: Program,
    /// Of inputs, and of the results of nodes.
    pub(crate) activations: BTreeMap<String, Arc<Encoding>>,
    /// By the reader's name, and the operand's.
    pub(crate) uses: BTreeMap<(String, String), Use>,
    /// The nodes with encodings inside them, for which the artifact has no tensor.
    pub decomposed: Vec<String>,
    /// The layers whose weights the target changes before it quantizes them.
    pub folded: Vec<String>,
}

/// The name of what a quantize node codes, and whether it was transposed on the way.
fn source(graph: &Graph, mut value: ValueId, is_bias: bool) -> Option<(String, bool)> {
    let mut is_transposed = false;
    loop {
        let node = &graph[value];
        match &node.op {
            _ if node.name.is_some()
                || (node.inputs.is_empty() && ["input", "parameter", "buffer"].contains(&&*node.origin.op)) =>
            {
                return Some((node.label().to_owned(), is_transposed));
            }
            Op::Permute(order) if order == &[1, 0] => is_transposed = !is_transposed,
            Op::Quantize(_) | Op::Dequantize(_) | Op::Identity | Op::Cast(_) => {}
            // A bias with its correction.
            Op::Binary(Binary::Add) if graph[node.inputs[1]].constant().is_some() && is_bias => {}
            // A norm's weights, spread along the axis of the channels.
            Op::Reshape if graph[node.inputs[0]].constant().is_some_and(|vector| vector.rank() == 1) => {}
            _ => return None,
        }
        value = node.inputs[0];
    }
}

impl Assigned {
    pub fn of(fake_quant: Graph) -> Self {
        let program = Program::new(fake_quant);
        let (graph, mut activations, mut uses) = (program.graph(), BTreeMap::new(), BTreeMap::new());
        let (mut decomposed, mut folded) = (Vec::new(), Vec::new());
        for (_, node) in graph.nodes().filter(|(value, _)| !program.is_fixed(*value)) {
            if let Op::Quantize(encoding) = &node.op {
                activations.extend(node.name.as_deref().map(|name| (name.to_owned(), encoding.clone())));
                decomposed.extend(node.step.as_ref().filter(|_| node.name.is_none()).map(|_| node.origin.name.clone()));
                continue;
            }
            for (at, &input) in node.inputs.iter().enumerate() {
                let Op::Dequantize(encoding) = &graph[input].op else { continue };
                let (codes, is_stored) = (graph[input].inputs[0], program.is_fixed(input));
                match source(graph, codes, at == 2 && node.op.has_weights()) {
                    Some((name, is_transposed)) => {
                        _ = uses.insert(
                            (node.origin.name.clone(), name),
                            Use { encoding: encoding.clone(), codes, is_stored, is_transposed },
                        )
                    }
                    None => {
                        folded.extend((at == 1 && is_stored && node.op.has_weights()).then(|| node.origin.name.clone()))
                    }
                }
            }
        }
        decomposed.dedup();
        Self { activations, uses, decomposed, folded, program }
    }
}
