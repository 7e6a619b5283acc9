//! Narrow float targets: every tensor is rounded to the type, and each operator computes in f32.

use std::collections::HashMap;

use driftscope_graph::op::Reduce;
use driftscope_graph::{DType, Graph, Node, Op, OriginId, ValueId};

use crate::settings::SettingsTable;

pub struct Rounding<'a> {
    /// Has the type that each of the artifact's nodes computes in.
    pub settings: &'a SettingsTable,
    /// Nodes whose results are never rounded.
    pub exact: &'a dyn Fn(OriginId) -> bool,
    /// Whether the steps inside one of the artifact's nodes are rounded too.
    pub within_nodes: bool,
    /// Whether running sums are kept in fp16 too.
    pub has_half_sums: bool,
}

/// What a value is known to be.
#[derive(Clone, Copy, PartialEq)]
enum Held {
    Unrounded,
    Rounded(DType),
    Exact,
}

fn has_sums(node: &Node) -> bool {
    let is_sum = matches!(node.op, Op::Reduce { kind: Reduce::Sum | Reduce::Mean, .. });
    node.dtype.is_float() && (is_sum || matches!(node.op, Op::Linear | Op::MatMul | Op::Conv(_) | Op::Attention { .. }))
}

impl Rounding<'_> {
    fn narrow_type(&self, node: &Node) -> Option<DType> {
        self.settings.of(&node.origin).float.filter(|&dtype| dtype != DType::F32)
    }

    pub fn apply(&self, graph: Graph) -> Graph {
        if graph.nodes().all(|(_, node)| self.narrow_type(node).is_none()) {
            return graph;
        }
        let fixed = graph.fixed_values();
        // Weights that a lowering derives, such as a folded batch norm's, are computed before they are rounded.
        let folded = |value: ValueId| fixed[value.index()] && graph[value].name.is_none();
        let (mut held, mut unrounded) = (Vec::<Held>::new(), HashMap::new());
        graph.rewrite(|rw, value| {
            let (node, is_exact) = (&graph[value], (self.exact)(graph[value].origin.id));
            let narrow = self.narrow_type(node).filter(|_| !folded(value));
            let mut operands = rw.moved_inputs(value);
            for (operand, &input) in
                operands.iter_mut().zip(&node.inputs).filter(|(_, input)| graph[**input].dtype.is_float())
            {
                let source = &graph[input];
                let is_inner_step = !self.within_nodes
                    && source.name.is_none()
                    && !source.inputs.is_empty()
                    && source.origin == node.origin;
                match narrow {
                    Some(dtype)
                        if source.dtype != DType::F64
                            && !is_inner_step
                            && ![Held::Exact, Held::Rounded(dtype)].contains(&held[input.index()]) =>
                    {
                        *operand = rw.add(Op::RoundTo(dtype), &[*operand]);
                    }
                    // A node that stays in float has its weights and inputs in float.
                    None => *operand = unrounded.get(&input).copied().unwrap_or(*operand),
                    _ => {}
                }
            }
            let mut result = rw.copy_with(value, &operands);
            if self.has_half_sums && narrow == Some(DType::F16) && !is_exact && has_sums(node) {
                rw.node_mut(result).op = Op::HalfSums(node.op.clone().into());
            }
            let floats = || node.inputs.iter().filter(|input| graph[**input].dtype.is_float());
            let passes_on_exact = node.op.only_moves_data() && floats().any(|input| held[input.index()] == Held::Exact);
            held.push(match narrow {
                _ if is_exact || passes_on_exact => Held::Exact,
                Some(dtype)
                    if node.dtype.is_float()
                        && node.dtype != DType::F64
                        && (self.within_nodes || node.name.is_some()) =>
                {
                    if node.inputs.is_empty() {
                        unrounded.insert(value, result);
                    }
                    if !node.op.only_moves_data() || floats().any(|input| graph[*input].name.is_none()) {
                        result = rw.add(Op::RoundTo(dtype), &[result]);
                    }
                    Held::Rounded(dtype)
                }
                _ => Held::Unrounded,
            });
            rw.stand_for(value, result)
        })
    }
}
