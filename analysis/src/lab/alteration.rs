//! Edits to a second artifact's graph.

use std::sync::Arc;

use driftscope_graph::{Encoding, Graph, Node, Op, Output, Tensor, ValueId};

#[derive(Clone)]
pub enum Operand<V = ValueId> {
    Value(V),
    Constant(Tensor),
}

/// One node, computed by another operator or from other operands.
pub struct Replacement {
    pub at: ValueId,
    pub op: Op,
    pub operands: Vec<Operand>,
}

/// One step of mending a candidate. It equals only its own clones.
#[derive(Clone)]
pub struct Alteration(Arc<Replacement>);

impl PartialEq for Alteration {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Alteration {
    pub fn new(at: ValueId, op: Op, operands: Vec<Operand>) -> Self {
        Self(Arc::new(Replacement { at, op, operands }))
    }

    /// The node with another operator, on its own operands.
    pub fn of_operator(graph: &Graph, at: ValueId, op: Op) -> Self {
        Self::new(at, op, graph[at].inputs.iter().copied().map(Operand::Value).collect())
    }
}

/// The graph with these edits, and what the `kept` values have become in it.
pub fn altered(graph: &Graph, alterations: &[Alteration], kept: &[ValueId]) -> (Graph, Vec<ValueId>) {
    // As outputs they outlive the rewrite.
    let mut marked = graph.clone();
    marked.outputs.extend(kept.iter().map(|&value| Output { name: String::new(), value }));
    let mut result = marked.rewrite(|rw, value| {
        let Some(Replacement { op, operands, .. }) = alterations.iter().map(|own| &*own.0).find(|own| own.at == value)
        else {
            return rw.copy(value);
        };
        let mut operand = |(position, operand): (usize, &Operand)| match operand {
            Operand::Value(old) => rw.moved(*old),
            Operand::Constant(tensor) => {
                let old = graph[value].inputs.get(position).map(|&old| graph[old].dtype);
                let dtype = old.filter(|dtype| dtype.is_float() && tensor.dtype().is_float());
                rw.literal(tensor.cast(dtype.unwrap_or(tensor.dtype())))
            }
        };
        let operands: Vec<ValueId> = operands.iter().enumerate().map(&mut operand).collect();
        let new = rw.add(op.clone(), &operands);
        // Wider codes stay as they are, for the node that reads them.
        let new = if matches!(op, Op::Quantize(_)) || !rw[new].dtype.is_float() && !graph[value].dtype.is_float() {
            new
        } else {
            rw.cast(new, graph[value].dtype)
        };
        rw.stand_for(value, new)
    });
    let moved = result.outputs.drain(graph.outputs.len()..).map(|output| output.value).collect();
    (result, moved)
}

/// Gives the codes that a node writes another encoding, there and wherever they are read.
pub fn reencoded(graph: &Graph, codes: ValueId, encoding: &Arc<Encoding>) -> Vec<Alteration> {
    let is_reader =
        |node: &Node| matches!(node.op, Op::Dequantize(_)) && graph.skip_identities(node.inputs[0]) == codes;
    let reader = |(value, _)| Alteration::new(value, Op::Dequantize(encoding.clone()), vec![Operand::Value(codes)]);
    let readers = graph.nodes().filter(|(_, node)| is_reader(node)).map(reader);
    readers.chain([Alteration::of_operator(graph, codes, Op::Quantize(encoding.clone()))]).collect()
}
